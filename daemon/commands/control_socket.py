"""Commands from this machine: one line of JSON in, one out."""

import contextlib
import socket
import threading
from collections.abc import Callable, Iterator, Mapping
from pathlib import Path
from typing import Any

import msgspec

from placerd.core.errors import PlacerdError
from placerd.core.signing import MAX_MESSAGE_BYTES
from placerd.support.addresses import listen_locally

MAX_CONNECTIONS = 16
TIMEOUT_S = 15.0
ACCEPT_AGAIN_AFTER_S = 0.5


def request(
    path: Path | str, command: Mapping[str, object], *, timeout_s: float = TIMEOUT_S
) -> dict[str, Any]:
    """Send a command to the daemon that listens on `path`, and return its reply."""
    try:
        with socket.socket(socket.AF_UNIX) as connection:
            connection.settimeout(timeout_s)
            connection.connect(str(path))
            connection.sendall(msgspec.json.encode(command) + b"\n")
            with connection.makefile("rb") as lines:
                return msgspec.json.decode(lines.readline(), type=dict[str, Any])
    except (FileNotFoundError, ConnectionRefusedError) as error:
        raise PlacerdError(f"placerd is not running: nothing listens on {path}") from error
    except PermissionError as error:
        raise PlacerdError(f"no access to {path}: use sudo, or join the group placerd") from error
    except (OSError, msgspec.DecodeError) as error:
        raise PlacerdError(f"no reply from placerd on {path}: {error}") from error


@contextlib.contextmanager
def serve(path: Path, answer: Callable[[bytes], bytes]) -> Iterator[None]:
    closing = threading.Event()
    with listen_locally(path) as listener:
        accepting = threading.Thread(
            target=_accept, args=(listener, answer, closing), name="control-socket", daemon=True
        )
        accepting.start()
        try:
            yield
        finally:
            closing.set()
            listener.shutdown(socket.SHUT_RDWR)  # Wakes `accept`, which closing would not.


def _accept(
    listener: socket.socket, answer: Callable[[bytes], bytes], closing: threading.Event
) -> None:
    slots = threading.Semaphore(MAX_CONNECTIONS)

    def converse(connection: socket.socket) -> None:
        try:
            with connection, connection.makefile("rb") as lines, contextlib.suppress(OSError):
                connection.settimeout(TIMEOUT_S)
                if line := lines.readline(MAX_MESSAGE_BYTES + 1):
                    connection.sendall(answer(line) + b"\n")
        finally:
            slots.release()

    while slots.acquire() and not closing.is_set():
        try:
            connection, _ = listener.accept()
            threading.Thread(target=converse, args=(connection,), daemon=True).start()
        except (OSError, RuntimeError):  # Out of descriptors or threads, which passes.
            slots.release()
            closing.wait(ACCEPT_AGAIN_AFTER_S)
