"""Running estimates that weigh each sample by what it is worth."""

import math

import numpy as np
from numpy.typing import NDArray

Floats = NDArray[np.float64]


class WeightedMean:
    """A mean that forgets as evidence arrives, not as time passes: no frames, no change."""

    def __init__(self, prior: float, *, prior_weight: float, memory: float) -> None:
        self.value = prior
        self._weight = prior_weight
        self._memory = memory

    def add(self, value: float, weight: float) -> None:
        if weight > 0:
            self._weight = self._weight * math.exp(-weight / self._memory) + weight
            self.value += (value - self.value) * weight / self._weight


class Kalman:
    """An extended Kalman filter for one measurement at a time."""

    def __init__(self, mean: Floats, deviation: Floats) -> None:
        self.mean = mean.copy()
        self._covariance = np.diag(deviation**2)
        self._variance_limit = deviation**2

    def deviation(self, index: int) -> float:
        return math.sqrt(max(0.0, self._covariance[index, index]))

    def drift(self, variance: Floats) -> None:
        """Grow less sure, though never less than at the start."""
        diagonal = np.einsum("ii->i", self._covariance)
        diagonal += np.minimum(variance, np.maximum(self._variance_limit - diagonal, 0))

    def move_first(self, value: float, gradient: Floats) -> None:
        """Replace the first state by a function of all of them."""
        self.mean[0] = value
        row = gradient @ self._covariance
        row[0] = row @ gradient
        self._covariance[0] = self._covariance[:, 0] = row

    def correct(self, error: float, gradient: Floats, noise_variance: float) -> None:
        """`error` is measured minus expected; `gradient` is that of the expected value."""
        spread = self._covariance @ gradient
        variance = float(gradient @ spread) + noise_variance
        self.mean += spread * (error / variance)
        self._covariance -= spread[:, None] * (spread / variance)
