"""The paragraph that opens a live report: what placerd gained or lost on these boards."""

import statistics
from collections.abc import Callable, Sequence

from msgspec import Struct

from placerd.simulation.evaluation.scores import Estimate
from placerd.simulation.simulator.episode import Step, summarise

AS_FOUND = "as-found"
LIVE_POLICIES = ("dqn", "planner", "local", AS_FOUND)

Rounds = Sequence[Sequence[Step]]


class _Figures(Struct, frozen=True, kw_only=True):
    fps: float
    delivered_ratio: float | None
    latency_ms: float | None
    latency_p95_ms: float | None
    temperature_c: float | None
    """The hottest board's, on average."""
    watts: float

    @classmethod
    def of(cls, steps: Sequence[Step]) -> "_Figures":
        summary = summarise(steps)
        hottest_c = [
            max(s.outcome.temperature_c.values()) for s in steps if s.outcome.temperature_c
        ]
        latencies = [pair for step in steps for pair in step.outcome.latencies]
        frames, ms = zip(*latencies, strict=True) if latencies else ((), ())
        return cls(
            fps=summary.fps,
            delivered_ratio=summary.delivered_ratio,
            latency_ms=statistics.fmean(ms, frames) if latencies else summary.latency_ms,
            latency_p95_ms=summary.latency_p95_ms,
            temperature_c=statistics.fmean(hottest_c) if hottest_c else None,
            watts=summary.watts,
        )


_MEASURES: dict[str, Callable[[_Figures], float | None]] = {
    "frames": lambda figures: figures.fps,
    "latency": lambda figures: figures.latency_ms,
    "temperature": lambda figures: figures.temperature_c,
    "watts": lambda figures: figures.watts,
}


def live_summary(
    rounds: dict[str, Rounds], *, own_policy: str, boards: int, power_is_measured: bool
) -> str:
    """`rounds` are by policy. The daemon's own, or else the first, stands for placerd."""
    others = [label for label in rounds if label != AS_FOUND]
    if not others or AS_FOUND not in rounds:
        return (
            "This run cannot say what placerd gained or lost here. For that, it needs both "
            f"--policy {own_policy} and --policy {AS_FOUND}."
        )
    label = own_policy if own_policy in others else others[0]
    ours, theirs = (
        _Figures.of([step for steps in rounds[name] for step in steps])
        for name in (label, AS_FOUND)
    )
    if not (ours.fps or theirs.fps):
        return (
            "No frames came during this run, so it cannot say what placerd gained or lost here. "
            "Start a camera or a client, or offer frames with --load."
        )
    sentences = [
        f"Against the head alone with its clocks untouched, placerd ({label}) delivered "
        + _frames(ours, theirs),
        _latency(ours, theirs),
        _temperature(ours, theirs),
        _power(ours, theirs, boards, power_is_measured),
        _noise(rounds[label], rounds[AS_FOUND]),
    ]
    return " ".join(filter(None, sentences))


def _frames(ours: _Figures, theirs: _Figures) -> str:
    change = _change(ours.fps, theirs.fps, "more frames", "fewer frames", "as many frames")
    text = f"{change} here: {ours.fps:.1f} against {theirs.fps:.1f} a second"
    if ours.delivered_ratio is None or theirs.delivered_ratio is None:
        return f"{text}."
    shares = f"{ours.delivered_ratio:.1%} against {theirs.delivered_ratio:.1%}"
    return f"{text}, or {shares} of those wanted."


def _latency(ours: _Figures, theirs: _Figures) -> str | None:
    if not (ours.latency_ms and theirs.latency_ms):
        return None
    change = _change(ours.latency_ms, theirs.latency_ms, "higher", "lower", "the same")
    text = f"Latency was {change}: {ours.latency_ms:.0f} against {theirs.latency_ms:.0f} ms"
    if not (ours.latency_p95_ms and theirs.latency_p95_ms):
        return f"{text}."
    return (
        f"{text} on average, and {ours.latency_p95_ms:.0f} against {theirs.latency_p95_ms:.0f} ms "
        "at the 95th percentile."
    )


def _temperature(ours: _Figures, theirs: _Figures) -> str:
    if ours.temperature_c is None or theirs.temperature_c is None:
        return "No board has a temperature sensor."
    rise_c = round(ours.temperature_c - theirs.temperature_c, 1)
    change = f"{abs(rise_c)} °C {'higher' if rise_c > 0 else 'lower'}" if rise_c else "the same"
    return (
        f"The hottest board's temperature was {change}: {ours.temperature_c:.1f} against "
        f"{theirs.temperature_c:.1f} °C."
    )


def _power(ours: _Figures, theirs: _Figures, boards: int, is_measured: bool) -> str:
    change = _change(ours.watts, theirs.watts, "more power", "less power", "the same power")
    who = "The board" if boards == 1 else f"The {boards} boards, busy or idle,"
    source = "measured" if is_measured else "estimated from load and clock"
    return f"{who} drew {change}: {ours.watts:.2f} against {theirs.watts:.2f} W, {source}."


def _noise(ours: Rounds, theirs: Rounds) -> str | None:
    """Each round gave both policies the same stretch of the load, so the rounds are paired."""
    if len(ours) < 2:
        return "A single round cannot tell these differences from noise; raise --seconds."
    pairs = [(_Figures.of(a), _Figures.of(b)) for a, b in zip(ours, theirs, strict=True)]
    unsure = []
    for name, measure in _MEASURES.items():
        figures = [(measure(a), measure(b)) for a, b in pairs]
        gaps = [a - b for a, b in figures if a is not None and b is not None]
        if any(gaps):
            gap = Estimate.of(gaps)
            if gap.low is None or gap.high is None or gap.low <= 0 <= gap.high:
                unsure.append(name)
    if not unsure:
        return None
    listed = " and ".join(filter(None, (", ".join(unsure[:-1]), unsure[-1])))
    return f"Over these {len(ours)} rounds, the difference in {listed} is within the noise."


def _change(ours: float, theirs: float, more: str, less: str, same: str) -> str:
    if not theirs:
        return more if ours else same
    percent = round(100 * (ours / theirs - 1))
    return f"{abs(percent)}% {more if percent > 0 else less}" if percent else same
