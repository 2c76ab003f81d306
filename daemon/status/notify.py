"""Tells systemd how the service is doing, over the socket that sd_notify(3) describes."""

import logging
import os
import socket
from collections.abc import Mapping

from placerd.support.logs import printable

log = logging.getLogger(__name__)

# systemd asks for two feeds per timeout. Four leave room for a tick that comes late.
_FEEDS_PER_TIMEOUT = 4


class Notifier:
    """Outside systemd each method does nothing. None of them blocks or raises."""

    def __init__(self, environ: Mapping[str, str] = os.environ) -> None:
        address = environ.get("NOTIFY_SOCKET", "")
        self._address = "\0" + address[1:] if address.startswith("@") else address
        self._feed_period_s = _watchdog_timeout_s(environ) / _FEEDS_PER_TIMEOUT
        self._fed_s = -float("inf")
        self._status: str | None = None
        self._warned = False

    def ready(self) -> None:
        self._send("READY=1")

    def stopping(self) -> None:
        self._send("STOPPING=1")

    def status(self, text: str) -> None:
        """Set the line that `systemctl status` shows."""
        if text != self._status and self._send(f"STATUS={printable(text)}"):
            self._status = text

    def feed_watchdog(self, now_s: float) -> None:
        """Call on each tick of the loop that must stay alive; most calls send nothing."""
        if 0 < self._feed_period_s <= now_s - self._fed_s and self._send("WATCHDOG=1"):
            self._fed_s = now_s

    def _send(self, message: str) -> bool:
        if not self._address:
            return False
        try:
            with socket.socket(socket.AF_UNIX, socket.SOCK_DGRAM) as channel:
                channel.sendto(message.encode(), socket.MSG_DONTWAIT, self._address)
        except OSError as error:
            if not self._warned:
                log.warning("Cannot notify systemd: %s", error)
            self._warned = True
            return False
        return True


def _watchdog_timeout_s(environ: Mapping[str, str]) -> float:
    """0 if there is no watchdog, or if it watches another process."""
    timeout_us = environ.get("WATCHDOG_USEC", "")
    ours = environ.get("WATCHDOG_PID") in (None, str(os.getpid()))
    return int(timeout_us) / 1e6 if ours and timeout_us.isdecimal() else 0.0
