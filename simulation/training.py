"""The training loop: one short episode after another, each in a newly drawn scenario."""

import math
from collections.abc import Iterator

import numpy as np
from msgspec.structs import replace

from placerd.agents.training.progress import EpisodeRecord, EpisodeTally
from placerd.agents.training.settings import TrainingSettings
from placerd.agents.training.trainee import Trainee
from placerd.core.objectives import RewardFunction, blocked_ratio, idle_power_w, reward_terms
from placerd.core.observation import Objective, Observation, Traffic
from placerd.core.planner import Planner
from placerd.simulation.scenarios import training_scenario
from placerd.simulation.simulator.cluster import Outcome, SimulatedCluster
from placerd.simulation.simulator.rehearsal import Rehearsals

# So long that rounding to whole frames is lost in it.
LONG_WINDOW_S = 1e6
# For throughput the cost model's choice is seldom wrong, so there is less to learn.
OBJECTIVE_SHARES: dict[Objective, float] = {"throughput": 0.12, "latency": 0.53, "energy": 0.35}


def train(
    trainee: Trainee,
    settings: TrainingSettings,
    *,
    earlier_episodes: int = 0,
    own_reward: RewardFunction | None = None,
) -> Iterator[EpisodeRecord]:
    """`earlier_episodes` gives a resumed run scenarios that it has not seen."""
    rng = np.random.default_rng(np.random.SeedSequence(settings.seed, spawn_key=[earlier_episodes]))
    for start in range(0, settings.steps, settings.episode_steps):
        end, done = min(start + settings.episode_steps, settings.steps), start / settings.steps
        objective = list(OBJECTIVE_SHARES)[
            rng.multinomial(1, [*OBJECTIVE_SHARES.values()]).argmax()
        ]
        scenario = training_scenario(rng, objective=objective)
        cluster = SimulatedCluster(scenario, int(rng.integers(2**32)))
        tally = _run_episode(trainee, cluster, end - start, done, own_reward)
        loss = trainee.finish_episode(done)
        yield tally.record(steps=end, objective=objective, loss=loss)


def exact_reward(observation: Observation, outcome: Outcome) -> float:
    """The daemon's reward, from the period's true rates.

    Counting whole frames makes a period's reward far noisier than the differences between
    candidates. Only this teaching signal is exact: the agent sees what a daemon would.
    """
    frames = round(outcome.fps * LONG_WINDOW_S)
    route_ms = outcome.latency_ms or 0.0
    saturating = math.isinf(outcome.wanted_fps)
    traffic = Traffic(
        window_s=LONG_WINDOW_S,
        offered_frames=frames if saturating else round(outcome.wanted_fps * LONG_WINDOW_S),
        delivered_frames=frames,
        blocked_s=LONG_WINDOW_S * blocked_ratio(observation.traffic),
        latency_s=frames * route_ms / 1000,
        waiting_s=frames * ((outcome.arrival_latency_ms or route_ms) - route_ms) / 1000,
    )
    terms = reward_terms(replace(observation, traffic=traffic))
    if observation.goal.objective == "energy":
        terms = replace(terms, objective=-outcome.power_w / idle_power_w(observation))
    return terms.total


def _run_episode(
    trainee: Trainee,
    cluster: SimulatedCluster,
    steps: int,
    done: float,
    own_reward: RewardFunction | None,
) -> EpisodeTally:
    planner, tally, rehearsals = Planner(), EpisodeTally(), Rehearsals(cluster, own_reward)
    observation, reward = cluster.observe(), 0.0
    for _ in range(steps):
        planner.observe(observation)
        plan = trainee.act(observation, planner, reward, done, rehearsals.worths)
        outcome = cluster.advance(plan)
        observation = cluster.observe()
        reward = own_reward(observation) if own_reward else exact_reward(observation, outcome)
        tally.add(plan, planner, reward)
    return tally
