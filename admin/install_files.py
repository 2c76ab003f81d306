"""The files that make up the service, and how each is put in place."""

import contextlib
import os
import re
import secrets
import shutil
from collections.abc import Iterator
from dataclasses import dataclass
from importlib import resources
from pathlib import Path

import onnx

from placerd.admin.config_edit import with_value
from placerd.core.errors import ConfigError, PlacerdError
from placerd.daemon.config import yaml as config_yaml
from placerd.daemon.config.config import DEFAULT_CONFIG_PATH
from placerd.daemon.config.file import parse_config
from placerd.daemon.config.secrets import MIN_KEY_BYTES, read_key_file, read_password_file
from placerd.pipeline.model.graph_walk import nested
from placerd.pipeline.model.store_import import read_onnx
from placerd.support.addresses import parse_address
from placerd.support.files import replacing


class BadChoiceError(PlacerdError):
    """The mistake is on the command line, not in the config."""


@dataclass(frozen=True, kw_only=True)
class Choices:
    """What the command line asked for. Whatever it left out stays as it is."""

    node_id: str | None = None
    broker: str | None = None
    mqtt_username: str | None = None
    mqtt_password_file: Path | None = None
    key_file: Path | None = None
    model: Path | None = None
    camera: bool = False


@dataclass(frozen=True, kw_only=True)
class Layout:
    """Where the config and the files that it names go."""

    config: Path = DEFAULT_CONFIG_PATH
    models: Path = Path("/usr/local/share/placerd")

    @property
    def key(self) -> Path:
        return self.config.with_name("cluster.key")

    @property
    def password(self) -> Path:
        return self.config.with_name("mqtt.password")


def packaged(name: str) -> str:
    return (resources.files("placerd.admin") / "service-files" / name).read_text("utf-8")


def write_file(path: Path, content: bytes, mode: int = 0o644) -> None:
    with _replacing(path, mode) as draft:
        draft.write_bytes(content)


def configure(layout: Layout, choices: Choices) -> list[Path]:
    """Write the config and what it names, once all of it is known to be good.

    Returns the files written that hold a secret.
    """
    fresh = not layout.config.exists()
    old_text = packaged("config.yaml") if fresh else config_yaml.read_text(layout.config) + "\n"
    parse_config(old_text, layout.config)
    text = old_text
    for key, value in _settings(layout, choices, fresh=fresh):
        text = with_value(text, key, value)
    with _blaming_the_choices(layout):
        key_file = parse_config(text, layout.config).cluster.key_file
        secret_files = dict(_secret_files(layout, choices, wants_key=key_file == layout.key))
    if choices.model:
        _copy_model(choices.model, layout.models)
    for path, secret in secret_files.items():
        write_file(path, secret, 0o400)
    if fresh or text != old_text:
        # An administrator may have hidden the config, for a camera's password in it.
        with _replacing(layout.config, keep_access=True) as draft:
            draft.write_text(text, "utf-8")
    return list(secret_files)


def replaced_files(layout: Layout, choices: Choices) -> list[Path]:
    """The files beside the config that `configure` may write."""
    names = (*_weight_files(choices.model), choices.model.name) if choices.model else ()
    return [layout.key, layout.password, *(layout.models / name for name in names)]


@contextlib.contextmanager
def _blaming_the_choices(layout: Layout) -> Iterator[None]:
    """A line number would point into a config that was never written."""
    try:
        yield
    except ConfigError as error:
        place = rf"(?m)^{re.escape(str(layout.config))}(:\d+)?: "
        raise BadChoiceError(re.sub(place, "", str(error))) from None


def _settings(layout: Layout, choices: Choices, *, fresh: bool) -> Iterator[tuple[str, str | int]]:
    if choices.node_id:
        yield "node.id", choices.node_id
    if choices.broker:
        yield from _broker_settings(choices.broker)
    if choices.mqtt_username:
        yield "mqtt.username", choices.mqtt_username
    if choices.mqtt_password_file:
        yield "mqtt.password_file", layout.password.name
    if choices.key_file or fresh:
        yield "cluster.key_file", layout.key.name
    if choices.model:
        yield "pipeline.model", str(layout.models / choices.model.name)


def _broker_settings(text: str) -> Iterator[tuple[str, str | int]]:
    try:
        broker = parse_address(text, default_port=0)
    except ConfigError:
        raise BadChoiceError("--broker takes HOST or HOST:PORT, such as pi1.local:1883") from None
    yield "mqtt.host", broker.host
    if broker.port:
        yield "mqtt.port", broker.port


def _secret_files(
    layout: Layout, choices: Choices, *, wants_key: bool
) -> Iterator[tuple[Path, bytes]]:
    if choices.key_file:
        yield layout.key, read_key_file(choices.key_file)
    elif wants_key and not layout.key.exists():
        yield layout.key, f"{secrets.token_hex(MIN_KEY_BYTES)}\n".encode()
    if choices.mqtt_password_file:
        yield layout.password, read_password_file(choices.mqtt_password_file).encode()


def _copy_model(model: Path, folder: Path) -> None:
    for name in (*_weight_files(model), model.name):
        with _replacing(folder / name) as draft:
            shutil.copyfile(model.parent / name, draft)


def _weight_files(model: Path) -> set[str]:
    """The files beside a model that hold its weights. Raises if the model cannot be used."""
    try:
        read_onnx(model)
    except (PlacerdError, OSError) as error:
        raise PlacerdError(f"cannot use the model {model}: {error}") from None
    skeleton = onnx.load(model, format="protobuf", load_external_data=False)
    entries = (entry for t in nested(skeleton, onnx.TensorProto) for entry in t.external_data)
    return {entry.value for entry in entries if entry.key == "location"}


@contextlib.contextmanager
def _replacing(path: Path, mode: int = 0o644, *, keep_access: bool = False) -> Iterator[Path]:
    """Like `replacing`, with a draft that is private until it is whole."""
    with replacing(path) as draft:
        draft.touch(0o600, exist_ok=False)
        yield draft
        draft.chmod(mode)
        if keep_access and path.exists():
            shutil.copymode(path, draft)
            os.chown(draft, path.stat().st_uid, path.stat().st_gid)
