"""Running a policy on a cluster, and the record of what came of it."""

import math
import statistics
from collections.abc import Callable, Iterator, Sequence
from typing import Protocol

from msgspec import Struct
from msgspec.structs import replace

from placerd.core.latencies import percentile
from placerd.core.objectives import RewardFunction, RewardTerms, reward_terms
from placerd.core.observation import Objective, Observation, Traffic
from placerd.core.plan import Plan
from placerd.simulation.simulator.cluster import Outcome


class SteppedCluster(Protocol):
    """A simulated cluster, or a running one."""

    def observe(self) -> Observation: ...

    def step(
        self, plan: Plan, decide_again: Callable[[Observation], Plan] | None = None, /
    ) -> Outcome: ...


class Step(Struct, frozen=True, kw_only=True):
    time_s: float
    """At its end, since the start of the episode."""
    duration_s: float
    plan: Plan
    """The last that was chosen, if a sudden backlog called for a second."""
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
    latency_p95_ms: float | None = None
    """From a frame's arrival."""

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
    cluster: SteppedCluster,
    decide: Callable[[Observation], Plan],
    duration_s: float,
    own_reward: RewardFunction | None = None,
) -> Iterator[Step]:
    """A step for each period."""
    observation = cluster.observe()
    started_s = observation.time_s
    while observation.time_s - started_s < duration_s - 1e-6:
        plan, outcome, earlier_traffic = _run_period(cluster, decide, observation)
        before, observation = observation, cluster.observe()
        period = replace(observation, traffic=earlier_traffic + observation.traffic)
        yield Step(
            time_s=observation.time_s - started_s,
            duration_s=observation.time_s - before.time_s,
            plan=plan,
            split=plan.split(observation.head),
            outcome=outcome,
            reward=_as_terms(own_reward(period)) if own_reward else reward_terms(period),
        )


def _run_period(
    cluster: SteppedCluster, decide: Callable[[Observation], Plan], observation: Observation
) -> tuple[Plan, Outcome, Traffic]:
    """Also returns the traffic that a decision in the middle of the period has taken."""
    plan, traffic = decide(observation), Traffic()

    def decide_again(sudden: Observation) -> Plan:
        nonlocal plan, traffic
        plan, traffic = decide(sudden), traffic + sudden.traffic
        return plan

    outcome = cluster.step(plan, decide_again)
    return plan, outcome, traffic


def _as_terms(reward: float) -> RewardTerms:
    return RewardTerms(objective=reward, rate_miss=0.0, latency_miss=0.0, heat=0.0)


def summarise(steps: Sequence[Step]) -> EpisodeSummary:
    outcomes = [step.outcome for step in steps]
    seconds = [step.duration_s for step in steps]
    frames = [step.outcome.fps * step.duration_s for step in steps]
    wanted_frames = sum(step.outcome.wanted_fps * step.duration_s for step in steps)
    # A frame that waited is delivered in a later period than the one that wanted it.
    useful_frames = min(sum(frames), wanted_frames)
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
        latency_p95_ms=percentile([(ms, n) for o in outcomes for n, ms in o.latencies], 0.95),
    )
