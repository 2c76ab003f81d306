"""Network addresses as the config writes them, and the sockets that listen on them."""

import contextlib
import ipaddress
import re
import socket
from collections.abc import Iterator
from pathlib import Path

from msgspec import Struct

from placerd.core.errors import ConfigError, PlacerdError

_ADDRESS = re.compile(r"(?:\[(?P<bracketed>[^\]]+)\]|(?P<host>[^:]*))(?::(?P<port>[0-9]{1,5}))?")
_HOSTNAME = re.compile(r"(?=.*[A-Za-z])[\w-]{1,63}(\.[\w-]{1,63})*\.?", re.ASCII)


class Address(Struct, frozen=True):
    host: str
    port: int


def is_host(text: str) -> bool:
    """Whether this is a host name or an IP address, and nothing more."""
    try:
        ipaddress.ip_address(text)
    except ValueError:
        return _HOSTNAME.fullmatch(text) is not None
    return True


def is_loopback(host: str) -> bool:
    """Whether only this machine can reach it. Any name but `localhost` might lead elsewhere."""
    try:
        return ipaddress.ip_address(host).is_loopback
    except ValueError:
        return host.lower() == "localhost"


def parse_address(text: str, *, default_port: int | None = None) -> Address:
    """Read `host:port`, `[ipv6]:port` or `:port`. The port is optional if it has a default."""
    if default_port is not None and is_host(text):
        return Address(text, default_port)
    if match := _ADDRESS.fullmatch(text):
        host = match["bracketed"] or match["host"] or "0.0.0.0"
        port = int(match["port"]) if match["port"] else default_port
        if is_host(host) and port is not None and port <= 65535:
            return Address(host, port)
    raise ConfigError(
        'expected host:port, such as "0.0.0.0:10847" or "[::]:10847", with a port up to 65535'
    )


def format_address(address: Address) -> str:
    host = f"[{address.host}]" if ":" in address.host else address.host
    return f"{host}:{address.port}"


@contextlib.contextmanager
def listen_locally(path: Path) -> Iterator[socket.socket]:
    """A Unix socket for this user and group."""
    with socket.socket(socket.AF_UNIX) as listener:
        try:
            if listener.connect_ex(str(path)) == 0:
                raise PlacerdError(
                    f"another placerd is listening on {path}. "
                    "Stop it, or give this one its own node.runtime_dir."
                )
            path.unlink(missing_ok=True)
            listener.bind(str(path))
        except OSError as error:
            raise PlacerdError(
                f"cannot listen on {path}: {error.strerror or error}. Check node.runtime_dir."
            ) from error
        try:
            path.chmod(0o660)
            listener.listen()
            yield listener
        finally:
            path.unlink(missing_ok=True)


def listen_on(address: Address) -> socket.socket:
    family = socket.AF_INET6 if ":" in address.host else socket.AF_INET
    return socket.create_server(
        (address.host, address.port), family=family, dualstack_ipv6=address.host == "::"
    )


def listen_for_peers(address: Address) -> socket.socket:
    try:
        return listen_on(address)
    except OSError as error:
        raise PlacerdError(
            f"cannot listen for peers: {error.strerror or error}. Check cluster.listen."
        ) from error
