"""Non-maximum suppression: of two boxes of one class that overlap too much, the weaker goes."""

import numpy as np

from placerd.pipeline.protocol.codecs import Array

# Boxes are compared this many at a time, which bounds the memory that it takes.
_BATCH = 64
_BITS = np.uint64(1) << np.arange(_BATCH, dtype=np.uint64)
_TINY = 1e-7


def suppress(corners: Array, classes: Array, max_overlap: float, max_count: int) -> list[int]:
    """Which boxes stay, of some that are sorted best first.

    A call to NumPy costs more than a few hundred comparisons. So each batch is compared with itself
    at once, and the boxes that stay are then compared with all the weaker ones at once.
    """
    sides = np.ascontiguousarray(corners.T)
    # A box that is inside out overlaps nothing.
    areas = np.maximum((sides[2] - sides[0]) * (sides[3] - sides[1]), 0)

    def ousts(better: Array, weaker: Array) -> Array:
        first, second = sides[:, better, None], sides[:, None, weaker]
        width, height = np.minimum(first[2:], second[2:]) - np.maximum(first[:2], second[:2])
        shared = np.maximum(width, 0) * np.maximum(height, 0)
        overlaps = shared > max_overlap * (areas[better, None] + areas[weaker] - shared)
        return np.asarray(overlaps & (classes[better, None] == classes[weaker]))

    waiting = np.arange(len(corners))
    kept: list[int] = []
    while len(waiting) and len(kept) < max_count:
        batch, waiting = waiting[:_BATCH], waiting[_BATCH:]
        staying = batch[_not_ousted(ousts(batch, batch))]
        kept += staying.tolist()
        if len(waiting):
            waiting = waiting[~ousts(staying, waiting).any(axis=0)]
    return kept[:max_count]


def _not_ousted(ousts: Array) -> list[int]:
    """Row by row, with each row as the bits of one number. A box that has gone ousts nothing."""
    staying, gone = [], 0
    for index, row in enumerate((ousts @ _BITS[: len(ousts)]).tolist()):
        if not gone >> index & 1:
            staying.append(index)
            gone |= row
    return staying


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
