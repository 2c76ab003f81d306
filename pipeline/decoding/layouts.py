"""Tells which layout a detector's output has.

A layout says what the numbers in a row mean. A row describes one box. Most detectors divide their
input into cells at three strides, and give a row for each cell, or three for each as YOLOv5 does.
"""

import functools
import math
from dataclasses import dataclass

import numpy as np

from placerd.pipeline.decoding.errors import TaskError
from placerd.pipeline.model.picture_geometry import Size
from placerd.pipeline.protocol.codecs import Array, Tensors
from placerd.pipeline.protocol.description import OutputFormat, OutputLayout

STRIDES = (8, 16, 32)
# The usual ones, and those of the variants for small objects, large ones, and small boards.
_STRIDE_SETS = (STRIDES, (4, *STRIDES), (*STRIDES, 64), (16, 32))
_USUAL_MASK_WEIGHTS = 32
_USUAL_FINAL_ROWS = 300
_SAMPLE_ROWS = 256
# A score below this is the background's.
_QUIET_SCORE = 0.1


@dataclass(frozen=True)
class DetectorOutput:
    """A detector's outputs for one picture, and all that is known about them."""

    table: Array
    """The output that holds the boxes, without its batch. Its rows may be its columns."""
    prototypes: Array | None
    """The masks of which each object's own is a weighted sum."""
    form: OutputFormat
    input_size: Size

    @property
    def extra_count(self) -> int:
        """How many values end each row: mask weights, keypoints, or an angle."""
        if self.prototypes is not None:
            return len(self.prototypes)
        if self.form.keypoint_shape:
            return math.prod(self.form.keypoint_shape)
        return int(self.form.oriented)

    @property
    def is_transposed(self) -> bool:
        """Whether there is a column for each box, as YOLOv8 has."""
        height, width = self.table.shape
        if self.rows_per_cell(height) or self.rows_per_cell(width):
            return not self.rows_per_cell(height)
        if self.form.class_count and 4 + self.form.class_count + self.extra_count == height:
            return True
        return bool(height < width)

    def rows_per_cell(self, row_count: int) -> int | None:
        """None if that many rows do not suit the cells of the input."""
        return _rows_per_cell(self.input_size).get(row_count)

    def misfit(self, layout: OutputLayout, reason: str) -> TaskError:
        """The error for an output that cannot have this layout."""
        others = [other for other in self._possible_layouts() if other != layout]
        advice = f"Set source.layout to the model's own: {_either(others)}"
        if not others:
            advice = (
                "No other source.layout has this shape: export the model again with its "
                "metadata, or write a source.task of your own"
            )
        return TaskError(f"the output {self._shape} cannot be {layout}: {reason}. {advice}")

    def ambiguity(self, *layouts: str) -> TaskError:
        """The error for an output that could have any of these layouts."""
        possible = [layout for layout in layouts if layout in self._possible_layouts()]
        return TaskError(
            f"nothing says how to read the output {self._shape}. "
            f"Set source.layout to the model's own: {_either(possible)}"
        )

    @property
    def _shape(self) -> list[int]:
        return [1, *self.table.shape]

    def _possible_layouts(self) -> list[str]:
        has_six = self.table.shape[1] - self.extra_count == 6
        if self.is_transposed and not has_six:
            return ["yolov8"]
        per_cell = self.rows_per_cell(len(self.table))
        layouts = {1: ["yolov8", "yolov5", "yolox"], 3: ["yolov5"]}.get(
            per_cell or 0, ["yolov8", "yolov5", "rt-detr"]
        )
        return [*layouts, "end-to-end", *(["deepstream"] if has_six else [])]


def gather(outputs: Tensors, form: OutputFormat, input_size: Size) -> DetectorOutput:
    """Picks the outputs that matter."""
    if outputs.keys() == {"labels", "boxes", "scores"}:
        return DetectorOutput(_joined(outputs), None, form, input_size)
    arrays = list(outputs.values())
    if len(arrays) == 1 and arrays[0].shape[1:] == (7,) and not arrays[0][:, 0].any():
        # YOLOv7 with NMS built in: the picture's number in the batch, corners, class and score.
        arrays = [arrays[0][None, :, [1, 2, 3, 4, 6, 5]]]
    table = next((array for array in arrays if array.ndim == 3), arrays[0])
    if table.ndim != 3 or len(table) != 1 or (min(table.shape[1:]) < 5 and table.shape[2] < 6):
        raise TaskError(
            "yolo needs an output like [1, 84, 8400], [1, 25200, 85] or [1, 300, 6], "
            f"but the model gives {list(table.shape)}; choose another source.task"
        )
    maps = [array[0] for array in arrays if array.ndim == 4 and len(array) == 1 and array.size]
    if not form.segments:
        maps = maps if len(maps) == 1 and len(maps[0]) == _USUAL_MASK_WEIGHTS else []
    elif not maps:
        raise TaskError("the metadata says segment, but the model gives no masks; export it again")
    prototypes = maps[0] if maps else None
    return DetectorOutput(table[0].astype(np.float32, copy=False), prototypes, form, input_size)


def layout_of(output: DetectorOutput) -> OutputLayout:
    """The layout that the config or metadata names, or else the one that the output fits."""
    if output.form.layout != "auto":
        return output.form.layout
    row_count, width = output.table.shape
    width -= output.extra_count
    if width == 6 and has_class_numbers(output.table):
        if row_count <= _USUAL_FINAL_ROWS or not output.table.any():
            # With nothing to say that overlaps have been dropped, they are dropped here.
            return "end-to-end" if output.form.from_ultralytics else "deepstream"
        if _has_corners(output.table):
            if output.form.from_ultralytics and not output.rows_per_cell(row_count):
                return "end-to-end"
            raise output.ambiguity("deepstream", "end-to-end")
    class_count = output.form.class_count
    if output.is_transposed or (class_count and width == 4 + class_count):
        return "yolov8"
    if not class_count and output.rows_per_cell(row_count) != 3 and _lacks_objectness(output):
        raise output.ambiguity("yolov8", "yolov5", "yolox", "rt-detr")
    return "yolov5"


def has_class_numbers(rows: Array) -> bool:
    """Whether the sixth value of each row is a whole number, as no score would always be."""
    return not (rows[:, 5] != np.floor(rows[:, 5])).any()


def sample(rows: Array) -> Array:
    """Enough rows to tell what kind of values they all hold."""
    # An odd step does not fall in with the cells, whose numbers across are even.
    return rows[:: len(rows) // _SAMPLE_ROWS | 1]


def _has_corners(rows: Array) -> bool:
    """A second corner lies past the first. A size is seldom larger than its centre."""
    boxes = rows[rows[:, :4].any(axis=1), :4]
    return bool(2 * (boxes[:, 2:] >= boxes[:, :2]).all(axis=1).sum() > len(boxes))


def _lacks_objectness(output: DetectorOutput) -> bool:
    """Whether the fifth value acts as one more class's score, and not as that of being an object.

    With such a score, an object has two high values. Training then leaves the background's class
    scores free, so they stay well above it, unless the model fixes it at 1 as YOLOv6 does.
    """
    scores = output.table[:, 4 : output.table.shape[1] - output.extra_count]
    if scores.shape[1] < 2 or not len(scores) or (scores[:, 0] == 1).all():
        return False
    some = sample(scores)
    fifth, best_class = np.median([some[:, 0], some[:, 1:].max(axis=1)], axis=1)
    if best_class > min(_QUIET_SCORE, max(_QUIET_SCORE / 10, 10 * fifth)):
        return False
    pairs = np.stack([scores[:, 0], scores[:, 1:].max(axis=1)])
    high, low = pairs.max(axis=0), pairs.min(axis=0)
    alone = (low < np.minimum(high / 5, _QUIET_SCORE))[high > _QUIET_SCORE]
    return bool(2 * alone.sum() > len(alone))


@functools.lru_cache(maxsize=8)
def _rows_per_cell(input_size: Size) -> dict[int, int]:
    """By each number of rows that suits the cells of that input."""
    width, height = input_size
    counts = (
        sum(math.ceil(width / stride) * math.ceil(height / stride) for stride in strides)
        for strides in reversed(_STRIDE_SETS)
    )
    # The few cells of a tiny input are as many as some model's values in a row.
    return {cells * rows: rows for cells in counts if cells > 150 for rows in (1, 3)}


def _joined(outputs: Tensors) -> Array:
    """The three outputs of RT-DETR's own exporter, as rows of corners, score and class."""
    boxes, scores, classes = outputs["boxes"], outputs["scores"], outputs["labels"]
    if not boxes.size == 4 * scores.size == 4 * classes.size or boxes.shape[-1:] != (4,):
        raise TaskError(
            "yolo needs a box, a score and a label for each object; choose another source.task"
        )
    columns = [boxes.reshape(-1, 4), scores.ravel(), classes.ravel()]
    return np.column_stack(columns).astype(np.float32)


def _either(words: list[str]) -> str:
    return " or ".join(filter(None, [", ".join(words[:-1]), *words[-1:]]))
