"""What a model says about itself: the notes that Ultralytics' exporters leave in an ONNX file."""

import logging
import re
from collections.abc import Callable, Mapping
from dataclasses import dataclass, field
from typing import TypeVar

from placerd.pipeline.model.class_names import class_names
from placerd.pipeline.model.literals import parse_literal
from placerd.pipeline.model.picture_geometry import Size

log = logging.getLogger(__name__)

DETECTOR_TASKS = ("detect", "segment", "pose", "obb")
MAX_SIZE = 8192

_Value = TypeVar("_Value")


@dataclass(frozen=True, kw_only=True)
class Metadata:
    """Old exports lack some of the notes, and most other models have none."""

    task: str | None = None
    """In Ultralytics' words: one of `DETECTOR_TASKS`, `classify`, or one that placerd lacks."""
    names: dict[int, str] = field(default_factory=dict)
    picture_size: Size | None = None
    keypoint_shape: tuple[int, int] | None = None
    """The number of keypoints, and of values for each."""
    end_to_end: bool = False
    """The model has already dropped the boxes that overlap."""
    rt_detr: bool = False
    yolov5: bool = False
    """Written by YOLOv5's exporter, or a descendant's, which notes only the stride and names."""


def read_metadata(notes: Mapping[str, str]) -> Metadata:
    """A note that cannot be read is left out with a warning, since the model may run without it."""

    def read(key: str, convert: Callable[[object], _Value]) -> _Value | None:
        try:
            return convert(parse_literal(notes[key])) if key in notes else None
        except ValueError as error:
            log.warning("ignoring %r in the model's metadata: %s", key, error)
            return None

    # Protobuf hands over bytes for a note that is not UTF-8.
    notes = {key: value for key, value in notes.items() if isinstance(value, str)}
    task = notes.get("task", "")[:40]
    is_ultralytics = task in (*DETECTOR_TASKS, "classify") or notes.get("author") == "Ultralytics"
    names = read("names", class_names) or {}
    if not is_ultralytics or not task:
        yolov5 = "stride" in notes and "names" in notes
        return Metadata(names=names, picture_size=read("imgsz", _picture_size), yolov5=yolov5)
    return Metadata(
        task=task,
        names=names,
        picture_size=read("imgsz", _picture_size),
        keypoint_shape=read("kpt_shape", _keypoint_shape),
        end_to_end=bool(read("end2end", bool) or read("args", _has_nms)),
        # Older exports do not name their head.
        rt_detr=notes.get("head") == "RTDETRDecoder"
        or bool(re.match("(?i)Ultralytics rt-?detr", notes.get("description", ""))),
    )


def _pair(value: object) -> tuple[int, int]:
    match value:
        case [int(first), int(second)] if 0 < min(first, second) <= max(first, second) <= MAX_SIZE:
            return int(first), int(second)
    raise ValueError(f"expected two whole numbers from 1 to {MAX_SIZE}")


def _picture_size(value: object) -> Size:
    height, width = _pair([value, value] if isinstance(value, int) else value)
    return width, height


def _keypoint_shape(value: object) -> tuple[int, int]:
    count, values = _pair(value)
    if values not in (2, 3):
        raise ValueError("expected 2 or 3 values for each keypoint")
    return count, values


def _has_nms(arguments: object) -> bool:
    return isinstance(arguments, dict) and bool(arguments.get("nms"))
