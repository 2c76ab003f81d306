"""Turns a model's outputs into a result that is worth publishing."""

import functools
from collections.abc import Callable, Mapping
from dataclasses import dataclass
from typing import Any

import msgspec
import numpy as np

from placerd.core.errors import PlacerdError
from placerd.pipeline.model.picture_geometry import Size, place
from placerd.pipeline.protocol.codecs import Array, Tensors
from placerd.pipeline.protocol.description import TaskSettings
from placerd.support.user_code import blamed_on, load_function

MAX_CANDIDATES = 3000
MAX_DETECTIONS = 300
MAX_RESULT_BYTES = 1 << 20


class TaskError(PlacerdError):
    """A model's outputs do not suit the task."""


@dataclass(frozen=True, kw_only=True)
class Picture:
    """What a task knows of the frame, besides the model's outputs."""

    name: str | None
    size: Size
    input_size: Size
    resize: str
    labels: Mapping[int, str]

    def label(self, number: int) -> str:
        """The class's name, or else its number as text."""
        return self.labels.get(int(number), str(number))

    def to_original(self, boxes: Array) -> Array:
        """Boxes as x0, y0, x1, y1 in the model's input, in this picture's own pixels."""
        return place(self.size, self.input_size, self.resize).to_source(boxes)


Task = Callable[[Tensors, Picture], Any]


def load_task(settings: TaskSettings) -> Task:
    if settings.task is None or settings.task == "classify":
        return functools.partial(classify, top_k=settings.top_k)
    if settings.task == "yolo":
        return functools.partial(
            yolo, min_score=settings.min_score, max_overlap=settings.max_overlap
        )
    spec = settings.task
    function = load_function(spec)

    def users_task(outputs: Tensors, picture: Picture) -> Any:
        with blamed_on(spec):
            result = msgspec.json.encode(function(outputs, picture), enc_hook=_from_numpy)
        if len(result) > MAX_RESULT_BYTES:
            raise TaskError(f"{spec} returned over {MAX_RESULT_BYTES >> 20} MB of JSON")
        return msgspec.json.decode(result)

    return users_task


def classify(outputs: Tensors, picture: Picture, *, top_k: int) -> list[dict[str, Any]]:
    """The likeliest classes by the first output, which holds logits or probabilities."""
    first = next(iter(outputs.values()))
    scores = first.astype(np.float64).squeeze()
    if scores.ndim != 1:
        raise TaskError(
            f"classify needs one score for each class, but the model gives {list(first.shape)}; "
            "choose another source.task"
        )
    if np.isnan(scores).any() or np.isinf(scores.max()):
        raise TaskError("the model's scores are not numbers")
    _check_labels(picture, len(scores))
    if first.dtype == np.uint8:
        # Quantised probabilities, as models converted from TensorFlow Lite give them.
        scores /= 255
    elif scores.min() < 0 or abs(scores.sum() - 1) > 0.01:
        scores = np.exp(scores - scores.max())
        scores /= scores.sum()
    best = np.argsort(-scores, kind="stable")[:top_k]
    return [_finding(picture, number, scores[number]) for number in best]


def yolo(
    outputs: Tensors, picture: Picture, *, min_score: float, max_overlap: float
) -> list[dict[str, Any]]:
    """The objects in the picture, likeliest first, each with its box in the picture's pixels."""
    boxes, scores, classes = _candidates(next(iter(outputs.values())), picture)
    (likely,) = np.nonzero((scores >= min_score) & np.isfinite(boxes).all(axis=1))
    likely = likely[np.argsort(-scores[likely], kind="stable")][:MAX_CANDIDATES]
    kept = likely[_suppress_overlaps(boxes[likely], classes[likely], max_overlap)]
    return [
        _finding(picture, classes[index], scores[index]) | {"box": box.round(1).tolist()}
        for index, box in zip(kept, picture.to_original(boxes[kept]), strict=True)
    ]


def _candidates(output: Array, picture: Picture) -> tuple[Array, Array, Array]:
    """Corners, scores and classes, from any of the three layouts in use."""
    if output.ndim != 3 or len(output) != 1 or min(output.shape[1:]) < 5:
        raise TaskError(
            "yolo needs an output like [1, 84, 8400], [1, 25200, 85] or [1, 300, 6], "
            f"but the model gives {list(output.shape)}; choose another source.task"
        )
    rows = output[0].astype(np.float32, copy=False)
    if rows.shape[0] < rows.shape[1]:
        # YOLOv8 and 11: a column for each box, with no score for being an object at all.
        rows = rows.T
        by_class = rows[:, 4:]
    elif rows.shape[1] == 6 and len(rows) <= MAX_DETECTIONS and not (rows[:, 5] % 1).any():
        # YOLOv10 and 26, and exports with NMS built in.
        return rows[:, :4], rows[:, 4], rows[:, 5].astype(int)
    else:
        # YOLOv5 and v7.
        by_class = rows[:, 4:5] * rows[:, 5:] if rows.shape[1] > 5 else rows[:, 4:]
    _check_labels(picture, by_class.shape[1])
    centres, halves = rows[:, :2], rows[:, 2:4] / 2
    return np.hstack([centres - halves, centres + halves]), by_class.max(1), by_class.argmax(1)


def _suppress_overlaps(boxes: Array, classes: Array, max_overlap: float) -> list[int]:
    """Of boxes sorted best first, those that no better one of their class overlaps too much."""
    areas = (boxes[:, 2:] - boxes[:, :2]).prod(axis=1)
    waiting = np.arange(len(boxes))
    kept: list[int] = []
    while len(waiting) and len(kept) < MAX_DETECTIONS:
        best, waiting = waiting[0], waiting[1:]
        kept.append(int(best))
        low = np.maximum(boxes[best, :2], boxes[waiting, :2])
        high = np.minimum(boxes[best, 2:], boxes[waiting, 2:])
        shared = (high - low).clip(min=0).prod(axis=1)
        overlaps = shared > max_overlap * (areas[best] + areas[waiting] - shared)
        waiting = waiting[~overlaps | (classes[waiting] != classes[best])]
    return kept


def _check_labels(picture: Picture, class_count: int) -> None:
    """A heading or a "background" line too many would shift every name by one."""
    count = max(picture.labels, default=-1) + 1
    with_gaps = len(picture.labels) < count
    if picture.labels and (count > class_count or (count < class_count and not with_gaps)):
        raise TaskError(f"source.labels names {count} classes, but the model has {class_count}")


def _finding(picture: Picture, number: int, score: float) -> dict[str, Any]:
    return {"class": int(number), "label": picture.label(number), "score": round(float(score), 4)}


def _from_numpy(value: object) -> Any:
    if isinstance(value, np.ndarray | np.generic):
        return value.tolist()
    raise TypeError(f"a {type(value).__name__} cannot be published as JSON")
