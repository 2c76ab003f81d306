"""Loads: the frames/s that cameras offer over time, as recorded or as drawn for training."""

import math
from collections.abc import Callable
from pathlib import Path

import numpy as np

from placerd.core.errors import PlacerdError
from placerd.simulation.models import log_uniform
from placerd.simulation.traces import Trace, trace_of
from placerd.support.spreadsheet import read_rows

# A load's peak is the rate that this share of its seconds stay within.
PEAK_QUANTILE = 0.99
MAX_LENGTH_S = 31 * 86_400
DRAWN_LENGTH_S = 300


def read_load(path: Path) -> Trace:
    """Frames/s from the columns `time_s` and `fps`. Each rate holds until the next row's time."""
    fps_by_time: dict[float, float] = {}
    for row in read_rows(path, numbers=("time_s", "fps")):
        time_s, fps = row.numbers["time_s"], row.numbers["fps"]
        if fps < 0:
            raise PlacerdError(f"{path}, line {row.line}: fps cannot be negative")
        if fps_by_time.setdefault(time_s, fps) != fps:
            raise PlacerdError(
                f"{path}, line {row.line}: a second rate for time {time_s:g}; "
                "give one row for each time, with the rates of all cameras added up"
            )
    if not any(fps_by_time.values()):
        raise PlacerdError(f"{path} holds no frames: fps is 0 in every row")
    load = trace_of(fps_by_time)
    if load.starts_s[-1] > MAX_LENGTH_S:
        raise PlacerdError(f"{path} spans more than 31 days; time_s must be in seconds")
    return load


def peak_fps(load: Trace) -> float:
    """The 99th-percentile second, or the busiest one if frames come in fewer seconds than that."""
    if math.isinf(load.length_s) or load.length_s < 1:
        return load.mean(0.0, 1.0)
    edges_s = np.array([*load.starts_s, load.length_s])
    frames = np.concatenate(([0.0], np.cumsum(np.diff(edges_s) * load.values)))
    seconds = np.arange(math.ceil(load.length_s) + 1)
    by_second = np.diff(np.interp(seconds, edges_s, frames))
    # Between a silent second and a busy one, the quantile is a rate that the load never has.
    if not np.quantile(by_second, PEAK_QUANTILE, method="lower"):
        return float(by_second.max())
    return float(np.quantile(by_second, PEAK_QUANTILE))


def with_peak(load: Trace, fps: float) -> Trace:
    return load.scaled(fps / peak_fps(load))


def draw_load(rng: np.random.Generator) -> Trace:
    """A changing load to train on, with a peak of 1."""
    shapes: tuple[Callable[[np.random.Generator], Trace], ...] = (
        _bursts,
        _bursts,
        _periodic,
        _mostly_idle,
        _erratic,
        _erratic,
        _several_cameras,
    )
    load = shapes[rng.integers(len(shapes))](rng)
    return with_peak(load.from_sample(int(rng.integers(len(load.values)))), 1.0)


def _alternating(lengths_s: list[float], rates: list[float]) -> Trace:
    ends_s = np.cumsum(lengths_s).tolist()
    return Trace((0.0, *ends_s[:-1]), tuple(rates), ends_s[-1])


def _on_and_off(rng: np.random.Generator, *, on_s: float, off_s: float, quiet: float) -> Trace:
    """Spells of random lengths about those means. Bursts may differ in height."""
    lowest = rng.choice((1.0, 0.7, 0.3))
    count = math.ceil(DRAWN_LENGTH_S / (on_s + off_s)) + 1
    lengths_s = np.maximum(rng.gamma(2, 0.5, (count, 2)) * (off_s, on_s), 0.3)
    rates = np.column_stack((np.full(count, quiet), rng.uniform(lowest, 1, count)))
    return _alternating(lengths_s.ravel().tolist(), rates.ravel().tolist())


def _quiet_rate(rng: np.random.Generator) -> float:
    return 0.0 if rng.random() < 0.35 else log_uniform(rng, 0.02, 0.4)


def _bursts(rng: np.random.Generator) -> Trace:
    on_s, off_s = log_uniform(rng, 1, 20), log_uniform(rng, 2, 30)
    return _on_and_off(rng, on_s=on_s, off_s=off_s, quiet=_quiet_rate(rng))


def _mostly_idle(rng: np.random.Generator) -> Trace:
    return _on_and_off(rng, on_s=log_uniform(rng, 3, 30), off_s=log_uniform(rng, 30, 150), quiet=0)


def _periodic(rng: np.random.Generator) -> Trace:
    period_s, quiet = log_uniform(rng, 4, 60), _quiet_rate(rng)
    if rng.random() < 0.5:
        on_s = period_s * rng.uniform(0.1, 0.7)
        return _alternating([period_s - on_s, on_s], [quiet, 1.0])
    wave = np.sin(np.linspace(0, np.pi, max(4, round(period_s)), endpoint=False))
    return Trace.evenly(quiet + (1 - quiet) * wave ** rng.uniform(1, 6))


def _erratic(rng: np.random.Generator) -> Trace:
    """A rate that wanders and jumps from second to second, with silences."""
    kept, silent_ratio = rng.uniform(0.3, 0.97), rng.uniform(0, 0.8)
    level = [rng.normal()]
    for push in rng.normal(0, math.sqrt(1 - kept**2), DRAWN_LENGTH_S - 1):
        level.append(kept * level[-1] + push)
    above = np.maximum(np.array(level) - np.quantile(level, silent_ratio), 0)
    jitter = rng.lognormal(0, rng.uniform(0.1, 0.7), DRAWN_LENGTH_S)
    return Trace.evenly(above ** rng.uniform(0.3, 1.2) * jitter)


def _several_cameras(rng: np.random.Generator) -> Trace:
    cameras = [_bursts(rng) for _ in range(rng.integers(2, 5))]
    return Trace.evenly(sum(c.at(second) for c in cameras) for second in range(DRAWN_LENGTH_S))
