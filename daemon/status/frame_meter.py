"""Counts frames, for the status and the metrics."""

import itertools
from collections import deque

import msgspec

from placerd.core.latencies import bucket_counts
from placerd.core.observation import Traffic
from placerd.daemon.status.status import FrameStatus
from placerd.pipeline.protocol.messages import ModelReport

RECENT_S = 4.0


class FrameMeter:
    def __init__(self) -> None:
        self.total = Traffic()
        self.latency_counts: tuple[int, ...] = ()
        self.arrival_counts: tuple[int, ...] = ()
        """Like `latency_counts`, but from each frame's arrival."""
        self.dropped = self.computed_here = 0
        self._failed = self._rerun = 0
        self._recent: deque[tuple[float, Traffic]] = deque()

    def add_report(self, report: ModelReport) -> None:
        self.latency_counts = _added(self.latency_counts, report.latency_counts)
        self._failed += report.failed_frames
        self._rerun += report.rerun_frames

    def add_traffic(self, traffic: Traffic, now_s: float) -> None:
        counts = msgspec.structs.replace(traffic, stages=(), hops=())
        self.total += msgspec.structs.replace(counts, latencies=())
        self.arrival_counts = _added(self.arrival_counts, bucket_counts(traffic.latencies))
        self._recent.append((now_s, counts))

    def expire(self, now_s: float) -> None:
        """Call on every tick, so that a silent worker does not keep its last frame rate."""
        while self._recent and now_s - self._recent[0][0] >= RECENT_S:
            self._recent.popleft()

    @property
    def recent(self) -> Traffic:
        return sum((traffic for _, traffic in self._recent), Traffic())

    @property
    def status(self) -> FrameStatus:
        recent = self.recent
        return FrameStatus(
            fps=round(recent.fps, 2),
            latency_ms=_rounded(recent.latency_ms),
            delivered=self.total.delivered_frames,
            failed=self._failed,
            dropped=self.dropped,
            rerun=self._rerun,
            computed_here=self.computed_here,
            offered=self.total.offered_frames,
            backlog=recent.backlog_frames,
            arrival_latency_ms=_rounded(recent.arrival_latency_ms),
            latency_p95_ms=_rounded(recent.latency_p95_ms),
            counted_s=round(self.total.window_s, 3),
            blocked_s=round(self.total.blocked_s, 3),
        )


def _added(counts: tuple[int, ...], more: tuple[int, ...]) -> tuple[int, ...]:
    return tuple(map(sum, itertools.zip_longest(counts, more, fillvalue=0)))


def _rounded(latency_ms: float | None) -> float | None:
    return latency_ms and round(latency_ms, 1)
