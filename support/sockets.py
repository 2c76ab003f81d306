"""The sockets that a node listens on."""

import contextlib
import socket
from collections.abc import Iterator
from pathlib import Path

from placerd.core.errors import PlacerdError
from placerd.support.addresses import Address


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
