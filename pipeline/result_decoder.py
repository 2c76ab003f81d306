"""Turns one model's outputs for a picture into its result, going by the model's description."""

from typing import Any

import msgspec
import numpy as np

from placerd.pipeline.model.picture_geometry import Size
from placerd.pipeline.protocol.codecs import Tensors
from placerd.pipeline.protocol.description import Description, TensorDescription
from placerd.pipeline.tasks import BUILT_IN_TASKS, Picture, TaskError, check_labels, load_task


class ResultDecoder:
    """Raises a `PlacerdError` when it is made if the model can give no results at all."""

    def __init__(self, description: Description) -> None:
        self.description = description
        if description.picture_size is None:
            takes = ", ".join(str(list(tensor.shape or ())) for tensor in description.inputs)
            raise TaskError(
                "the model must take one picture, as [1, 3, height, width] or channels last, "
                f"but it takes {takes}"
            )
        if description.preprocessing.error:
            raise TaskError(description.preprocessing.error)
        if description.task not in BUILT_IN_TASKS and description.settings.task is None:
            raise TaskError(
                f"the model's task is {description.task!r}, which placerd cannot decode; "
                "write a source.task of your own"
            )
        self.input_size = description.picture_size
        self._task = load_task(msgspec.structs.replace(description.settings, task=description.task))
        if description.task in BUILT_IN_TASKS:
            self._check_shapes()

    def read(self, outputs: Tensors, *, name: str | None, size: Size) -> Any:
        """The result for a picture of that name and upright size, or a `PlacerdError`."""
        preprocessing = self.description.preprocessing
        picture = Picture(
            name=name,
            size=size,
            input_size=self.input_size,
            resize=preprocessing.resize,
            crop_margin=preprocessing.crop_margin,
            centred=preprocessing.centred,
            labels=self.description.labels,
            output_format=self.description.output_format,
        )
        return self._task(outputs, picture)

    def _check_shapes(self) -> None:
        """Reads a blank answer, which fails only for what would fail every picture."""
        description = self.description
        if description.task == "yolo" and (class_count := description.output_format.class_count):
            check_labels(description.labels, class_count)
        if all(map(_has_known_size, description.outputs)):
            outputs = {tensor.name: _zeros(tensor) for tensor in description.outputs}
            if description.task == "classify":
                next(iter(outputs.values())).flat[0] = 1
            self.read(outputs, name=None, size=self.input_size)


def _zeros(tensor: TensorDescription) -> np.ndarray[Any, Any]:
    return np.zeros([size or 1 for size in tensor.shape or ()], tensor.dtype)


def _has_known_size(tensor: TensorDescription) -> bool:
    """An open first size is the batch, unless it is the only one."""
    return tensor.shape is not None and all(tensor.shape[1:] or tensor.shape)
