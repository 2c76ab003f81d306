"""The plots of an evaluation's report."""

import math
from collections.abc import Callable, Sequence
from pathlib import Path

from matplotlib.axes import Axes
from matplotlib.figure import Figure

from placerd.core.observation import Objective
from placerd.simulation.evaluation.scores import ScoredRun, merit_ratio, trials_of
from placerd.simulation.simulator.episode import Step

# More lines than this cannot be told apart.
MAX_LINES = 4

_SERIES: dict[str, Callable[[Step], float | None]] = {
    "frames/s": lambda step: step.outcome.fps,
    "latency, ms": lambda step: step.outcome.latency_ms,
    "watts": lambda step: step.outcome.power_w,
    "hottest, °C": lambda step: max(step.outcome.temperature_c.values(), default=None),
    "split": lambda step: step.split,
}


def draw_plots(folder: Path, trials: Sequence[ScoredRun]) -> list[Path]:
    """For each objective: the policies side by side, and the first run as it unfolded."""
    paths = []
    for objective in dict.fromkeys(trial.objective for trial in trials):
        figure = Figure(figsize=(13, 7), layout="constrained")
        panels = figure.subplot_mosaic([["merit", name] for name in _SERIES], width_ratios=(2, 3))
        _draw_merits(panels["merit"], trials, objective)
        _draw_first_runs(panels, [trial for trial in trials if trial.objective == objective])
        paths.append(folder / f"{objective}.png")
        figure.savefig(paths[-1], dpi=90)
    return paths


def _draw_merits(axes: Axes, trials: Sequence[ScoredRun], objective: Objective) -> None:
    labels = list(dict.fromkeys(trial.label for trial in trials))
    reference = "planner" if "planner" in labels else labels[0]
    theirs = trials_of(trials, reference, objective)
    ratios = [merit_ratio(trials_of(trials, label, objective), theirs) for label in labels]
    margins = [(ratio.high or ratio.mean) - ratio.mean for ratio in ratios]
    bars = axes.barh(list(map(_literal, labels)), [ratio.mean for ratio in ratios], xerr=margins)
    axes.bar_label(bars, fmt="%.3f", label_type="center", color="white")
    axes.axvline(1, color="grey", linewidth=0.8)
    axes.invert_yaxis()
    axes.set_title(_literal(f"{objective}, against {reference}; more is better"))


def _draw_first_runs(panels: dict[str, Axes], trials: Sequence[ScoredRun]) -> None:
    first = trials[0]
    paired = [t for t in trials if (t.scenario, t.seed) == (first.scenario, first.seed)]
    for name, value_of in _SERIES.items():
        for trial in paired[:MAX_LINES]:
            steps = trial.run.steps
            values = [math.nan if (value := value_of(step)) is None else value for step in steps]
            times_s = [step.time_s for step in steps]
            panels[name].plot(times_s, values, label=_literal(trial.label), linewidth=1)
        panels[name].set_ylabel(name)
    panels["frames/s"].set_title(f"{first.scenario}, seed {first.seed}")
    panels["frames/s"].legend(ncols=MAX_LINES)
    panels["split"].set_xlabel("seconds")


def _literal(text: str) -> str:
    """Matplotlib reads what stands between dollar signs as a formula."""
    return text.replace("$", r"\$")
