"""Means of an evaluation's runs, and paired comparisons with their intervals."""

import math
import statistics
from collections import defaultdict
from collections.abc import Callable, Iterable, Sequence

from msgspec import Struct

from placerd.core.observation import Objective
from placerd.simulation.evaluation.rivals import Entrant, RivalRun
from placerd.simulation.simulator.episode import EpisodeSummary, summarise

# Student's t for a 95% interval, by degrees of freedom. Beyond the table its last entry errs wide.
_T_95 = (12.706, 4.303, 3.182, 2.776, 2.571, 2.447, 2.365, 2.306, 2.262)
# Stands in for the zeros of a run that delivered nothing, which have no logarithm.
_MIN_FIGURE = 1e-9


class ScoredRun(Struct, frozen=True, kw_only=True):
    """One policy's run of one scenario."""

    label: str
    tuning: str
    objective: Objective
    scenario: str
    seed: int
    summary: EpisodeSummary
    run: RivalRun

    @classmethod
    def of(
        cls, entrant: Entrant, run: RivalRun, objective: Objective, scenario: str, seed: int
    ) -> "ScoredRun":
        return cls(
            label=entrant.label,
            tuning=entrant.tuning,
            objective=objective,
            scenario=scenario,
            seed=seed,
            summary=summarise(run.steps),
            run=run,
        )

    @property
    def merit(self) -> float:
        return self.summary.merit(self.objective)


class Estimate(Struct, frozen=True):
    """A mean over seeds with its 95% interval, which a single seed cannot give."""

    mean: float
    low: float | None = None
    high: float | None = None

    @classmethod
    def of(cls, by_seed: Sequence[float]) -> "Estimate":
        mean = statistics.fmean(by_seed)
        if len(by_seed) < 2:
            return cls(mean)
        t = _T_95[min(len(by_seed) - 1, len(_T_95)) - 1]
        margin = t * statistics.stdev(by_seed) / math.sqrt(len(by_seed))
        return cls(mean, mean - margin, mean + margin)

    def __str__(self) -> str:
        margin = "" if self.high is None else f" ± {self.high - self.mean:.3f}"
        return f"{self.mean:.3f}{margin}"


class PolicyResult(Struct, frozen=True, kw_only=True):
    """One policy's means for one objective, over every scenario and seed."""

    policy: str
    objective: Objective
    fps: float
    latency_ms: float | None
    watts: float
    target_met_ratio: float | None
    seconds_over_limit: float
    reward: float
    merit: Estimate | None
    """In the objective's own unit, over `planner`'s on the same runs. More is better."""
    departure_ratio: float | None
    """Of the decisions that were not the planner's first choice."""
    tuning: str
    """Of the planner that it ran with."""
    delivered_ratio: float | None = None
    """Of the frames that were offered, up to the target. None for a client that never rests."""
    latency_p95_ms: float | None = None
    """From a frame's arrival."""


def mean_log_merit(trials: Iterable[ScoredRun]) -> float:
    return _mean(_log(trial.merit) for trial in trials) or 0.0


def trials_of(trials: Iterable[ScoredRun], label: str, objective: Objective) -> list[ScoredRun]:
    return [trial for trial in trials if (trial.label, trial.objective) == (label, objective)]


def merit_ratio(ours: Sequence[ScoredRun], theirs: Sequence[ScoredRun]) -> Estimate:
    return paired_ratio(ours, theirs, lambda trial: trial.merit)


def paired_ratio(
    ours: Sequence[ScoredRun], theirs: Sequence[ScoredRun], figure: Callable[[ScoredRun], float]
) -> Estimate:
    """Our figure over theirs on the same runs.

    Each seed gives a geometric mean over the scenarios, so that a fast model counts no more.
    """
    rivals = {(trial.scenario, trial.seed): trial for trial in theirs}
    by_seed = defaultdict(list)
    for trial in ours:
        rival = rivals[trial.scenario, trial.seed]
        by_seed[trial.seed].append(_log(figure(trial)) - _log(figure(rival)))
    return Estimate.of([math.exp(statistics.fmean(logs)) for logs in by_seed.values()])


def met_ratio(trials: Iterable[ScoredRun]) -> float | None:
    return _mean(trial.summary.target_met_ratio for trial in trials)


def results_of(trials: Sequence[ScoredRun]) -> list[PolicyResult]:
    labels = dict.fromkeys(trial.label for trial in trials)
    return [
        _result(trials_of(trials, label, objective), trials_of(trials, "planner", objective))
        for objective in dict.fromkeys(trial.objective for trial in trials)
        for label in labels
    ]


def _result(trials: Sequence[ScoredRun], planned: Sequence[ScoredRun]) -> PolicyResult:
    summaries = [trial.summary for trial in trials]
    return PolicyResult(
        policy=trials[0].label,
        objective=trials[0].objective,
        fps=statistics.fmean(summary.fps for summary in summaries),
        latency_ms=_mean(summary.latency_ms for summary in summaries),
        watts=statistics.fmean(summary.watts for summary in summaries),
        target_met_ratio=met_ratio(trials),
        seconds_over_limit=statistics.fmean(summary.seconds_over_limit for summary in summaries),
        reward=statistics.fmean(summary.reward for summary in summaries),
        merit=merit_ratio(trials, planned) if planned else None,
        departure_ratio=_mean(trial.run.departure_ratio for trial in trials),
        tuning=trials[0].tuning,
        delivered_ratio=_mean(summary.delivered_ratio for summary in summaries),
        latency_p95_ms=_mean(summary.latency_p95_ms for summary in summaries),
    )


def _log(figure: float) -> float:
    return math.log(max(figure, _MIN_FIGURE))


def _mean(values: Iterable[float | None]) -> float | None:
    known = [value for value in values if value is not None]
    return statistics.fmean(known) if known else None
