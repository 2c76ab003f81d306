"""Reads the boxes that score well enough from a detector's output, in any layout.

Each reader thresholds first, since few of the thousands of rows pass. It checks the values of
those that do, and of a sample of the rest, because a wrong layout may let none pass.
"""

import functools
import math
from dataclasses import dataclass, replace

import numpy as np

from placerd.pipeline.decoding.layouts import STRIDES, DetectorOutput, has_class_numbers, sample
from placerd.pipeline.decoding.scores import ROUNDING
from placerd.pipeline.model.picture_geometry import Size
from placerd.pipeline.protocol.codecs import Array
from placerd.pipeline.protocol.description import OutputLayout

# A box given in fractions of the input may reach past its edge, but not this far.
MAX_FRACTION = 2.0
MAX_USUAL_FRACTION = 0.6
# YOLOX gives sizes as logarithms. This one would be 8,800 pixels at the finest stride.
MAX_LOGARITHM = 7.0


class _MisfitError(Exception):
    """Says why the values cannot be what the layout says."""


@dataclass(frozen=True)
class Candidates:
    """Boxes in the input's pixels, before those that overlap are dropped."""

    corners: Array
    """x0, y0, x1, y1. An oriented box has these before it is turned about its centre."""
    scores: Array
    classes: Array
    extras: Array
    class_count: int | None
    """None if the rows give only their best class."""

    def take(self, which: Array | list[int]) -> "Candidates":
        which = np.asarray(which, np.intp)
        columns = self.corners[which], self.scores[which], self.classes[which], self.extras[which]
        return Candidates(*columns, self.class_count)


def read_candidates(
    output: DetectorOutput, layout: OutputLayout, min_score: float, max_count: int
) -> Candidates:
    """Best first."""
    # Rows of zeros are padding, whatever the threshold.
    min_score = max(min_score, 1e-30)
    try:
        found = _READERS[layout](output, min_score)
        sizes = found.corners[:, 2:] - found.corners[:, :2]
        finite = np.isfinite(np.concatenate([sizes, found.extras], axis=1)).all(axis=1)
        (likely,) = np.nonzero(finite & (found.scores >= min_score))
        _check_sizes(sizes[likely], output)
    except _MisfitError as reason:
        raise output.misfit(layout, str(reason)) from None
    return found.take(likely[np.argsort(-found.scores[likely], kind="stable")[:max_count]])


def _yolov8(output: DetectorOutput, min_score: float) -> Candidates:
    """Centre, size, and a score for each class."""
    rows = output.table.T if output.is_transposed else output.table
    if output.rows_per_cell(len(rows)) == 3:
        raise _MisfitError("it has three rows for each cell")
    found = _scored_by_class(output, rows, min_score, first_class=4)
    # RT-DETR gives fractions too, but of a stretched picture, and has no cells.
    has_cells = output.is_transposed or output.rows_per_cell(len(rows)) == 1
    return _in_pixels(found, rows, output, may_be_fractions=has_cells)


def _yolov5(output: DetectorOutput, min_score: float) -> Candidates:
    """Centre, size, a score for being an object, and one for each class."""
    if output.is_transposed:
        raise _MisfitError("it has a column for each box")
    # A model with one class may leave out that class's score.
    first_class = 5 if output.table.shape[1] - output.extra_count > 5 else 4
    found = _scored_by_class(output, output.table, min_score, first_class)
    # With one row for each cell, small numbers are more likely to be YOLOX's.
    has_anchors = output.rows_per_cell(len(output.table)) == 3
    return _in_pixels(found, output.table, output, may_be_fractions=has_anchors)


def _yolox(output: DetectorOutput, min_score: float) -> Candidates:
    """As YOLOv5, but the centre is an offset in its cell, and the size a logarithm."""
    cells = _cells(output.input_size, len(output.table))
    likely = output.table[:, 4] >= min_score
    sizes = output.table[likely, 2:4] if likely.any() else sample(output.table)[:, 2:4]
    if 2 * np.count_nonzero(sizes > MAX_LOGARITHM) > sizes.size:
        raise _MisfitError("its boxes are already in pixels")
    _check_scores(sample(output.table)[:, 4:])
    rows, cells = output.table[likely], cells[likely]
    rows[:, :2] = (rows[:, :2] + cells[:, :2]) * cells[:, 2:]
    rows[:, 2:4] = np.exp(rows[:, 2:4]) * cells[:, 2:]
    return _scored_by_class(output, rows, min_score, first_class=5)


def _final_rows(output: DetectorOutput, min_score: float) -> Candidates:
    """Corners, score and class. An oriented box has its centre and size instead of corners."""
    found = _with_class_numbers(output, min_score)
    if 0 < _extent(found, output.table) <= MAX_FRACTION:
        raise _MisfitError("every box is a speck in the corner")
    return replace(found, corners=_corners(found.corners)) if output.form.oriented else found


def _rt_detr(output: DetectorOutput, min_score: float) -> Candidates:
    """Centre and size in fractions, then score and class, or in older exports all scores."""
    if output.table.shape[1] == 6 and has_class_numbers(output.table):
        found = _with_class_numbers(output, min_score)
        found = replace(found, corners=_corners(found.corners))
    else:
        found = _scored_by_class(output, output.table, min_score, first_class=4)
    if _extent(found, output.table) > MAX_FRACTION:
        raise _MisfitError("its boxes are not fractions of the input")
    return replace(found, corners=found.corners * np.tile(output.input_size, 2))


_READERS = {
    "yolov8": _yolov8,
    "yolov5": _yolov5,
    "yolox": _yolox,
    "end-to-end": _final_rows,
    "deepstream": _final_rows,
    "rt-detr": _rt_detr,
}


def _scored_by_class(
    output: DetectorOutput, rows: Array, min_score: float, first_class: int
) -> Candidates:
    end = rows.shape[1] - output.extra_count
    class_count, named_count = end - first_class, output.form.class_count
    if class_count < 1:
        raise _MisfitError("its rows are too short")
    if named_count and named_count != class_count:
        raise _MisfitError(
            f"it would have {class_count} classes, and the metadata has {named_count}"
        )
    has_objectness = first_class == 5
    # No class scores above 1, so a box can score no more than it does for being an object.
    best_possible = rows[:, 4] if has_objectness else rows[:, 4:end].max(axis=1)
    likely = rows[best_possible >= min_score]
    _check_scores(best_possible)
    by_class = likely[:, first_class:end]
    scores = by_class.max(axis=1)
    if has_objectness:
        _check_scores(np.concatenate([by_class, sample(rows)[:, first_class:end]]))
        scores *= likely[:, 4]
    corners = _corners(likely[:, :4])
    return Candidates(corners, scores, by_class.argmax(axis=1), likely[:, end:], class_count)


def _with_class_numbers(output: DetectorOutput, min_score: float) -> Candidates:
    rows, width = output.table, 6 + output.extra_count
    # With no metadata, several more values can be left aside, but a lone one may be an angle.
    if rows.shape[1] != width and (output.extra_count or rows.shape[1] < 8):
        raise _MisfitError(f"its rows have {rows.shape[1]} values, not {width}")
    likely = rows[rows[:, 4] >= min_score]
    # Some exporters pad with rows of -1.
    _check_scores(rows[rows[:, 4] != -1, 4])
    classes = likely[:, 5]
    max_class = (output.form.class_count or 1 << 24) - 1
    if not has_class_numbers(rows) or ((classes < 0) | (classes > max_class)).any():
        raise _MisfitError("the sixth value of a row is not one of the model's classes")
    return Candidates(likely[:, :4], likely[:, 4], classes.astype(int), likely[:, 6:], None)


def _in_pixels(
    found: Candidates, rows: Array, output: DetectorOutput, *, may_be_fractions: bool
) -> Candidates:
    """Models converted from TensorFlow Lite give fractions of the input instead."""
    sizes = found.corners[:, 2:] - found.corners[:, :2]
    usual_sizes = sample(rows)[:, 2:4]
    if (sizes > MAX_LOGARITHM).any() or (usual_sizes > MAX_LOGARITHM).any():
        return found
    extent = _extent(found, rows)
    if 0 < extent <= MAX_FRACTION and may_be_fractions and not _are_logarithms(usual_sizes):
        extras = found.extras
        if shape := output.form.keypoint_shape:
            extras = extras * np.tile([*output.input_size, 1][: shape[1]], shape[0])
        return replace(found, corners=found.corners * np.tile(output.input_size, 2), extras=extras)
    may_be_yolox = output.rows_per_cell(len(rows)) == 1 and not output.is_transposed
    # One tiny object among rows of zeros may be just that.
    are_specks = len(sizes) and (extent <= MAX_FRACTION or np.median(np.abs(usual_sizes)) > 0)
    if extent > 0 and (may_be_yolox or are_specks):
        raise _MisfitError("every box is a speck")
    return found


def _are_logarithms(sizes: Array) -> bool:
    """As fractions, some would be below 0, or the finest cells' boxes would fill the picture."""
    return bool((sizes < 0).any() or (len(sizes) and np.median(sizes) > MAX_USUAL_FRACTION))


def _check_scores(scores: Array) -> None:
    if not scores.size:
        return
    # These two pass over NaN.
    low, high = np.fmin.reduce(scores, axis=None), np.fmax.reduce(scores, axis=None)
    if np.isnan(high):
        raise _MisfitError("its scores are not numbers")
    if low < -ROUNDING or high > 1 + ROUNDING:
        raise _MisfitError(f"it would have a score of {high if high > 1 + ROUNDING else low:.3g}")


def _check_sizes(sizes: Array, output: DetectorOutput) -> None:
    # YOLO26 does give such boxes until it is well trained, and Ultralytics passes them on.
    inside_out = 0 if output.form.from_ultralytics else np.count_nonzero(sizes.min(axis=1) < 0)
    if 2 * inside_out > len(sizes):
        raise _MisfitError("its boxes would be inside out")
    if len(sizes) and np.abs(sizes).max() < 1:
        raise _MisfitError("every box is a speck")


def _extent(found: Candidates, rows: Array) -> float:
    """The largest number in any likely box, or in a sample of the others."""
    some = sample(rows)
    boxes = np.concatenate([found.corners, some[some[:, 4] != -1, :4]])
    return float(np.abs(boxes[np.isfinite(boxes)]).max(initial=0))


def _corners(boxes: Array) -> Array:
    centres, halves = boxes[:, :2], boxes[:, 2:] / 2
    return np.concatenate([centres - halves, centres + halves], axis=1)


@functools.lru_cache(maxsize=4)
def _cells(input_size: Size, count: int) -> Array:
    """The column, row and stride of each of YOLOX's cells."""
    width, height = input_size
    for strides in (STRIDES, (*STRIDES, 64)):
        grids = {s: (math.ceil(height / s), math.ceil(width / s)) for s in strides}
        if sum(map(math.prod, grids.values())) == count:
            cells = [(x, y, stride) for stride, grid in grids.items() for y, x in np.ndindex(grid)]
            return np.array(cells, np.float32)
    raise _MisfitError(f"it does not have a row for each cell of {width}×{height} pixels")
