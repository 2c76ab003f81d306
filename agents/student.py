"""A DQN with its replay: it takes transitions in and gives better checkpoints out."""

import statistics
from dataclasses import replace

import numpy as np

from placerd.agents.checkpoint import Checkpoint
from placerd.agents.features import FEATURE_COUNT
from placerd.agents.network import Network
from placerd.agents.replay import Replay, Transition
from placerd.agents.settings import UpdateSettings
from placerd.agents.update import DoubleDqn
from placerd.core.decision import MOST_CANDIDATES


class Student:
    def __init__(
        self, start: Checkpoint, settings: UpdateSettings, rng: np.random.Generator
    ) -> None:
        self._settings = settings
        self._rng = rng
        self._replay = Replay(
            settings.replay_size, most_candidates=MOST_CANDIDATES, feature_count=FEATURE_COUNT
        )
        self.start_from(start)

    def start_from(self, start: Checkpoint) -> None:
        """Take other weights, and keep the replay."""
        self._dqn = DoubleDqn(start, self._settings)
        self._steps = start.steps

    def remember(self, transition: Transition) -> None:
        self._replay.add(transition)
        self._dqn.normalise_for(transition.rows)
        self._steps += 1

    def study(self, updates: int, *, pace: float = 1.0) -> float | None:
        """Returns the mean loss, or None if there was nothing to do."""
        if not (updates and self._replay):
            return None
        size = self._settings.batch_size
        batches = (self._replay.sample(size, self._rng) for _ in range(updates))
        return statistics.fmean(self._dqn.update(batch, pace=pace) for batch in batches)

    def network(self) -> Network:
        return self._dqn.network()

    def checkpoint(self) -> Checkpoint:
        return replace(self._dqn.checkpoint(), steps=self._steps)
