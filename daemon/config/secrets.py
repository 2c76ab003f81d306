"""The cluster key, the broker's password and the HTTP token. They are kept out of `Config`."""

import errno
import os
import re
from pathlib import Path

from placerd.core.errors import ConfigError
from placerd.daemon.config.config import Config
from placerd.support.text import decode_text

MIN_KEY_BYTES = 32
MIN_TOKEN_LENGTH, MAX_TOKEN_LENGTH = 8, 1024
_MAX_SECRET_BYTES = 1 << 16


def read_key(config: Config) -> bytes | None:
    """From `cluster.key_file`, or else the systemd credential `cluster.key`."""
    path = config.cluster.key_file or _credential("cluster.key")
    return read_key_file(path) if path else None


def read_keys(config: Config) -> tuple[bytes, ...]:
    """The cluster key and then, during a rotation, the previous one. Empty without a key."""
    if (key := read_key(config)) is None:
        return ()
    path = config.cluster.previous_key_file
    return tuple(dict.fromkeys((key, read_key_file(path) if path else key)))


def read_key_file(path: Path) -> bytes:
    data = _read(path)
    if len(data) < MIN_KEY_BYTES:
        raise ConfigError(
            f"the key in {path} has {len(data)} bytes and needs at least {MIN_KEY_BYTES}; "
            "make one with `openssl rand -hex 32`"
        )
    # A key that was pasted is the same key, whatever an editor put around it.
    text = decode_text(data).encode().strip()
    # UTF-32 counts as plain bytes, or a node with such a key would lose its older peers.
    is_text = re.fullmatch(rb"[ -~]+", text) and b"\0\0" not in data[:4]
    return text if is_text and len(text) >= MIN_KEY_BYTES else data


def read_mqtt_password(config: Config) -> str | None:
    """From `mqtt.password_file`, or else the systemd credential `mqtt.password`."""
    path = config.mqtt.password_file or _credential("mqtt.password")
    return read_password_file(path) if path else None


def read_password_file(path: Path) -> str:
    password = decode_text(_read(path), otherwise="utf-8-sig").rstrip("\r\n")
    if "\N{REPLACEMENT CHARACTER}" in password:
        raise ConfigError(f"the password in {path} is not UTF-8 text")
    if len(password.splitlines()) != 1:
        raise ConfigError(f"{path} must hold the password alone, on one line")
    return password


def read_http_token(config: Config) -> str | None:
    if (path := config.http.token_file) is None:
        return None
    token = decode_text(_read(path)).strip()
    if not (re.fullmatch("[!-~]+", token) and MIN_TOKEN_LENGTH <= len(token) <= MAX_TOKEN_LENGTH):
        raise ConfigError(
            f"{path} must hold the token alone: {MIN_TOKEN_LENGTH} to {MAX_TOKEN_LENGTH} ASCII "
            "characters with no space; make one with `openssl rand -hex 16`"
        )
    return token


def _credential(name: str) -> Path | None:
    """Outside the service, `check` and `ctl` use those that the running service was given."""
    path = Path(os.environ.get("CREDENTIALS_DIRECTORY", "/run/credentials/placerd.service"), name)
    return path if os.access(path, os.R_OK) else None


def _read(path: Path) -> bytes:
    try:
        with path.open("rb") as file:
            data = file.read(_MAX_SECRET_BYTES + 1)
    except OSError as error:
        fix = "; it is for the daemon's user, so try sudo" if error.errno == errno.EACCES else ""
        raise ConfigError(f"cannot read {path}: {error.strerror}{fix}") from None
    if len(data) > _MAX_SECRET_BYTES:
        raise ConfigError(f"{path} is over 64 kB, too large for a key or a password")
    return data
