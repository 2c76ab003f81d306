"""The training loop: one short episode after another, each in a newly drawn scenario."""

import math
from collections.abc import Iterator

import numpy as np
from msgspec.structs import replace

from placerd.agents.training.progress import EpisodeRecord, EpisodeTally
from placerd.agents.training.settings import TrainingSettings
from placerd.agents.training.trainee import Trainee
from placerd.core.objectives import idle_power_w, reward_terms
from placerd.core.observation import Observation, Traffic
from placerd.core.planner import Planner
from placerd.simulation.scenarios import training_scenario
from placerd.simulation.simulator.cluster import Outcome, SimulatedCluster

# So long that rounding to whole frames is lost in it.
LONG_WINDOW_S = 1e6


def train(
    trainee: Trainee, settings: TrainingSettings, *, earlier_episodes: int = 0
) -> Iterator[EpisodeRecord]:
    """`earlier_episodes` gives a resumed run scenarios that it has not seen."""
    rng = np.random.default_rng(np.random.SeedSequence(settings.seed, spawn_key=[earlier_episodes]))
    for start in range(0, settings.steps, settings.episode_steps):
        end, done = min(start + settings.episode_steps, settings.steps), start / settings.steps
        cluster = SimulatedCluster(training_scenario(rng), int(rng.integers(2**32)))
        tally = _run_episode(trainee, cluster, end - start, done)
        loss = trainee.finish_episode(done)
        yield tally.record(steps=end, objective=cluster.scenario.goal.objective, loss=loss)


def exact_reward(observation: Observation, outcome: Outcome) -> float:
    """The daemon's reward, from the period's true rates.

    Counting whole frames makes a period's reward far noisier than the differences between
    candidates. Only this teaching signal is exact: the agent sees what a daemon would.
    """
    frames = round(outcome.fps * LONG_WINDOW_S)
    saturating = math.isinf(outcome.wanted_fps)
    traffic = Traffic(
        window_s=LONG_WINDOW_S,
        offered_frames=frames if saturating else round(outcome.wanted_fps * LONG_WINDOW_S),
        delivered_frames=frames,
        blocked_s=LONG_WINDOW_S if saturating else 0.0,
        latency_s=frames * (outcome.latency_ms or 0.0) / 1000,
    )
    terms = reward_terms(replace(observation, traffic=traffic))
    if observation.goal.objective == "energy":
        terms = replace(terms, objective=-outcome.power_w / idle_power_w(observation))
    return terms.total


def _run_episode(
    trainee: Trainee, cluster: SimulatedCluster, steps: int, done: float
) -> EpisodeTally:
    planner, tally = Planner(), EpisodeTally()
    observation, reward = cluster.observe(), 0.0
    for _ in range(steps):
        planner.observe(observation)
        plan = trainee.act(observation, planner, reward, done)
        outcome = cluster.step(plan)
        observation = cluster.observe()
        reward = exact_reward(observation, outcome)
        tally.add(plan, planner, reward)
    return tally
