"""Rounds a convolution's weights so that their errors cancel on real inputs.

Neighbouring pixels and channels are alike. So the error of rounding one weight can be made up for
by the weights that are not yet rounded, as far as their inputs go with its own. This is the method
of GPTQ (Frantar and others, 2022). On ResNet-18 it leaves a fifth of the error in the scores that
rounding each weight to its nearest level does.
"""

import math

import numpy as np
from numpy.lib.stride_tricks import sliding_window_view

from placerd.pipeline.protocol.codecs import Array

# Weights make up only for others in the same block of this many, which bounds time and memory.
BLOCK_WEIGHTS = 576
PLACES_PER_PICTURE = 256
# Added to each input's own variance, as a share of the mean. It keeps the corrections small.
DAMPING_RATIO = 0.003


class Rounder:
    """For one two-dimensional convolution. Show it inputs, then ask for the weights."""

    def __init__(self, weights: Array, *, groups: int, dilations: tuple[int, ...]) -> None:
        self._weights = weights
        self._groups = groups
        self._dilations = dilations
        count = weights[0].size
        size = math.ceil(count / math.ceil(count / BLOCK_WEIGHTS))
        self._blocks = [slice(start, min(start + size, count)) for start in range(0, count, size)]
        sizes = [block.stop - block.start for block in self._blocks]
        self._products = [np.zeros((groups, size, size), np.float32) for size in sizes]
        self._rng = np.random.default_rng(0)

    def see(self, channels: Array) -> None:
        """Adds up the products of the inputs that one place's weights meet together."""
        (down, across), (height, width) = self._dilations, self._weights.shape[2:]
        reach = (down * (height - 1) + 1, across * (width - 1) + 1)
        padded = np.pad(channels, [(0, 0), *((side // 2, side // 2) for side in reach)])
        windows = sliding_window_view(padded, reach, axis=(1, 2))[..., ::down, ::across]
        places = self._rng.permutation(math.prod(windows.shape[1:3]))[:PLACES_PER_PICTURE]
        rows, columns = np.divmod(places, windows.shape[2])
        patches = np.moveaxis(windows[:, rows, columns], 1, -1)
        patches = patches.reshape(self._groups, -1, len(places))
        for block, products in zip(self._blocks, self._products, strict=True):
            products += patches[:, block] @ patches[:, block].swapaxes(1, 2)

    def rounded(self, max_level: int) -> Array:
        """Floats that lie on the levels which the quantiser will give each output channel."""
        filters = self._weights.reshape(self._groups, -1, self._weights[0].size).swapaxes(1, 2)
        steps = np.abs(filters).max(axis=1, keepdims=True).clip(min=1e-30) / max_level
        levels = np.ascontiguousarray(filters / steps)
        for block, products in zip(self._blocks, self._products, strict=True):
            _round_in_turn(levels[:, block], _corrections(products), max_level)
        return np.asarray((levels * steps).swapaxes(1, 2).reshape(self._weights.shape))


def _corrections(products: Array) -> Array:
    """Row j says how much of each earlier weight's error to take from weight j."""
    damping = DAMPING_RATIO * products.diagonal(axis1=1, axis2=2).mean(axis=1) + 1e-12
    damped = products + damping[:, None, None] * np.eye(products.shape[1])
    factor = np.linalg.cholesky(np.linalg.inv(damped))
    return np.asarray(factor / factor.diagonal(axis1=1, axis2=2)[:, None], np.float32)


def _round_in_turn(levels: Array, corrections: Array, max_level: int) -> None:
    """In place. The axes are group, weight and filter."""
    errors = np.zeros_like(levels)
    for index in range(levels.shape[1]):
        given = levels[:, index]
        wanted = given - (corrections[:, None, index, :index] @ errors[:, :index])[:, 0]
        # The largest weight of a filter sets its step, so it must stay as it is.
        is_largest = np.abs(given) > max_level - 1e-3
        levels[:, index] = np.where(is_largest, given, wanted).round().clip(-max_level, max_level)
        errors[:, index] = wanted - levels[:, index]
