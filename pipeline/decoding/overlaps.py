"""Non-maximum suppression: of two boxes of one class that overlap too much, the weaker goes."""

import numpy as np

from placerd.pipeline.protocol.codecs import Array

# Oriented boxes are compared this many at a time, which bounds the memory that it takes.
_BATCH = 64
_TINY = 1e-7


def suppress(corners: Array, classes: Array, max_overlap: float, max_count: int) -> list[int]:
    """Which boxes stay, of some that are sorted best first."""
    areas = (corners[:, 2:] - corners[:, :2]).prod(axis=1)
    waiting = np.arange(len(corners))
    kept: list[int] = []
    while len(waiting) and len(kept) < max_count:
        best, waiting = waiting[0], waiting[1:]
        kept.append(int(best))
        low = np.maximum(corners[best, :2], corners[waiting, :2])
        high = np.minimum(corners[best, 2:], corners[waiting, 2:])
        shared = (high - low).clip(min=0).prod(axis=1)
        overlaps = shared > max_overlap * (areas[best] + areas[waiting] - shared)
        waiting = waiting[~overlaps | (classes[waiting] != classes[best])]
    return kept


def suppress_oriented(
    corners: Array, angles: Array, classes: Array, max_overlap: float, max_count: int
) -> list[int]:
    """The same for turned boxes. As in Ultralytics, a box that goes still ousts weaker ones."""
    blobs = _gaussians(corners, angles)
    order = np.arange(len(corners))
    ousted = np.zeros(len(corners), bool)
    for start in range(0, len(corners), _BATCH):
        batch = slice(start, start + _BATCH)
        overlaps = _similarity(blobs[:, batch, None], blobs[:, None, start:]) > max_overlap
        rivals = (classes[batch, None] == classes[start:]) & (order[batch, None] < order[start:])
        ousted[start:] |= (overlaps & rivals).any(axis=0)
    return [int(index) for index in order[~ousted][:max_count]]


def _gaussians(corners: Array, angles: Array) -> Array:
    """Each box's mean x and y, their variances, and their covariance."""
    x, y = (corners[:, :2] + corners[:, 2:]).T / 2
    along, across = (corners[:, 2:] - corners[:, :2]).T ** 2 / 12
    cos, sin = np.cos(angles), np.sin(angles)
    xx, yy = along * cos**2 + across * sin**2, along * sin**2 + across * cos**2
    return np.stack([x, y, xx, yy, (along - across) * cos * sin])


def _similarity(first: Array, second: Array) -> Array:
    """One less the Hellinger distance of two Gaussians, which is known as ProbIoU."""

    def determinant(spread: Array) -> Array:
        return np.asarray(spread[0] * spread[1] - spread[2] ** 2).clip(min=_TINY)

    dx, dy = first[:2] - second[:2]
    xx, yy, xy = mean = (first[2:] + second[2:]) / 2
    apart = (yy * dx**2 + xx * dy**2 - 2 * xy * dx * dy) / determinant(mean)
    unlike = determinant(mean) / np.sqrt(determinant(first[2:]) * determinant(second[2:]))
    bhattacharyya = apart / 8 + np.log(unlike) / 2
    return np.asarray(1 - np.sqrt(1 - np.exp(-bhattacharyya.clip(min=0))))
