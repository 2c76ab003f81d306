"""Turns the outputs for a picture into its result, as the running node's config asks."""

from typing import Any

import msgspec

from placerd.pipeline.client import Client
from placerd.pipeline.model.picture_geometry import Size
from placerd.pipeline.protocol.codecs import Tensors
from placerd.pipeline.protocol.description import Description
from placerd.pipeline.tasks import Picture, TaskError, load_task


class ResultReader:
    """Raises a `PlacerdError` when it is made if the model can give no results at all."""

    def __init__(self, client: Client) -> None:
        description = self._description = msgspec.convert(client.describe(), Description)
        if description.picture_size is None:
            raise TaskError(
                "the model must take one picture, as [1, 3, height, width] or channels last"
            )
        self.input_size = description.picture_size
        self._task = load_task(msgspec.structs.replace(description.settings, task=description.task))

    def read(self, outputs: Tensors, *, name: str | None, size: Size) -> Any:
        """The result for a picture of that name and upright size, or a `PlacerdError`."""
        picture = Picture(
            name=name,
            size=size,
            input_size=self.input_size,
            resize=self._description.preprocessing.resize,
            labels=self._description.labels,
        )
        return self._task(outputs, picture)
