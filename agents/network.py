"""The Q-network and its normaliser in NumPy, so that deciding needs no PyTorch.

Each row of the input describes one candidate in one state. The first row is the cost model's
favourite, and the first column is how far each row's score falls short of that favourite's:

    Q(row) = value(first row) + shortfall(row) + bounded(opinion(row) - opinion(first row))

The last term is the correction. An untrained network has none, so it chooses as the planner does.
"""

from dataclasses import dataclass

import numpy as np
from numpy.typing import NDArray

Floats = NDArray[np.float32]
Weights = dict[str, Floats]

HIDDEN_UNITS = 64
# Candidates differ by a few hundredths of a reward, while a fresh layer's outputs are about 1.
OUTPUT_SCALE = 0.1
# Whatever the weights, a plan that is predicted to be this much worse than the best never wins.
MAX_CORRECTION = 0.2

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


def weight_shapes(feature_count: int) -> dict[str, tuple[int, ...]]:
    """By PyTorch's names. The head's two outputs are the value and the opinion."""
    return {
        "first.weight": (HIDDEN_UNITS, feature_count),
        "first.bias": (HIDDEN_UNITS,),
        "second.weight": (HIDDEN_UNITS, HIDDEN_UNITS),
        "second.bias": (HIDDEN_UNITS,),
        "head.weight": (2, HIDDEN_UNITS),
        "head.bias": (2,),
    }


@dataclass(frozen=True, eq=False)
class QNetwork:
    weights: Weights
    normaliser: Normaliser

    # The annotation is quoted, since loading `np.random` would cost the control process 2 MB.
    @classmethod
    def untrained(cls, feature_count: int, rng: "np.random.Generator") -> "QNetwork":
        shapes = weight_shapes(feature_count)
        weights = {name: np.zeros(shape, np.float32) for name, shape in shapes.items()}
        for name in ("first.weight", "second.weight"):
            weights[name] += rng.normal(0, shapes[name][1] ** -0.5, shapes[name])
        return cls(weights, Normaliser.empty(feature_count))

    def q_values(self, rows: Floats) -> Floats:
        """Rows of an earlier version, which lack the later features, count those as 0."""
        if missing := len(self.normaliser.mean) - rows.shape[1]:
            rows = np.pad(rows, ((0, 0), (0, missing)))
        hidden = np.maximum(self._layer("first", self.normaliser(rows)), 0)
        hidden = np.maximum(self._layer("second", hidden), 0)
        value, opinion = OUTPUT_SCALE * self._layer("head", hidden).T
        correction = MAX_CORRECTION * np.tanh((opinion - opinion[0]) / MAX_CORRECTION)
        q_values: Floats = value[0] + rows[:, 0] + correction
        return q_values

    def _layer(self, name: str, inputs: Floats) -> Floats:
        return inputs @ self.weights[f"{name}.weight"].T + self.weights[f"{name}.bias"]
