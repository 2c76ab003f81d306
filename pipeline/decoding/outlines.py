"""The outline of an object's mask, as one polygon.

A mask is a coarse grid of values, positive inside the object. Its edge is traced with marching
squares, which finds where the values cross zero between the grid's points. Only a small or ragged
mask is enlarged to the input's pixels first, which is sixteen times the work.
"""

import numpy as np

from placerd.pipeline.model.picture_geometry import Size
from placerd.pipeline.protocol.codecs import Array

# Beyond this many pieces and holes, the smallest are left out.
MAX_RINGS = 256
# A mask is ragged if it has more crossings of its edge than this for each point inside it.
MAX_EDGE_RATIO = 0.5

# A square's corners as row and column, clockwise. Side k runs from corner k to the next.
_CORNERS = np.array([(0, 0), (0, 1), (1, 1), (1, 0)])
_FAR_OUTSIDE = -1e9


def outline(prototypes: Array, weights: Array, corners: Array, input_size: Size) -> Array:
    """Points in the input's pixels, inside the box. There are none if the mask is empty there."""
    grid_size = np.array(prototypes.shape[:0:-1])
    step = input_size / grid_size
    # The whole pixels that Ultralytics counts as inside the box.
    low, high = np.ceil(corners.reshape(2, 2) - 1e-3).clip(0, input_size)
    if (low >= high).any():
        return np.empty((0, 2))
    first = np.floor(low / step - 0.5).astype(int)
    last = np.ceil(high / step - 0.5).astype(int)
    columns, rows = (np.arange(first[i], last[i] + 1).clip(0, grid_size[i] - 1) for i in (0, 1))
    window = prototypes[:, rows[0] : rows[-1] + 1, columns[0] : columns[-1] + 1]
    mask = np.tensordot(weights, window, 1)[np.ix_(rows - rows[0], columns - columns[0])]
    if _is_ragged(mask > 0):
        across, down = (
            _interpolation((np.arange(low[i] - 1, high[i] + 1) + 0.5) / step[i] - 0.5 - first[i], n)
            for i, n in enumerate(mask.shape[::-1])
        )
        mask, first, step = down @ mask @ across.T, low - 1, np.ones(2)
    # The border closes each ring, just outside the box.
    rings = _rings(np.pad(np.nan_to_num(mask), 1, constant_values=_FAR_OUTSIDE))
    rings = sorted(rings, key=len, reverse=True)[:MAX_RINGS]
    clipped = (_turns(((ring + first - 0.5) * step).clip(low, high)) for ring in rings)
    return _joined([ring for ring in clipped if len(ring) >= 3])


def _is_ragged(inside: Array) -> bool:
    crossings = np.diff(inside, axis=0).sum() + np.diff(inside, axis=1).sum()
    # The outermost points lie beyond the box.
    return bool(crossings > MAX_EDGE_RATIO * inside[1:-1, 1:-1].sum())


def _interpolation(places: Array, count: int) -> Array:
    """The matrix that takes `count` values to those at the places between them."""
    distances = np.abs(places.clip(0, count - 1)[:, None] - np.arange(count))
    return np.asarray((1 - distances).clip(min=0))


def _rings(mask: Array) -> list[Array]:
    """The x and y at which each closed edge crosses the grid. Holes run the other way round."""
    inside = mask > 0
    around = np.stack([inside[:-1, :-1], inside[:-1, 1:], inside[1:, 1:], inside[1:, :-1]], -1)
    # The edge enters a square through each side that runs from outside to inside.
    rows, columns, entries = np.nonzero(~around & np.roll(around, -1, axis=2))
    squares = np.column_stack([rows, columns])
    ahead = around[rows[:, None], columns[:, None], (entries[:, None] + np.arange(2, 5)) % 4]
    exits = (entries + 1 + ahead.argmin(axis=1)) % 4
    # Where only opposite corners are inside, the middle says whether they are joined.
    middles = sum(mask[rows + down, columns + right] for down, right in _CORNERS)
    exits = np.where(~ahead[:, 0] & ahead[:, 1] & (middles > 0), (entries + 3) % 4, exits)

    def ends(sides: Array) -> tuple[Array, Array]:
        return squares + _CORNERS[sides], squares + _CORNERS[(sides + 1) % 4]

    def side_numbers(sides: Array) -> list[int]:
        """The same from the squares on both sides."""
        return list((np.add(*ends(sides)) @ [2 * mask.shape[1], 1]).tolist())

    start, end = ends(entries)
    before, after = mask[start[:, 0], start[:, 1], None], mask[end[:, 0], end[:, 1], None]
    points = (start + (end - start) * (before / (before - after)))[:, ::-1]
    entered_at = {side: index for index, side in enumerate(side_numbers(entries))}
    following = {index: entered_at[side] for index, side in enumerate(side_numbers(exits))}
    rings = []
    while following:
        index, ring = next(reversed(following)), []
        while index in following:
            ring.append(index)
            index = following.pop(index)
        rings.append(points[ring])
    return rings


def _turns(ring: Array) -> Array:
    """Without the points that repeat, or that lie on a straight line."""
    ring = ring[(ring != np.roll(ring, 1, axis=0)).any(axis=1)]
    arriving, leaving = ring - np.roll(ring, 1, axis=0), np.roll(ring, -1, axis=0) - ring
    turn = arriving[:, 0] * leaving[:, 1] - arriving[:, 1] * leaving[:, 0]
    return np.asarray(ring[np.abs(turn) > 1e-6])


def _joined(rings: list[Array]) -> Array:
    """Each ring is reached from the nearest point so far, by a line that is then walked back."""
    polygon = rings[0] if rings else np.empty((0, 2))
    for ring in rings[1:]:
        near = np.square(polygon - ring[0]).sum(axis=1).argmin()
        ring = np.roll(ring, -np.square(ring - polygon[near]).sum(axis=1).argmin(), axis=0)
        polygon = np.vstack([polygon[: near + 1], ring, ring[:1], polygon[near:]])
    return polygon
