"""A DQN with its replay: it takes transitions in and gives better checkpoints out."""

import statistics
from dataclasses import replace

import numpy as np

from placerd.agents.actions import MAX_ACTIONS
from placerd.agents.checkpoint import Checkpoint, decode, encode
from placerd.agents.features import FEATURE_COUNT
from placerd.agents.network import Floats, QNetwork
from placerd.agents.training.lessons import Lesson, ProposedWeights
from placerd.agents.training.replay import ComparisonReplay, Replay, Transition
from placerd.agents.training.settings import UpdateSettings
from placerd.agents.training.update import DoubleDqn

# In service there is little data, and no use in remembering a room or a link of long ago.
IN_SERVICE = UpdateSettings(replay_size=3000, batch_size=64, trust_in_cost_model=0.03)
UPDATES_PER_LESSON = 210


class DqnTrainer:
    def __init__(
        self, start: Checkpoint, settings: UpdateSettings, rng: np.random.Generator
    ) -> None:
        self._settings = settings
        self._rng = rng
        self._replay = Replay(
            settings.replay_size, most_candidates=MAX_ACTIONS, feature_count=FEATURE_COUNT
        )
        self._comparisons = ComparisonReplay(
            settings.replay_size, most_candidates=MAX_ACTIONS, feature_count=FEATURE_COUNT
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

    def remember_comparison(self, rows: Floats, gains: Floats) -> None:
        self._comparisons.add(rows, gains)

    def study(self, updates: int, *, pace: float = 1.0) -> float | None:
        """Returns the mean loss, or None if there was nothing to do."""
        if not (updates and self._replay):
            return None
        return statistics.fmean(self._update(pace) for _ in range(updates))

    def _update(self, pace: float) -> float:
        size, rng = self._settings.batch_size, self._rng
        comparisons = self._comparisons.sample(size, rng) if self._comparisons else None
        return self._dqn.update(self._replay.sample(size, rng), comparisons, pace=pace)

    def network(self) -> QNetwork:
        return self._dqn.network()

    def checkpoint(self) -> Checkpoint:
        return replace(self._dqn.checkpoint(), steps=self._steps)


class LessonTaker:
    """A `lessons.Learner` that does the work at once, in the caller's thread."""

    def __init__(self, rng: np.random.Generator) -> None:
        self._trainer = DqnTrainer(Checkpoint.untrained(rng), IN_SERVICE, rng)
        self._proposal: ProposedWeights | None = None

    def begin(self, lesson: Lesson) -> None:
        trainer = self._trainer
        trainer.start_from(decode(lesson.checkpoint))
        for packed in lesson.transitions:
            trainer.remember(packed.unpacked())
        trainer.study(UPDATES_PER_LESSON)
        # Small steps at the end leave less of the last batches' noise in the weights.
        loss = trainer.study(UPDATES_PER_LESSON // 3, pace=0.2)
        self._proposal = ProposedWeights(checkpoint=encode(trainer.checkpoint()), loss=loss)

    def collect(self) -> ProposedWeights | None:
        proposal, self._proposal = self._proposal, None
        return proposal
