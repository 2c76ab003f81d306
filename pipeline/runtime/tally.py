"""What a worker counts between two reports."""

import bisect
import time
from collections import Counter
from collections.abc import Callable, Hashable
from typing import TypeVar

from msgspec.structs import replace

from placerd.core.latencies import LATENCY_BUCKETS_S, bin_of
from placerd.core.observation import HopSample, StageSample, Traffic
from placerd.pipeline.protocol.link_messages import FrameTimings
from placerd.pipeline.protocol.messages import ModelReport, WorkerReport

Sample = TypeVar("Sample", StageSample, HopSample)


class BoardTally:
    """What belongs to none of the node's own models alone."""

    def __init__(self) -> None:
        self._served_failure: str | None = None
        self._start()

    def note_served_failure(self, reason: str) -> None:
        self._served_failure = reason
        self._served_failures += 1

    def note_computed(self, timings: FrameTimings) -> None:
        self._stage_frames += 1
        self._stage_compute_s += timings.stages[-1].wall_s

    def take(self) -> WorkerReport:
        """A report that holds the counts, which then start again."""
        report = WorkerReport(
            served_frames=self.served_frames,
            served_failures=self._served_failures,
            served_failure=self._served_failure,
            refused_clients=self.refused_clients,
            stage_frames=self._stage_frames,
            stage_compute_s=self._stage_compute_s,
        )
        self._start()
        return report

    def _start(self) -> None:
        self.served_frames = self.refused_clients = self._served_failures = self._stage_frames = 0
        self._served_failure = None
        self._stage_compute_s = 0.0


class Tally:
    """The frames of one of the node's own models, through all its swaps."""

    def __init__(self, *, on_blocked: Callable[[], None] = lambda: None) -> None:
        self._on_blocked = on_blocked
        self._blocked_since_s: float | None = None
        self._failure: str | None = None
        self._start(time.monotonic())

    def note_blocked(self, blocked: bool) -> None:
        """Say whether, from now on, a frame is waiting for room."""
        now_s = time.monotonic()
        if self._blocked_since_s is not None:
            self._blocked_s += now_s - self._blocked_since_s
        elif blocked:
            self._on_blocked()
        self._blocked_since_s = now_s if blocked else None

    def note_failed(self, reason: str) -> None:
        self._failure = reason
        self._failed_frames += 1

    def forget_samples(self) -> None:
        """The stages and hops so far were those of a model that has been swapped out."""
        self._stages: dict[Hashable, StageSample] = {}
        self._hops: dict[Hashable, HopSample] = {}

    def note_delivered(
        self, timings: FrameTimings, latency_s: float, *, waiting_s: float, held_s: float
    ) -> None:
        self._waiting_s += waiting_s
        self._held_s += held_s
        self._latencies[bin_of(waiting_s + latency_s)] += 1
        self._latency_s += latency_s
        self._latency_counts[bisect.bisect_left(LATENCY_BUCKETS_S, latency_s)] += 1
        for stage in timings.stages:
            _add(self._stages, (stage.node, stage.start, stage.end), stage, "compute_s", "wall_s")
        for hop in timings.hops:
            key = (hop.sender, hop.receiver, hop.split, hop.codec)
            _add(self._hops, key, hop, "wire_bytes", "encode_s", "decode_s")

    def take(self, backlog_frames: int) -> ModelReport:
        """A report that holds the counts, which then start again."""
        self.note_blocked(self._blocked_since_s is not None)
        now_s = time.monotonic()
        traffic = Traffic(
            window_s=now_s - self._started_s,
            offered_frames=self.offered_frames,
            delivered_frames=sum(self._latency_counts),
            blocked_s=self._blocked_s,
            latency_s=self._latency_s,
            stages=tuple(self._stages.values()),
            hops=tuple(self._hops.values()),
            waiting_s=self._waiting_s,
            backlog_frames=backlog_frames,
            held_s=self._held_s,
            latencies=tuple(self._latencies.items()),
        )
        report = ModelReport(
            traffic=traffic,
            failed_frames=self._failed_frames,
            failure=self._failure,
            rerun_frames=self.rerun_frames,
            latency_counts=tuple(self._latency_counts),
        )
        self._start(now_s)
        return report

    def _start(self, now_s: float) -> None:
        self.offered_frames = self.rerun_frames = self._failed_frames = 0
        self._failure = None
        self._started_s = now_s
        self._blocked_s = self._latency_s = self._waiting_s = self._held_s = 0.0
        self._latencies: Counter[float] = Counter()
        self._latency_counts = [0] * (len(LATENCY_BUCKETS_S) + 1)
        self.forget_samples()


def _add(totals: dict[Hashable, Sample], key: Hashable, sample: Sample, *fields: str) -> None:
    if earlier := totals.get(key):
        sums = {
            name: getattr(earlier, name) + getattr(sample, name) for name in ("frames", *fields)
        }
        sample = replace(sample, **sums)
    totals[key] = sample
