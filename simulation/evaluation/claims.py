"""What the DQN must do to earn its place, checked against an evaluation."""

from collections.abc import Iterator, Sequence

from msgspec import Struct

from placerd.core.observation import Objective
from placerd.simulation.evaluation.scores import (
    Estimate,
    ScoredRun,
    merit_ratio,
    met_ratio,
    paired_ratio,
    trials_of,
)
from placerd.simulation.scenarios import OBJECTIVES


class Claim(Struct, frozen=True):
    objective: Objective
    rival: str
    at_least: float
    """The DQN's merit over the rival's."""
    clearly: bool = False
    """The whole interval must reach it, not only the mean."""
    no_more_misses: bool = False

    @property
    def text(self) -> str:
        bar = f"interval above {self.at_least:g}" if self.clearly else f"at least {self.at_least:g}"
        return f"{bar}, no more misses" if self.no_more_misses else bar


CLAIMS = (
    *(Claim(objective, "planner", 0.99) for objective in OBJECTIVES),
    *(Claim(objective, "foresight", 0.97) for objective in OBJECTIVES),
    *(Claim(objective, "random", 1.0, clearly=True) for objective in OBJECTIVES),
    Claim("throughput", "local", 1.5),
    Claim("throughput", "fixed", 1.05),
    Claim("throughput", "deal", 1.0),
    Claim("energy", "local", 1.0, no_more_misses=True),
    Claim("energy", "fixed", 1.0, no_more_misses=True),
)


class Finding(Struct, frozen=True, kw_only=True):
    objective: Objective
    rival: str
    needs: str
    ratio: Estimate
    target_met_ratios: tuple[float | None, float | None]
    """The DQN's and the rival's."""
    holds: bool | None
    """None if it takes an interval, and there was only one seed."""
    watts_ratio: Estimate
    """The DQN's watts over the rival's. For `energy`, `ratio` is delivery per watt, not this."""
    scenario_ratios: dict[str, Estimate]
    """`ratio` for each scenario, since their clusters differ far more than their seeds."""


def check_claims(trials: Sequence[ScoredRun]) -> Iterator[Finding]:
    """Those for which both `dqn` and the rival ran."""
    for claim in sorted(CLAIMS, key=lambda claim: OBJECTIVES.index(claim.objective)):
        ours = trials_of(trials, "dqn", claim.objective)
        theirs = trials_of(trials, claim.rival, claim.objective)
        if not ours or not theirs:
            continue
        ratio, met = merit_ratio(ours, theirs), (met_ratio(ours), met_ratio(theirs))
        reached = ratio.low if claim.clearly else ratio.mean
        misses_more = claim.no_more_misses and (met[0] or 0.0) < (met[1] or 0.0)
        yield Finding(
            objective=claim.objective,
            rival=claim.rival,
            needs=claim.text,
            ratio=ratio,
            target_met_ratios=met,
            holds=None if reached is None else reached >= claim.at_least and not misses_more,
            watts_ratio=paired_ratio(ours, theirs, lambda trial: trial.summary.watts),
            scenario_ratios={
                name: merit_ratio([trial for trial in ours if trial.scenario == name], theirs)
                for name in dict.fromkeys(trial.scenario for trial in ours)
            },
        )
