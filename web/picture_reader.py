"""Runs a picture through a model, and reads the outputs as the node's config asks."""

import asyncio
import faulthandler
import functools
from collections.abc import Callable
from concurrent.futures import ThreadPoolExecutor
from typing import Annotated, Any, NamedTuple

import msgspec
from msgspec import Meta, Struct, field
from msgspec.structs import replace

from placerd.core.errors import PlacerdError
from placerd.pipeline.model.picture_geometry import Size
from placerd.pipeline.protocol.codecs import Array, Tensors
from placerd.pipeline.protocol.description import Description
from placerd.pipeline.protocol.wire_arrays import PICTURE
from placerd.pipeline.result_decoder import ResultDecoder
from placerd.pipeline.tasks import BUILT_IN_TASKS
from placerd.web.errors import NotNowError, RefusedError, RequestError
from placerd.web.worker_client import Answer, WorkerClient

MAX_KEPT_DECODERS = 32
MAX_DESCRIBE_S = 10.0
MAX_TASK_S = 30.0


class DetectedObject(Struct, frozen=True):
    number: Annotated[int, Meta(ge=0, le=1 << 24)] = field(name="class")
    label: str
    score: float
    box: tuple[float, float, float, float]


class PictureResult(NamedTuple):
    result: Any
    """As on the `result` topic."""
    input_size: Size
    labels: dict[int, str]
    run_s: float


class PictureReader:
    """`on_decoded` hears a model's name, and why its outputs gave no result, or else None."""

    def __init__(
        self,
        worker: WorkerClient,
        on_decoded: Callable[[str, PlacerdError | None], None] = lambda *_: None,
    ) -> None:
        self._worker = worker
        self._on_decoded = on_decoded
        self._decoders: dict[tuple[str, str | None, float | None], ResultDecoder] = {}
        # One thread, since a user's task need not be safe for several.
        self._task_thread = ThreadPoolExecutor(1, "task")

    async def read(
        self,
        model: str,
        picture: Array,
        size: Size,
        *,
        max_wait_s: float,
        min_score: float | None = None,
    ) -> PictureResult:
        """`picture` is a file's bytes or RGB pixels. `min_score` replaces the config's."""
        try:
            answer = await self._worker.infer(model, {PICTURE: picture}, max_wait_s=max_wait_s)
        except RefusedError:
            await self._decoder(model, None, min_score)  # Raises if the model takes no pictures.
            raise
        try:
            result = await self._decode(model, answer, size, min_score)
        except PlacerdError as error:
            if not isinstance(error, NotNowError):
                self._on_decoded(model, error)
            raise
        self._on_decoded(model, None)
        return result

    async def _decode(
        self, model: str, answer: Answer, size: Size, min_score: float | None
    ) -> PictureResult:
        key = (model, answer.revision, min_score)
        if (decoder := self._decoders.get(key)) is None:
            # It is made even if this caller hangs up, or the next would be just as late.
            decoder = await asyncio.shield(self._keep_decoder(*key))
        if _is_quick(decoder.description):
            result = decoder.read(answer.outputs, name=None, size=size)
        else:
            read = functools.partial(_read_watched, decoder, answer.outputs, size)
            result = await asyncio.get_running_loop().run_in_executor(self._task_thread, read)
        return PictureResult(result, decoder.input_size, decoder.description.labels, answer.run_s)

    async def _keep_decoder(
        self, model: str, revision: str | None, min_score: float | None
    ) -> ResultDecoder:
        decoder = await self._decoder(model, revision, min_score)
        if len(self._decoders) >= MAX_KEPT_DECODERS:
            self._decoders.clear()
        self._decoders[model, revision, min_score] = decoder
        return decoder

    async def _decoder(
        self, model: str, revision: str | None, min_score: float | None
    ) -> ResultDecoder:
        description = await self._worker.describe(model, revision, max_wait_s=MAX_DESCRIBE_S)
        if min_score is not None:
            settings = replace(description.settings, min_score=min_score)
            description = replace(description, settings=settings)
        loop = asyncio.get_running_loop()
        try:
            return await loop.run_in_executor(self._task_thread, ResultDecoder, description)
        except PlacerdError as error:
            raise RequestError(f"the model {model} gives no results: {error}") from error


def objects_in(result: Any, model: str) -> list[DetectedObject]:
    """A detector's result, best first. A user's task may have returned anything."""
    try:
        objects = msgspec.convert(result, list[DetectedObject])
    except msgspec.ValidationError as error:
        raise RequestError(f"the model {model} is no detector; in its result: {error}") from None
    return sorted(objects, key=lambda found: -found.score)


def _is_quick(description: Description) -> bool:
    """Whether decoding takes about a millisecond, so that a thread would only add to it."""
    return description.task in BUILT_IN_TASKS and not description.output_format.segments


def _read_watched(decoder: ResultDecoder, outputs: Tensors, size: Size) -> Any:
    # Only the end of the process ends a task that hangs. The control process starts another.
    faulthandler.dump_traceback_later(MAX_TASK_S, exit=True)
    try:
        return decoder.read(outputs, name=None, size=size)
    finally:
        faulthandler.cancel_dump_traceback_later()
