"""The sockets that a node listens on, and the address under which others reach it."""

import contextlib
import ipaddress
import socket
from collections.abc import Iterator
from pathlib import Path

import psutil

from placerd.core.errors import PlacerdError
from placerd.pipeline.messages import Address

_VIRTUAL_INTERFACES = ("lo", "docker", "br-", "veth", "virbr", "cni", "podman")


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


def listen_for_peers(address: Address) -> socket.socket:
    family = socket.AF_INET6 if ":" in address.host else socket.AF_INET
    try:
        return socket.create_server(
            (address.host, address.port), family=family, dualstack_ipv6=address.host == "::"
        )
    except OSError as error:
        raise PlacerdError(
            f"cannot listen for peers: {error.strerror or error}. Check cluster.listen."
        ) from error


def reachable_address(listening: Address, towards_broker: str | None) -> Address:
    """Where peers should connect. They reach the broker too, so the way there is the best bet."""
    bound = ipaddress.ip_address(listening.host)
    if not bound.is_unspecified:
        return listening
    for host in filter(None, (towards_broker, *_lan_hosts())):
        candidate = ipaddress.ip_address(host)
        # A link-local IPv6 address means nothing without the other side's interface name.
        unusable = candidate.is_loopback or (candidate.version == 6 and candidate.is_link_local)
        if not unusable and candidate.version <= bound.version:
            return Address(host, listening.port)
    return Address("127.0.0.1", listening.port)


def _lan_hosts() -> list[str]:
    """For the node that runs the broker: its addresses, the default route's first."""
    default = _default_interface()
    up = {name for name, stats in psutil.net_if_stats().items() if stats.isup}
    interfaces = sorted(psutil.net_if_addrs().items(), key=lambda item: item[0] != default)
    return [
        entry.address
        for name, entries in interfaces
        if name in up and (name == default or not name.startswith(_VIRTUAL_INTERFACES))
        for entry in entries
        if entry.family in (socket.AF_INET, socket.AF_INET6)
    ]


def _default_interface() -> str | None:
    with contextlib.suppress(OSError):
        for line in Path("/proc/net/route").read_text().splitlines()[1:]:
            interface, destination, *_ = line.split()
            if destination == "00000000":
                return interface
    return None
