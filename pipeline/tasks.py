"""Turns a model's outputs into a result that is worth publishing."""

import functools
from collections.abc import Callable, Mapping
from dataclasses import dataclass, field
from typing import Any

import msgspec
import numpy as np

from placerd.pipeline.decoding.errors import TaskError as TaskError
from placerd.pipeline.decoding.layouts import gather
from placerd.pipeline.decoding.objects import MAX_CANDIDATES as MAX_CANDIDATES
from placerd.pipeline.decoding.objects import MAX_DETECTIONS as MAX_DETECTIONS
from placerd.pipeline.decoding.objects import find_objects, shapes
from placerd.pipeline.decoding.scores import count_classes, probabilities
from placerd.pipeline.model.picture_geometry import Placement, Size, place
from placerd.pipeline.protocol.codecs import Array, Tensors
from placerd.pipeline.protocol.description import OutputFormat, TaskSettings
from placerd.support.user_code import blamed_on, load_function

BUILT_IN_TASKS = ("classify", "yolo")
MAX_RESULT_BYTES = 1 << 20


@dataclass(frozen=True, kw_only=True)
class Picture:
    """What a task knows of the frame, besides the model's outputs."""

    name: str | None
    size: Size
    input_size: Size
    resize: str
    labels: Mapping[int, str]
    crop_margin: bool = True
    centred: bool = True
    output_format: OutputFormat = field(default_factory=OutputFormat)

    @property
    def placement(self) -> Placement:
        """Where the picture lies in the model's input."""
        return place(
            self.size,
            self.input_size,
            self.resize,
            crop_margin=self.crop_margin,
            centred=self.centred,
        )

    def label(self, number: int) -> str:
        """The class's name, or else its number as text."""
        return self.labels.get(int(number), str(number))

    def to_original(self, boxes: Array) -> Array:
        """Boxes as x0, y0, x1, y1 in the model's input, in this picture's own pixels."""
        return self.placement.to_source(boxes)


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
    output = next(iter(outputs.values()))
    check_labels(picture.labels, count_classes(output))
    with np.errstate(all="ignore"):
        scores = probabilities(output, picture.output_format)
    best = np.argsort(-scores, kind="stable")[:top_k]
    return _findings(picture, best, scores[best])


def yolo(
    outputs: Tensors, picture: Picture, *, min_score: float, max_overlap: float
) -> list[dict[str, Any]]:
    """The objects in the picture, likeliest first, each with its shape in the picture's pixels."""
    # Outputs may hold infinities and NaN. The decoders drop or refuse those, with no warning.
    with np.errstate(all="ignore"):
        output = gather(outputs, picture.output_format, picture.input_size)
        found = find_objects(output, min_score, max_overlap)
        # Rows that give only their best class do not tell how many there are, only how few.
        class_count = found.class_count or picture.output_format.class_count
        if class_count:
            check_labels(picture.labels, class_count)
        elif (highest := int(found.classes.max(initial=0))) >= len(picture.labels):
            check_labels(picture.labels, highest + 1, at_least=True)
        findings = _findings(picture, found.classes, found.scores)
        pairs = zip(findings, shapes(found, output, picture.placement), strict=True)
        return [finding | shape for finding, shape in pairs if shape]


def check_labels(labels: Mapping[int, str], class_count: int, *, at_least: bool = False) -> None:
    """A heading or a "background" line too many would shift every name by one."""
    count = max(labels, default=-1) + 1
    too_many = count > class_count and not at_least
    # Numbered names with gaps are meant to leave classes out.
    too_few = 0 < count < class_count and len(labels) == count
    if too_many or too_few:
        raise TaskError(
            f"source.labels names {count} classes, but the model has {class_count}"
            f"{' or more' if at_least else ''}; list one name for each, starting with class 0"
        )


def _findings(picture: Picture, classes: Array, scores: Array) -> list[dict[str, Any]]:
    return [
        {"class": number, "label": picture.label(number), "score": round(min(score, 1.0), 4)}
        for number, score in zip(classes.tolist(), scores.tolist(), strict=True)
    ]


def _from_numpy(value: object) -> Any:
    if isinstance(value, np.ndarray | np.generic):
        return value.tolist()
    raise TypeError(f"a {type(value).__name__} cannot be published as JSON")
