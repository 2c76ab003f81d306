"""Running means and spreads of the features, so that the network sees inputs near 0 ± 1."""

from dataclasses import dataclass

import numpy as np
from numpy.typing import NDArray

Floats = NDArray[np.float32]

# Features are ratios of about 1. One that never moved in training, such as a throttling flag,
# must not be blown up without bound on the day that it does.
MIN_SPREAD = 0.1
MAX_INPUT = 5.0


@dataclass(frozen=True, eq=False)
class Normaliser:
    count: int
    mean: Floats
    variance: Floats

    @classmethod
    def empty(cls, feature_count: int) -> "Normaliser":
        return cls(0, np.zeros(feature_count, np.float32), np.ones(feature_count, np.float32))

    def including(self, rows: Floats) -> "Normaliser":
        """The statistics with `rows` added, each row counting once (Chan's pairwise update)."""
        count = self.count + len(rows)
        new = len(rows) / count
        shift = rows.mean(axis=0) - self.mean
        variance = (1 - new) * self.variance + new * rows.var(axis=0) + new * (1 - new) * shift**2
        return Normaliser(count, self.mean + new * shift, variance)

    def __call__(self, rows: Floats) -> Floats:
        spread = np.maximum(np.sqrt(self.variance), MIN_SPREAD)
        scaled: Floats = np.clip((rows - self.mean) / spread, -MAX_INPUT, MAX_INPUT)
        return scaled
