"""Child processes that exchange typed messages with their parent, and are kept alive.

The parent sends the settings once, then the latest order; the child sends events. Each is a line
of JSON on a socket pair, so a child that prints, or a library that does, disturbs nothing.
"""

import contextlib
import ctypes
import logging
import os
import signal
import socket
import subprocess
import sys
import threading
import time
from collections.abc import Callable, Iterator, Sequence
from pathlib import Path
from typing import Any, TypeVar

import msgspec

from placerd.support.backoff import delays_s
from placerd.support.logs import log_to_stderr

log = logging.getLogger(__name__)

T = TypeVar("T")

RESTART_DELAYS_S = (0.1, 30.0)
# A child that lived this long was healthy, so its successor starts without the back-off.
HEALTHY_AFTER_S = 10.0
PR_SET_PDEATHSIG = 1


class Channel:
    """One end of the socket pair. Any thread may send; one may receive."""

    def __init__(self, connection: socket.socket) -> None:
        self._connection = connection
        self._lines = connection.makefile("rb")
        self._sending = threading.Lock()

    def send(self, message: object) -> None:
        """Send a message. If the other end is gone, the receiving thread will find out."""
        with self._sending, contextlib.suppress(OSError):
            self._connection.sendall(msgspec.json.encode(message) + b"\n")

    def receive(self, message_type: type[T]) -> T:
        """The next message, or EOFError once the other end is gone."""
        try:
            line = self._lines.readline()
        except OSError as error:
            raise EOFError from error
        if not line.endswith(b"\n"):
            raise EOFError
        return msgspec.json.decode(line, type=message_type)

    def messages(self, message_type: type[T]) -> Iterator[T]:
        with contextlib.suppress(EOFError):
            while True:
                yield self.receive(message_type)

    def close(self) -> None:
        with contextlib.suppress(OSError):
            self._connection.shutdown(socket.SHUT_RDWR)
        self._lines.close()
        self._connection.close()


def connect_to_parent() -> Channel:
    """Call first in a child's `main`."""
    # A stopped or stuck child never notices that the channel closed, so the kernel must end it.
    ctypes.CDLL(None).prctl(PR_SET_PDEATHSIG, signal.SIGKILL)
    log_to_stderr(os.environ.get("PLACERD_CHILD_LOG_LEVEL", "INFO"))
    return Channel(socket.socket(fileno=int(sys.argv[1])))


def spawn(module: str, channel_fd: int, pass_fds: Sequence[int]) -> "subprocess.Popen[bytes]":
    """Start a child. It dies with the thread that calls this."""
    level = logging.getLevelName(logging.getLogger("placerd").getEffectiveLevel())
    return subprocess.Popen(
        # -P: never import from the working directory.
        [sys.executable, "-P", "-m", module, str(channel_fd)],
        stdin=subprocess.DEVNULL,
        pass_fds=(channel_fd, *pass_fds),
        env=os.environ | {"PLACERD_CHILD_LOG_LEVEL": level},
        # Ctrl-C is for the parent, which then stops its children in order.
        process_group=0,
    )


def volunteer_for_oom_kill() -> None:
    """For a child that the node can do without: if memory runs out, the kernel ends it first."""
    with contextlib.suppress(OSError):
        Path("/proc/self/oom_score_adj").write_text("1000")


class Child:
    """Runs `python -m module` until stopped, restarting it with back-off.

    The callbacks run on this object's own thread. No method but `stop` waits for the child.
    """

    def __init__(
        self,
        module: str,
        *,
        settings: object,
        event_type: Any,
        on_event: Callable[[Any], None],
        on_exit: Callable[[int], None] = lambda _status: None,
        pass_fds: Sequence[int] = (),
    ) -> None:
        self._module = module
        self.settings = settings
        """Sent to each new process, so a change takes effect at the next restart."""
        self._event_type = event_type
        self._on_event = on_event
        self._on_exit = on_exit
        self._pass_fds = tuple(pass_fds)
        self._changed = threading.Condition()
        self._order: object = None
        self._process: subprocess.Popen[bytes] | None = None
        self._stopping = threading.Event()
        self._was_healthy = False
        self._thread = threading.Thread(target=self._keep_alive, name=module, daemon=True)

    @property
    def pid(self) -> int | None:
        process = self._process
        return process.pid if process else None

    def start(self) -> None:
        self._thread.start()

    def order(self, order: object) -> None:
        """Replace the standing order. A slow child skips to the latest; a new one gets it too."""
        with self._changed:
            if order != self._order:
                self._order = order
                self._changed.notify_all()

    def note_healthy(self) -> None:
        """The running process has done useful work, so its successor starts without back-off."""
        self._was_healthy = True

    def kill(self) -> None:
        """End the running process, which is then restarted."""
        self._signal(signal.SIGKILL)

    def stop(self, *, grace_s: float = 2.0) -> None:
        with self._changed:
            self._stopping.set()
        self._signal(signal.SIGTERM)
        self._signal(signal.SIGCONT)
        if self._thread.is_alive():
            self._thread.join(grace_s)
            self.kill()
            self._thread.join(grace_s)

    def rest(self, duration_s: float) -> bool:
        """For a callback that has to wait. False, at once, if the child is being stopped."""
        return not self._stopping.wait(duration_s)

    def _signal(self, number: int) -> None:
        with self._changed:
            if self._process:
                self._process.send_signal(number)

    def _keep_alive(self) -> None:
        delays = delays_s(*RESTART_DELAYS_S)
        while not self._stopping.is_set():
            started_s, self._was_healthy = time.monotonic(), False
            try:
                status = self._run_once()
            except OSError as error:
                log.error("cannot start %s: %s", self._module, error)
                status = 1
            if self._stopping.is_set():
                return
            if self._was_healthy or time.monotonic() - started_s > HEALTHY_AFTER_S:
                delays = delays_s(*RESTART_DELAYS_S)
            delay_s = next(delays)
            log.warning("%s %s; restarting it in %g s", self._module, _ending(status), delay_s)
            self._on_exit(status)
            self._stopping.wait(delay_s)

    def _run_once(self) -> int:
        ours, theirs = socket.socketpair()
        with contextlib.closing(Channel(ours)) as channel:
            with theirs, self._changed:
                if self._stopping.is_set():
                    return 0
                process = self._process = spawn(self._module, theirs.fileno(), self._pass_fds)
            threading.Thread(target=self._feed, args=(process, channel), daemon=True).start()
            try:
                for event in channel.messages(self._event_type):
                    self._on_event(event)
            except Exception:
                log.exception("cannot handle a message from %s", self._module)
            return self._reap(process)

    def _feed(self, process: "subprocess.Popen[bytes]", channel: Channel) -> None:
        channel.send(self.settings)
        sent: object = None
        while True:
            with self._changed:
                while self._process is process and self._order is sent:
                    self._changed.wait()
                if self._process is not process:
                    return
                sent = self._order
            channel.send(sent)

    def _reap(self, process: "subprocess.Popen[bytes]") -> int:
        with contextlib.suppress(subprocess.TimeoutExpired):
            process.wait(timeout=1)
        process.kill()
        with self._changed:
            self._process = None
            self._changed.notify_all()
        return process.wait()


def _ending(status: int) -> str:
    if status < 0:
        return f"died ({signal.strsignal(-status)})"
    return f"exited with status {status}"
