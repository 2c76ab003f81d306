"""Policies in training, where poor choices cost nothing: the DQN, or a user's own class."""

import contextlib
import statistics
from collections.abc import Callable, Iterator, Sequence
from dataclasses import replace
from pathlib import Path
from typing import Protocol, runtime_checkable

import numpy as np

from placerd.agents.checkpoint import Checkpoint, as_origin, read_checkpoint, write_checkpoint
from placerd.agents.dqn import best_action
from placerd.agents.features import FeatureReader, Situation
from placerd.agents.network import MAX_CORRECTION
from placerd.agents.policy import Policy, checked_plan, load_policy
from placerd.agents.training.experience import Choice, gains_of, transition
from placerd.agents.training.settings import TrainingSettings
from placerd.core.cost.estimators import WeightedMean
from placerd.core.errors import PlacerdError
from placerd.core.observation import Observation
from placerd.core.plan import Plan
from placerd.core.planner import Planner
from placerd.core.prediction import Candidate
from placerd.support.files import replacing

Rehearse = Callable[[Observation, Sequence[Candidate], Plan], list[float]]
"""What each candidate would earn in the coming period, with that plan to fall back on."""


class Trainee(Protocol):
    """Training is a series of episodes: `act` at each period, and then `finish_episode`."""

    def act(
        self,
        observation: Observation,
        planner: Planner,
        reward: float,
        done: float,
        rehearse: Rehearse | None = None,
    ) -> Plan:
        """`reward` is that of the previous plan. `done` rises from 0 to 1 during training."""
        ...

    def finish_episode(self, done: float) -> float | None:
        """Returns the loss, if there is one."""
        ...

    def save(self, path: Path) -> None: ...


@runtime_checkable
class TrainablePolicy(Policy, Protocol):
    """What `placerd train --policy file.py:Class` needs of the class."""

    def learn(
        self, observation: Observation, plan: Plan, reward: float, next_observation: Observation
    ) -> float | None:
        """May return a loss, for the log."""
        ...

    def save(self, path: Path) -> None: ...

    def load(self, path: Path) -> None: ...


def make_trainee(
    policy: str, settings: TrainingSettings, start: Path | None, *, own_reward: bool = False
) -> Trainee:
    """Without a checkpoint to start from, the DQN starts untrained."""
    if policy == "dqn":
        return DqnTrainee(
            settings, read_checkpoint(start) if start else None, own_reward=own_reward
        )
    loaded = load_policy(policy, checkpoint=start)
    if not isinstance(loaded, TrainablePolicy):
        raise PlacerdError(
            f"{policy} cannot be trained: that takes dqn, or a class with the methods "
            "learn(observation, plan, reward, next_observation), save(path) and load(path)"
        )
    return UserTrainee(policy, loaded)


class DqnTrainee:
    """Explores during an episode and learns after it, so that acting stays quick."""

    def __init__(
        self, settings: TrainingSettings, start: Checkpoint | None, *, own_reward: bool = False
    ) -> None:
        # Here, so that a user's own class can be trained without PyTorch.
        from placerd.agents.training.trainer import DqnTrainer

        self._settings = settings
        self._own_reward = own_reward
        self._rng = np.random.default_rng([settings.seed, start.steps if start else 0])
        self._trainer = DqnTrainer(start or Checkpoint.untrained(self._rng), settings, self._rng)
        self._unstudied_steps = 0
        self._choice: Choice | None
        self._begin_episode()

    def act(
        self,
        observation: Observation,
        planner: Planner,
        reward: float,
        done: float,
        rehearse: Rehearse | None = None,
    ) -> Plan:
        situation = replace(self._reader.read(observation, planner), reward=reward)
        if self._choice and (lesson := transition(self._choice, self._measured(situation))):
            self._trainer.remember(lesson)
        self._unstudied_steps += 1
        # The others could never win, so there is nothing to learn about them.
        within_reach = np.flatnonzero(situation.rows[:, 0] > -MAX_CORRECTION)
        if rehearse and len(within_reach) > 1:
            strongest = max(situation.candidates, key=lambda candidate: candidate.burst_fps)
            tried = [situation.candidates[number] for number in within_reach]
            gains = gains_of(rehearse(observation, tried, strongest.plan), situation)
            self._trainer.remember_comparison(situation.rows[within_reach], gains)

        first, last = self._settings.first_exploration, self._settings.last_exploration
        if self._rng.random() < first + (last - first) * done:
            action = int(self._rng.choice(within_reach))
        else:
            action = best_action(self._network, situation)
        self._choice = Choice(situation, action)
        return self._choice.candidate.plan

    def finish_episode(self, done: float) -> float | None:
        updates, self._unstudied_steps = divmod(
            self._unstudied_steps, self._settings.steps_per_update
        )
        # Ever smaller steps average the noise out of the final weights.
        loss = self._trainer.study(updates, pace=1 - done)
        self._begin_episode()
        return loss

    def save(self, path: Path) -> None:
        write_checkpoint(as_origin(self._trainer.checkpoint()), path)

    def _measured(self, situation: Situation) -> Situation:
        """The cost model knows nothing of a user's reward, so that is held against its own mean."""
        if not self._own_reward:
            return situation
        self._usual_reward.add(situation.reward, 1.0)
        return replace(situation, baseline=self._usual_reward.value, readiness=0.0)

    def _begin_episode(self) -> None:
        self._usual_reward = WeightedMean(0.0, prior_weight=0.0, memory=100.0)
        self._network = self._trainer.network()
        self._reader = FeatureReader()
        self._choice = None


class UserTrainee:
    def __init__(self, name: str, policy: TrainablePolicy) -> None:
        self._name = name
        self._policy = policy
        self._previous: tuple[Observation, Plan] | None = None
        self._losses: list[float] = []

    def act(
        self,
        observation: Observation,
        planner: Planner,
        reward: float,
        done: float,
        rehearse: Rehearse | None = None,
    ) -> Plan:
        with self._blamed():
            if self._previous:
                loss = self._policy.learn(*self._previous, reward, observation)
                self._losses += [] if loss is None else [float(loss)]
            plan = checked_plan(self._policy.decide(observation, planner), observation)
        self._previous = (observation, plan)
        return plan

    def finish_episode(self, done: float) -> float | None:
        losses, self._losses, self._previous = self._losses, [], None
        return statistics.fmean(losses) if losses else None

    def save(self, path: Path) -> None:
        with replacing(path) as draft:
            with self._blamed():
                self._policy.save(draft)
            if not draft.is_file():
                raise PlacerdError(
                    f"{self._name}.save(path) must write one file, exactly at that path"
                )

    @contextlib.contextmanager
    def _blamed(self) -> Iterator[None]:
        try:
            yield
        except (Exception, SystemExit) as error:
            raise PlacerdError(f"{self._name} failed: {type(error).__name__}: {error}") from error
