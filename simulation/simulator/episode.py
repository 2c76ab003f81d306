"""Running a policy on a cluster, and the record of what came of it."""

import math
import statistics
from collections.abc import Callable, Iterator, Sequence
from typing import Protocol

from msgspec import Struct

from placerd.core.objectives import RewardTerms, reward_terms
from placerd.core.observation import Objective, Observation
from placerd.core.plan import Plan
from placerd.simulation.simulator.cluster import Outcome


class SteppedCluster(Protocol):
    """A simulated cluster, or a running one."""

    def observe(self) -> Observation: ...

    def step(self, plan: Plan) -> Outcome: ...


class Step(Struct, frozen=True, kw_only=True):
    time_s: float
    """At its end, since the start of the episode."""
    duration_s: float
    plan: Plan
    split: int | None
    outcome: Outcome
    reward: RewardTerms


class EpisodeSummary(Struct, frozen=True, kw_only=True):
    fps: float
    latency_ms: float | None
    """The mean over the frames delivered."""
    watts: float
    delivered_ratio: float | None
    """Of the frames that were wanted. None, like `target_met_ratio`, without a target."""
    target_met_ratio: float | None
    seconds_over_limit: float
    reward: float

    def merit(self, objective: Objective) -> float:
        """The objective's own unit, or its inverse, so that more is always better.

        Watts are compared at equal delivery: dropping a tenth of the frames must save a tenth.
        """
        if objective == "throughput":
            return self.fps
        if objective == "latency":
            return 1 / self.latency_ms if self.latency_ms else 0.0
        return (self.fps if self.delivered_ratio is None else self.delivered_ratio) / self.watts


def run_episode(
    cluster: SteppedCluster, decide: Callable[[Observation], Plan], duration_s: float
) -> Iterator[Step]:
    observation = cluster.observe()
    started_s = observation.time_s
    while observation.time_s - started_s < duration_s - 1e-6:
        plan = decide(observation)
        outcome = cluster.step(plan)
        before, observation = observation, cluster.observe()
        yield Step(
            time_s=observation.time_s - started_s,
            duration_s=observation.time_s - before.time_s,
            plan=plan,
            split=plan.split(observation.head),
            outcome=outcome,
            reward=reward_terms(observation),
        )


def summarise(steps: Sequence[Step]) -> EpisodeSummary:
    outcomes = [step.outcome for step in steps]
    seconds = [step.duration_s for step in steps]
    frames = [step.outcome.fps * step.duration_s for step in steps]
    wanted_frames = sum(step.outcome.wanted_fps * step.duration_s for step in steps)
    useful_frames = sum(
        min(o.fps, o.wanted_fps) * s for o, s in zip(outcomes, seconds, strict=True)
    )
    latencies_ms = [outcome.latency_ms or 0.0 for outcome in outcomes]
    met = [outcome.target_met for outcome in outcomes if outcome.target_met is not None]
    return EpisodeSummary(
        fps=sum(frames) / sum(seconds),
        latency_ms=statistics.fmean(latencies_ms, frames) if any(frames) else None,
        watts=statistics.fmean([outcome.power_w for outcome in outcomes], seconds),
        delivered_ratio=useful_frames / wanted_frames if 0 < wanted_frames < math.inf else None,
        target_met_ratio=statistics.fmean(met) if met else None,
        seconds_over_limit=sum(step.duration_s for step in steps if step.outcome.over_limit),
        reward=statistics.fmean([step.reward.total for step in steps], seconds),
    )
