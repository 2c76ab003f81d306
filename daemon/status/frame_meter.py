"""Counts frames, for the status and the metrics."""

import itertools
from collections import deque

import msgspec

from placerd.core.observation import Traffic
from placerd.daemon.status.status import FrameStatus
from placerd.pipeline.protocol.messages import ModelReport

RECENT_S = 4.0


class FrameMeter:
    def __init__(self) -> None:
        self.total = Traffic()
        self.latency_counts: tuple[int, ...] = ()
        self.dropped = 0
        self._failed = self._rerun = 0
        self._recent: deque[tuple[float, Traffic]] = deque()

    def add_report(self, report: ModelReport) -> None:
        pairs = itertools.zip_longest(self.latency_counts, report.latency_counts, fillvalue=0)
        self.latency_counts = tuple(map(sum, pairs))
        self._failed += report.failed_frames
        self._rerun += report.rerun_frames

    def add_traffic(self, traffic: Traffic, now_s: float) -> None:
        counts = msgspec.structs.replace(traffic, stages=(), hops=())
        self.total += counts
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
            latency_ms=recent.latency_ms and round(recent.latency_ms, 1),
            delivered=self.total.delivered_frames,
            failed=self._failed,
            dropped=self.dropped,
            rerun=self._rerun,
        )
