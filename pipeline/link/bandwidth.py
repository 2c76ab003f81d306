"""A link's capacity: timed where the bytes arrive, and probed for when none do."""

import socket
import struct
from collections import deque
from collections.abc import Iterable
from typing import NamedTuple

from placerd.core.probing import PROBE_PERIOD_S, ProbeTimer

# Short enough that a fall shows in full within two seconds.
WINDOW_S = 1.0
# Less than either of these says more about the scheduler than about the link.
ENOUGH_S = 0.01
ENOUGH_BYTES = 256 << 10
# A shaper lets a burst through at full speed, which is over within this.
BURST_S = 0.002
# A link too fast to be timed after that is timed from this far into a message.
BURST_BYTES = 64 << 10
# Where nearly all messages are too quick to time, the few others met a stall, not the link's limit.
MIN_TIMED_SHARE = 0.1
# Data that lay unread for this long means that the reader stalled, not the link.
STALL_S = 0.1

PROBE_SHARE = 0.008
# Even if that takes more than its share, or a link that has recovered would stay unused.
MAX_PROBE_PERIOD_S = 15.0
MIN_PROBE_BYTES = 8 << 10
MAX_PROBE_BYTES = 1 << 20

# `tcpi_last_data_recv` and `tcpi_bytes_received` of Linux's `struct tcp_info`.
_TCP_INFO = struct.Struct("=52xI72xQ")


class Arrivals(NamedTuple):
    """What the kernel has received on a socket, whether or not it has been read."""

    total_bytes: int
    quiet_s: float


def arrivals(connection: socket.socket) -> Arrivals:
    info = connection.getsockopt(socket.IPPROTO_TCP, socket.TCP_INFO, _TCP_INFO.size)
    quiet_ms, total_bytes = _TCP_INFO.unpack(info.ljust(_TCP_INFO.size, b"\0"))
    return Arrivals(total_bytes, quiet_ms / 1000)


class _ReadSample(NamedTuple):
    end_s: float
    size_bytes: int
    elapsed_s: float = 0.0
    timed: bool = False
    """Within a wait, and after its burst."""
    waited_bytes: int = 0
    """What had come before it, in the same wait."""


class BandwidthMeter:
    """Counts only the time in which part of a message has come and the rest has not.

    The sender is then handing over all that it can, so the path sets the pace, whatever the
    offered load. The read that ends a wait is left out: on a busy node it comes milliseconds after
    the last byte, which would make a fast link look ten times slower.
    """

    def __init__(self) -> None:
        self._samples: deque[_ReadSample] = deque()
        self._last_s = self._wait_began_s = 0.0
        self._last_bytes = self._wait_began_bytes = 0
        self._waiting = False

    @property
    def in_burst(self) -> bool:
        """Whether what arrives after the last read may still be a shaper's burst."""
        return self._last_s - self._wait_began_s < BURST_S

    def note(self, now_s: float, arrived: Arrivals, *, completed: int, mid_message: bool) -> None:
        """Call after each read, with the number of messages that it completed."""
        new_bytes = arrived.total_bytes - self._last_bytes
        # Bytes that completed nothing are part of a TLS record, of which the reader sees nothing.
        waiting = mid_message or (not completed and (new_bytes > 0 or self._waiting))
        sample = _ReadSample(now_s, new_bytes)
        if not self._waiting:
            self._wait_began_s, self._wait_began_bytes = now_s, arrived.total_bytes
        elif waiting:
            elapsed_s = now_s - self._last_s
            if arrived.quiet_s > STALL_S:
                # The kernel counts in ticks of some milliseconds, so trust it only so far.
                elapsed_s = max(elapsed_s - arrived.quiet_s, BURST_S)
            waited_bytes = self._last_bytes - self._wait_began_bytes
            sample = _ReadSample(now_s, new_bytes, elapsed_s, not self.in_burst, waited_bytes)
        self._samples.append(sample)
        self._forget(now_s)
        self._last_s, self._last_bytes, self._waiting = now_s, arrived.total_bytes, waiting

    def bytes_per_s(self, now_s: float) -> float | None:
        self._forget(now_s)
        size_bytes, elapsed_s = _total(sample for sample in self._samples if sample.timed)
        if elapsed_s >= ENOUGH_S and size_bytes > MIN_TIMED_SHARE * _total(self._samples)[0]:
            return size_bytes / elapsed_s
        size_bytes, elapsed_s = _total(s for s in self._samples if s.waited_bytes >= BURST_BYTES)
        return size_bytes / elapsed_s if elapsed_s and size_bytes >= ENOUGH_BYTES else None

    def _forget(self, now_s: float) -> None:
        while self._samples and self._samples[0].end_s < now_s - WINDOW_S:
            self._samples.popleft()


def _total(samples: Iterable[_ReadSample]) -> tuple[int, float]:
    size_bytes, elapsed_s = 0, 0.0
    for sample in samples:
        size_bytes += sample.size_bytes
        elapsed_s += sample.elapsed_s
    return size_bytes, elapsed_s


class BandwidthEstimate:
    """The sender's side: the last capacity reported to it, and when to probe for a newer one."""

    def __init__(self) -> None:
        self.bytes_per_s: float | None = None
        self._probe_due_s = 0.0
        self._probe: tuple[float, int] | None = None
        self._spent_bytes = 0
        self._timer = ProbeTimer()

    def update(self, now_s: float, bytes_per_s: float) -> None:
        self.bytes_per_s = bytes_per_s
        usual_s = max(self._probe_due_s - now_s, PROBE_PERIOD_S)
        self._probe_due_s = now_s + self._timer.wait_s(now_s, bytes_per_s, usual_s)

    def start_probe(self, now_s: float) -> int:
        """How many bytes of padding to send now; mostly none."""
        if self._probe or now_s < self._probe_due_s:
            return 0
        # After a probe that was too quick to time, double what this round has sent.
        size = self._spent_bytes or int((self.bytes_per_s or 0) * PROBE_SHARE * PROBE_PERIOD_S)
        size = min(max(size, MIN_PROBE_BYTES), MAX_PROBE_BYTES)
        self._probe = (now_s, size)
        self._spent_bytes += size
        return size

    def end_probe(self, now_s: float, bytes_per_s: float | None) -> None:
        if not self._probe:
            return
        (sent_s, size), self._probe = self._probe, None
        if bytes_per_s is None and size < MAX_PROBE_BYTES:
            self._probe_due_s = now_s
            return
        self.bytes_per_s = bytes_per_s or size / max(now_s - sent_s, 1e-6)
        rest_s = self._spent_bytes / (PROBE_SHARE * self.bytes_per_s)
        usual_s = min(max(rest_s, PROBE_PERIOD_S), MAX_PROBE_PERIOD_S)
        self._probe_due_s = now_s + self._timer.wait_s(now_s, self.bytes_per_s, usual_s)
        self._spent_bytes = 0
