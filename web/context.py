"""What the routes share."""

import asyncio
from dataclasses import dataclass
from typing import Any, NamedTuple

import numpy as np

from placerd.core.errors import PlacerdError
from placerd.core.names import UnknownModelError, pick_model
from placerd.pipeline.model.picture_files import upright_size
from placerd.pipeline.model.picture_geometry import Size
from placerd.web.access import Access
from placerd.web.budget import Budget
from placerd.web.errors import NotFoundError, RequestError
from placerd.web.parent import Parent
from placerd.web.picture_reader import PictureReader
from placerd.web.worker_client import WorkerClient

# For a frame's turn, or for its model to load.
MAX_WAIT_S = 30.0
# In a route. Without the pattern, aiohttp would not match a name that holds a brace.
MODEL = "{model:[^/]+}"


class FileReading(NamedTuple):
    size: Size
    result: Any
    run_s: float


@dataclass(frozen=True, kw_only=True)
class ServerContext:
    parent: Parent
    access: Access
    budget: Budget
    worker: WorkerClient
    pictures: PictureReader

    def model(self, name: str | None) -> str:
        """No name means `default`, or the only model."""
        names = self.parent.order.models
        try:
            return pick_model(names, name)
        except UnknownModelError:
            fault = f"no model {name[:80]!r}" if name else "no model named default"
            has = f"it has {', '.join(names)}" if names else "its config names none"
            raise NotFoundError(f"this node has {fault}; {has}") from None

    async def read_file(
        self, model: str, file: bytearray, min_score: float | None = None
    ) -> FileReading:
        """The result for a picture file."""
        try:
            size = await asyncio.to_thread(lambda: upright_size(bytes(file)))
        except PlacerdError as error:
            raise RequestError(str(error)) from None
        reading = await self.pictures.read(
            model, np.frombuffer(file, np.uint8), size, max_wait_s=MAX_WAIT_S, min_score=min_score
        )
        return FileReading(size, reading.result, reading.run_s)
