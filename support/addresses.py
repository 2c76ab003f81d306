"""Network addresses as the config writes them."""

import ipaddress
import re

from msgspec import Struct

from placerd.core.errors import ConfigError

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
