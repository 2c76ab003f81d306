"""The address under which other nodes can reach this one."""

import contextlib
import fcntl
import ipaddress
import socket
import struct
from pathlib import Path

import psutil

from placerd.support.addresses import Address

_CONTAINER_BRIDGES = ("docker", "br-", "virbr", "cni", "podman")
_SIOCGIFFLAGS = 0x8913
_IFF_RUNNING = 0x40
_IFREQ = struct.Struct("16sH22x")


def reachable_address(listening: Address, towards_broker: str | None) -> Address:
    """Where peers should connect."""
    bound = ipaddress.ip_address(listening.host)
    if not bound.is_unspecified:
        return listening
    for host in _hosts_best_first(towards_broker):
        candidate = ipaddress.ip_address(host)
        # A link-local IPv6 address means nothing without the other side's interface name.
        unusable = candidate.is_loopback or (candidate.version == 6 and candidate.is_link_local)
        if not unusable and candidate.version <= bound.version:
            return Address(host, listening.port)
    return Address("127.0.0.1", listening.port)


def _hosts_best_first(towards_broker: str | None) -> list[str]:
    """Peers reach the broker too, so the way there is best, unless it runs in a container here."""
    default, hosts_by_interface = _default_interface(), _hosts_by_interface()
    inner, outer = list[str](), list[str]()
    for name in sorted(hosts_by_interface, key=lambda name: name != default):
        if name != default and name.startswith(_CONTAINER_BRIDGES):
            inner += hosts_by_interface[name]
        elif _is_running(name):
            outer += hosts_by_interface[name]
    if towards_broker is None:
        return outer
    return [*outer, towards_broker] if towards_broker in inner else [towards_broker, *outer]


def _hosts_by_interface() -> dict[str, list[str]]:
    families = (socket.AF_INET, socket.AF_INET6)
    return {
        name: [entry.address for entry in entries if entry.family in families]
        for name, entries in psutil.net_if_addrs().items()
    }


def _is_running(interface: str) -> bool:
    # Not psutil's `net_if_stats`, which reads a /proc that the guard's thread points elsewhere.
    with contextlib.suppress(OSError), socket.socket(type=socket.SOCK_DGRAM) as probe:
        answer = fcntl.ioctl(probe, _SIOCGIFFLAGS, _IFREQ.pack(interface.encode(), 0))
        return bool(_IFREQ.unpack(answer)[1] & _IFF_RUNNING)
    return False


def _default_interface() -> str | None:
    with contextlib.suppress(OSError):
        for line in Path("/proc/thread-self/net/route").read_text().splitlines()[1:]:
            interface, destination, *_ = line.split()
            if destination == "00000000":
                return interface
    return None
