"""The signals that stop a daemon or make it reload."""

import signal
import socket


class Signals:
    """Takes over SIGTERM, SIGINT and SIGHUP, so that none interrupts a half-made start or stop."""

    def __init__(self) -> None:
        self._stopping = False
        self._sender, self._receiver = socket.socketpair()
        self._sender.setblocking(False)
        # A flood of SIGHUP fills the socket. A stop is then still noted, by its handler.
        signal.set_wakeup_fd(self._sender.fileno(), warn_on_full_buffer=False)
        signal.signal(signal.SIGHUP, lambda *_: None)
        for number in (signal.SIGTERM, signal.SIGINT):
            signal.signal(number, self._note_stop)

    def wait_for_reload(self) -> bool:
        """True after one SIGHUP or many; False once it is time to stop."""
        while not self._stopping:
            if signal.SIGHUP in self._receiver.recv(1 << 16) and not self._stopping:
                return True
        # Python drops its handlers as it exits, and a late SIGHUP would then kill it.
        signal.signal(signal.SIGHUP, signal.SIG_IGN)
        return False

    def _note_stop(self, *_: object) -> None:
        self._stopping = True
        # The handler may run just before `recv`, which must then return.
        signal.set_wakeup_fd(-1)
        self._receiver.shutdown(socket.SHUT_RD)
