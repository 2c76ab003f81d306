"""Quantities that change with time: a user's recorded links, and made-up ones like them."""

import bisect
import itertools
import math
import statistics
from collections import defaultdict
from collections.abc import Iterable, Iterator
from pathlib import Path

import numpy as np
from msgspec import Struct

from placerd.core.errors import PlacerdError
from placerd.support.spreadsheet import Row, read_rows

# A dropout leaves this share of the link's median rate.
DROPOUT_RATIO = 0.05


class Trace(Struct, frozen=True):
    """Values that each hold until the next one starts. The whole repeats after `length_s`."""

    starts_s: tuple[float, ...]
    """Rising, from 0."""
    values: tuple[float, ...]
    length_s: float = math.inf

    @classmethod
    def constant(cls, value: float) -> "Trace":
        return cls((0.0,), (value,))

    @classmethod
    def evenly(cls, values: Iterable[float], step_s: float = 1.0) -> "Trace":
        held = tuple(map(float, values))
        return cls(tuple(step_s * index for index in range(len(held))), held, step_s * len(held))

    def at(self, time_s: float) -> float:
        return self.values[bisect.bisect_right(self.starts_s, time_s % self.length_s) - 1]

    def from_sample(self, index: int) -> "Trace":
        """The same round of values, entered at another place."""
        starts_s = (*self.starts_s[index:], *(s + self.length_s for s in self.starts_s[:index]))
        shifted_s = tuple(start_s - starts_s[0] for start_s in starts_s)
        return Trace(shifted_s, self.values[index:] + self.values[:index], self.length_s)

    def scaled(self, factor: float) -> "Trace":
        return Trace(self.starts_s, tuple(factor * value for value in self.values), self.length_s)

    def mean(self, start_s: float, duration_s: float) -> float:
        if len(self.values) == 1 or duration_s <= 1e-9:
            return self.at(start_s)
        pieces = self.pieces(start_s, duration_s)
        return sum(held_s * value for held_s, value in pieces) / duration_s

    def pieces(self, start_s: float, duration_s: float) -> Iterator[tuple[float, float]]:
        """For how long each value holds within that time, and the value."""
        offset_s = start_s % self.length_s
        index = bisect.bisect_right(self.starts_s, offset_s) - 1
        left_s = duration_s
        while left_s > 1e-9:
            following = (index + 1) % len(self.values)
            end_s = self.starts_s[following] if following else self.length_s
            held_s = min(left_s, end_s - offset_s)
            yield held_s, self.values[index]
            left_s -= held_s
            index, offset_s = following, self.starts_s[following]


class LinkKind(Struct, frozen=True):
    """The statistics of a family of links. Spreads are of the rate's natural logarithm."""

    median_mbps: float
    median_spread: float
    """Between one trace and another."""
    drift_spread: float
    drift_time_s: float
    jitter_spread: float
    """From one second to the next."""
    dropouts_per_minute: float
    dropout_s: float

    def draw(self, rng: np.random.Generator, duration_s: float) -> Trace:
        """Mbit/s, second by second."""
        seconds = math.ceil(duration_s)
        median_mbps = self.median_mbps * rng.lognormal(0, self.median_spread)
        jitter = rng.normal(0, self.jitter_spread, seconds)
        mbps = median_mbps * np.exp(self._drift(rng, seconds) + jitter)
        for start in np.flatnonzero(rng.random(seconds) < self.dropouts_per_minute / 60):
            mbps[start : start + rng.geometric(1 / self.dropout_s)] = DROPOUT_RATIO * median_mbps
        return Trace.evenly(mbps.tolist())

    def _drift(self, rng: np.random.Generator, seconds: int) -> list[float]:
        kept = math.exp(-1 / self.drift_time_s)
        drift = [rng.normal(0, self.drift_spread)]
        for push in rng.normal(0, self.drift_spread * math.sqrt(1 - kept**2), seconds - 1):
            drift.append(kept * drift[-1] + push)
        return drift


# Fitted by benchmarks/fit_simulator.py to Gerui Lv's Solis Wi-Fi traces (the first four) and to
# Ghent University's 4G logs (the next six). The two cables are assumed.
LINK_KINDS = {
    "cafe": LinkKind(7.8, 0.01, 0.00, 1.3, 0.10, 0.06, 1.0),
    "campus": LinkKind(67.5, 0.17, 0.25, 9.0, 0.25, 1.49, 2.5),
    "office": LinkKind(13.6, 0.48, 0.32, 6.2, 0.33, 1.81, 2.0),
    "restr": LinkKind(9.5, 0.02, 0.00, 1.3, 0.14, 0.02, 1.0),
    "bicycle": LinkKind(26.3, 0.15, 0.50, 18.1, 0.28, 1.01, 2.3),
    "bus": LinkKind(31.0, 0.26, 0.42, 16.3, 0.26, 0.90, 1.4),
    "car": LinkKind(31.8, 0.14, 0.42, 23.7, 0.24, 0.66, 2.1),
    "foot": LinkKind(26.9, 0.38, 0.46, 52.4, 0.30, 0.91, 1.6),
    "train": LinkKind(21.3, 0.03, 0.53, 7.5, 0.32, 1.49, 3.6),
    "tram": LinkKind(26.9, 0.49, 0.50, 45.2, 0.29, 1.30, 1.7),
    "fast-ethernet": LinkKind(94.0, 0.0, 0.0, 1.0, 0.02, 0.0, 1.0),
    "gigabit": LinkKind(900.0, 0.0, 0.0, 1.0, 0.03, 0.0, 1.0),
}


def read_traces(path: Path) -> dict[str, Trace]:
    """Mbit/s by the name in the column `trace`, or one trace if there is no such column."""
    rows = read_rows(path, numbers=("time_s", "mbps"), texts=("trace",), optional=("trace",))
    by_name: defaultdict[str, list[Row]] = defaultdict(list)
    spellings: dict[str, str] = {}
    name = "link"
    for row in rows:
        if row.numbers["mbps"] < 0:
            raise PlacerdError(f"{path}, line {row.line}: mbps cannot be negative")
        # A name in merged cells is saved on its first row only.
        name = row.texts.get("trace", name)
        by_name[spellings.setdefault(name.casefold(), name)].append(row)
    return {name: _trace(path, by_name[name]) for name in sorted(by_name)}


def _trace(path: Path, rows: list[Row]) -> Trace:
    mbps_by_time: dict[float, float] = {}
    # Loggers do write a time twice in a row; a time that comes back later is another trace.
    for time_s, group in itertools.groupby(rows, key=lambda row: row.numbers["time_s"]):
        samples = list(group)
        mbps = statistics.fmean(row.numbers["mbps"] for row in samples)
        if mbps_by_time.setdefault(time_s, mbps) != mbps:
            raise PlacerdError(
                f"{path}, line {samples[0].line}: a second rate for time {time_s:g}; "
                "tell several traces apart with a column named trace"
            )
    return trace_of(mbps_by_time)


def trace_of(values_by_time: dict[float, float]) -> Trace:
    """It starts with the earliest sample, and the last one holds for the usual step."""
    times_s = sorted(values_by_time)
    starts_s = tuple(time_s - times_s[0] for time_s in times_s)
    values = tuple(values_by_time[time_s] for time_s in times_s)
    if len(values) == 1:
        return Trace.constant(values[0])
    usual_step_s = statistics.median(b - a for a, b in itertools.pairwise(starts_s))
    return Trace(starts_s, values, starts_s[-1] + usual_step_s)
