"""What a deciding policy and its learner say to each other, in one process or between two."""

from typing import Protocol

import numpy as np
from msgspec import Struct

from placerd.agents.features import FEATURE_COUNT
from placerd.agents.network import Floats
from placerd.agents.training.replay import Transition


class PackedTransition(Struct, frozen=True, array_like=True):
    rows: bytes
    action: int
    reward: float
    next_rows: bytes

    @classmethod
    def of(cls, transition: Transition) -> "PackedTransition":
        rows, action, reward, next_rows = transition
        return cls(rows.tobytes(), action, reward, next_rows.tobytes())

    def unpacked(self) -> Transition:
        return Transition(_rows(self.rows), self.action, self.reward, _rows(self.next_rows))


class Lesson(Struct, frozen=True, kw_only=True):
    """It holds the weights to start from, so a learner that crashed loses only its replay."""

    checkpoint: bytes
    transitions: tuple[PackedTransition, ...]
    """Since the previous lesson."""


class ProposedWeights(Struct, frozen=True, kw_only=True):
    checkpoint: bytes
    loss: float | None


class Learner(Protocol):
    def begin(self, lesson: Lesson) -> None: ...

    def collect(self) -> ProposedWeights | None:
        """The outcome of the lesson, once. It never waits."""
        ...


def _rows(packed: bytes) -> Floats:
    return np.frombuffer(packed, np.float32).reshape(-1, FEATURE_COUNT)
