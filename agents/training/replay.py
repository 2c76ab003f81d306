"""Past decisions and what came of them, to be learned from in random batches."""

from typing import NamedTuple

import numpy as np
from numpy.typing import NDArray

from placerd.agents.network import Floats


class Transition(NamedTuple):
    rows: Floats
    """The features of each candidate that was on offer."""
    action: int
    reward: float
    next_rows: Floats


class Batch(NamedTuple):
    pairs: Floats
    """Two rows each: the cost model's favourite, and the candidate that was chosen."""
    rewards: Floats
    next_rows: Floats
    next_offered: NDArray[np.bool_]
    """False where `next_rows` is only padding."""


class Comparisons(NamedTuple):
    """Decisions in which every candidate was tried, from the same state and with the same luck."""

    rows: Floats
    gains: Floats
    """Each candidate's reward, less that of the cost model's favourite."""
    tried: NDArray[np.bool_]


class ComparisonReplay:
    """A ring like `Replay`. Only a simulator can fill it."""

    def __init__(self, capacity: int, *, most_candidates: int, feature_count: int) -> None:
        self._capacity = capacity
        self._added = 0
        self._ring = Comparisons(
            rows=np.zeros((capacity, most_candidates, feature_count), np.float32),
            gains=np.zeros((capacity, most_candidates), np.float32),
            tried=np.zeros((capacity, most_candidates), np.bool_),
        )

    def __len__(self) -> int:
        return min(self._added, self._capacity)

    def add(self, rows: Floats, gains: Floats) -> None:
        slot, count = self._added % self._capacity, len(rows)
        self._ring.rows[slot, :count] = rows
        self._ring.gains[slot, :count] = gains
        self._ring.tried[slot] = np.arange(self._ring.tried.shape[1]) < count
        self._added += 1

    def sample(self, size: int, rng: np.random.Generator) -> Comparisons:
        slots = rng.integers(len(self), size=size)
        return Comparisons._make(column[slots] for column in self._ring)


class Replay:
    """A ring of the latest transitions. Shortlists differ in length, so they are padded."""

    def __init__(self, capacity: int, *, most_candidates: int, feature_count: int) -> None:
        self._capacity = capacity
        self._added = 0
        self._ring = Batch(
            pairs=np.zeros((capacity, 2, feature_count), np.float32),
            rewards=np.zeros(capacity, np.float32),
            next_rows=np.zeros((capacity, most_candidates, feature_count), np.float32),
            next_offered=np.zeros((capacity, most_candidates), np.bool_),
        )

    def __len__(self) -> int:
        return min(self._added, self._capacity)

    def add(self, transition: Transition) -> None:
        slot = self._added % self._capacity
        offered = len(transition.next_rows)
        self._ring.pairs[slot] = transition.rows[[0, transition.action]]
        self._ring.rewards[slot] = transition.reward
        self._ring.next_rows[slot, :offered] = transition.next_rows
        self._ring.next_offered[slot, :offered] = True
        self._ring.next_offered[slot, offered:] = False
        self._added += 1

    def sample(self, size: int, rng: np.random.Generator) -> Batch:
        slots = rng.integers(len(self), size=size)
        return Batch._make(column[slots] for column in self._ring)
