"""What the DQN must do to earn its place, checked against an evaluation."""

from collections.abc import Callable, Iterator, Sequence
from typing import Literal

from msgspec import Struct
from msgspec.structs import replace

from placerd.core.observation import Objective
from placerd.simulation.evaluation.scores import (
    Estimate,
    ScoredRun,
    met_ratio,
    paired_ratio,
    trials_of,
)
from placerd.simulation.scenarios import OBJECTIVES

Figure = Literal["merit", "delivered", "watts", "latency_p95"]

_FIGURES: dict[Figure, Callable[[ScoredRun], float]] = {
    "merit": lambda trial: trial.merit,
    "delivered": lambda trial: trial.summary.fps,
    "watts": lambda trial: trial.summary.watts,
    "latency_p95": lambda trial: trial.summary.latency_p95_ms or 0.0,
}


class DqnClaim(Struct, frozen=True):
    objective: Objective
    rival: str
    bar: float
    """For the DQN's figure over the rival's."""
    figure: Figure = "merit"
    clearly: bool = False
    """The whole interval must reach it, not only the mean."""
    no_more_misses: bool = False

    @property
    def less_is_better(self) -> bool:
        return self.figure in ("watts", "latency_p95")

    @property
    def text(self) -> str:
        side = "at most" if self.less_is_better else "at least"
        bar = f"{'interval above' if self.clearly else side} {self.bar:g}"
        return f"{bar}, no more misses" if self.no_more_misses else bar


STEADY_CLAIMS = (
    *(DqnClaim(objective, "planner", 0.99) for objective in OBJECTIVES),
    *(DqnClaim(objective, "foresight", 0.97) for objective in OBJECTIVES),
    *(DqnClaim(objective, "random", 1.0, clearly=True) for objective in OBJECTIVES),
    DqnClaim("throughput", "local", 1.5),
    DqnClaim("throughput", "fixed", 1.05),
    DqnClaim("throughput", "deal", 1.0),
    DqnClaim("energy", "local", 1.0, no_more_misses=True),
    DqnClaim("energy", "fixed", 1.0, no_more_misses=True),
)

LOAD_CLAIMS = (
    *(DqnClaim(objective, "deal", 0.99, "delivered") for objective in OBJECTIVES),
    DqnClaim("latency", "deal", 1.0, "latency_p95"),
    DqnClaim("energy", "deal", 0.99, "watts"),
    *(DqnClaim(objective, "static", 0.99) for objective in ("latency", "energy")),
    *(DqnClaim(objective, "untrained", 1.0) for objective in ("latency", "energy")),
)
# Under a load, learning must gain this much for latency or for energy.
LEARNED_LEAD = 1.03


class CheckedClaim(Struct, frozen=True, kw_only=True):
    objective: Objective
    rival: str
    needs: str
    ratio: Estimate
    target_met_ratios: tuple[float | None, float | None]
    """The DQN's and the rival's."""
    holds: bool | None
    """None if it takes an interval and there was one seed, or an objective that did not run."""
    watts_ratio: Estimate
    """The DQN's watts over the rival's. For `energy`, the merit is delivery per watt, not this."""
    scenario_ratios: dict[str, Estimate]
    """`ratio` for each scenario, since their clusters differ far more than their seeds."""
    figure: Figure = "merit"
    """What `ratio` compares."""


def claims_for(*, under_load: bool) -> list[DqnClaim]:
    claims = LOAD_CLAIMS if under_load else STEADY_CLAIMS
    return sorted(claims, key=lambda claim: OBJECTIVES.index(claim.objective))


def check_claims(
    trials: Sequence[ScoredRun], *, under_load: bool = False
) -> Iterator[CheckedClaim]:
    """Those for which both `dqn` and the rival ran."""
    found = (_check(claim, trials) for claim in claims_for(under_load=under_load))
    findings = [finding for finding in found if finding]
    yield from findings
    if leads := [finding for finding in findings if finding.rival == "untrained"]:
        best = max(leads, key=lambda finding: finding.ratio.mean)
        holds = best.ratio.mean >= LEARNED_LEAD
        needs = f"at least {LEARNED_LEAD:g} for latency or energy"
        yield replace(best, needs=needs, holds=holds if holds or len(leads) > 1 else None)


def _check(claim: DqnClaim, trials: Sequence[ScoredRun]) -> CheckedClaim | None:
    ours = trials_of(trials, "dqn", claim.objective)
    theirs = trials_of(trials, claim.rival, claim.objective)
    if not ours or not theirs:
        return None
    figure = _FIGURES[claim.figure]
    ratio, met = paired_ratio(ours, theirs, figure), (met_ratio(ours), met_ratio(theirs))
    holds = None
    if (reached := ratio.low if claim.clearly else ratio.mean) is not None:
        misses_more = claim.no_more_misses and (met[0] or 0.0) < (met[1] or 0.0)
        clears = reached <= claim.bar if claim.less_is_better else reached >= claim.bar
        holds = clears and not misses_more
    return CheckedClaim(
        objective=claim.objective,
        rival=claim.rival,
        needs=claim.text,
        ratio=ratio,
        target_met_ratios=met,
        holds=holds,
        watts_ratio=paired_ratio(ours, theirs, _FIGURES["watts"]),
        scenario_ratios={
            name: paired_ratio([trial for trial in ours if trial.scenario == name], theirs, figure)
            for name in dict.fromkeys(trial.scenario for trial in ours)
        },
        figure=claim.figure,
    )
