"""Latencies, counted in bins that are fine enough for percentiles."""

import bisect
import itertools
from collections.abc import Iterable, Sequence

# Upper bounds of the metrics' histograms; one more count follows for all that is slower.
LATENCY_BUCKETS_S = (0.005, 0.01, 0.025, 0.05, 0.1, 0.25, 0.5, 1.0, 2.5, 5.0, 10.0)
# Upper bounds 2% apart, from 0.1 ms to over an hour. Each bin lies within one of those buckets.
_BINS_S = sorted({float(f"{1e-4 * 1.02**step:.4g}") for step in range(900)} | {*LATENCY_BUCKETS_S})

Latencies = tuple[tuple[float, int], ...]
"""Pairs of a bin's upper bound in seconds and its frames. A bin may be repeated."""


def bin_of(latency_s: float) -> float:
    return _BINS_S[bisect.bisect_left(_BINS_S, latency_s, hi=len(_BINS_S) - 1)]


def percentile(latencies: Sequence[tuple[float, float]], quantile: float) -> float | None:
    """The least latency that this share of the frames stay within. None without frames."""
    ordered = sorted(pair for pair in latencies if pair[1])
    if not ordered:
        return None
    frames_within = list(itertools.accumulate(frames for _, frames in ordered))
    return ordered[bisect.bisect_left(frames_within, quantile * frames_within[-1])][0]


def bucket_counts(latencies: Iterable[tuple[float, int]]) -> tuple[int, ...]:
    """The frames in each of `LATENCY_BUCKETS_S`, not cumulative."""
    counts = [0] * (len(LATENCY_BUCKETS_S) + 1)
    for bin_s, frames in latencies:
        counts[bisect.bisect_left(LATENCY_BUCKETS_S, bin_s)] += frames
    return tuple(counts)
