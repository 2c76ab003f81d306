"""The routes of the Open Inference Protocol, version 2, which Triton and KServe also serve."""

import asyncio
import importlib.metadata
import re
from collections.abc import Sequence

from aiohttp import web

from placerd.pipeline.protocol.codecs import Tensors
from placerd.pipeline.protocol.description import Description, TensorDescription
from placerd.web import oip_metadata
from placerd.web.bodies import json_reply, read_body, stream_reply
from placerd.web.budget import Share
from placerd.web.context import MAX_WAIT_S, MODEL, ServerContext
from placerd.web.errors import NotFoundError, NotNowError, RefusedError, RequestError
from placerd.web.oip_messages import DATATYPES, Wanted, read_request, write_reply

JSON_LENGTH = "Inference-Header-Content-Length"
# Longer JSON is read on a thread, so that other requests go on meanwhile.
MAX_INLINE_JSON_BYTES = 16 << 10


class OipRoutes:
    def __init__(self, context: ServerContext) -> None:
        self._context = context

    def routes(self) -> list[web.RouteDef]:
        routes = [
            web.get("/v2", self._server),
            web.get("/v2/", self._server),
            web.get("/v2/health/live", self._live),
            web.get("/v2/health/ready", self._ready),
        ]
        for model in (f"/v2/models/{MODEL}", f"/v2/models/{MODEL}/versions/{{version}}"):
            routes += [
                web.get(model, self._metadata),
                web.get(f"{model}/ready", self._model_ready),
                web.get(f"{model}/config", self._config),
                web.get(f"{model}/labels", self._labels),
                web.post(f"{model}/infer", self._infer),
            ]
        return routes

    async def _server(self, request: web.Request) -> web.Response:
        self._context.access.check_caller(request)
        version = importlib.metadata.version("placerd")
        extensions = ["binary_tensor_data", "model_configuration"]
        return json_reply({"name": "placerd", "version": version, "extensions": extensions})

    async def _live(self, request: web.Request) -> web.Response:
        self._context.access.check_caller(request)
        return json_reply({"live": True})

    async def _ready(self, request: web.Request) -> web.Response:
        self._context.access.check_caller(request)
        if not (models := self._context.parent.order.models):
            raise NotNowError("this node has no model")
        for model in models:
            self._check_ready(model)
        return json_reply({"ready": True})

    async def _model_ready(self, request: web.Request) -> web.Response:
        self._check_ready(model := self._model(request))
        return json_reply({"name": model, "ready": True})

    async def _metadata(self, request: web.Request) -> web.Response:
        model = self._model(request)
        return json_reply(oip_metadata.model_metadata(model, await self._describe(model)))

    async def _config(self, request: web.Request) -> web.Response:
        model = self._model(request)
        return json_reply(oip_metadata.model_config(model, await self._describe(model)))

    async def _labels(self, request: web.Request) -> web.Response:
        model = self._model(request)
        if not (description := await self._describe(model)).labels:
            raise NotFoundError(f"the model {model} names no classes; set its `labels`")
        return web.Response(text=oip_metadata.label_map(description))

    async def _infer(self, request: web.Request) -> web.StreamResponse:
        model = self._model(request)
        with self._context.budget.admit() as share:
            outputs, wanted = await self._run(model, *await _read(request, share))
            if all(wanted.outputs.values()) and (wanted.outputs or wanted.binary):
                text, buffers = write_reply(model, outputs, wanted)
            else:
                share.hold_reply(sum(array.nbytes for array in outputs.values()))
                text, buffers = await asyncio.to_thread(write_reply, model, outputs, wanted)
            headers = {"Content-Type": "application/json"}
            if buffers:
                headers = {"Content-Type": "application/octet-stream", JSON_LENGTH: str(len(text))}
            return await stream_reply(request, share, [memoryview(text), *buffers], headers)

    async def _run(self, model: str, inputs: Tensors, wanted: Wanted) -> tuple[Tensors, Wanted]:
        try:
            answer = await self._context.worker.infer(model, inputs, max_wait_s=MAX_WAIT_S)
        except RefusedError:
            description = await self._context.worker.describe(model, max_wait_s=MAX_WAIT_S)
            _check_inputs(inputs, description.inputs)
            raise
        return answer.outputs, wanted

    def _model(self, request: web.Request) -> str:
        """The one that the path names, once the caller is let in."""
        self._context.access.check_caller(request)
        model = self._context.model(request.match_info["model"])
        if request.match_info.get("version", oip_metadata.VERSION) != oip_metadata.VERSION:
            raise NotFoundError(f"every model has the one version {oip_metadata.VERSION}")
        return model

    def _check_ready(self, model: str) -> None:
        if model not in self._context.parent.order.ready_models:
            raise NotNowError(f"the model {model} is not ready; `placerd status` says why")

    async def _describe(self, model: str) -> Description:
        with self._context.budget.admit():
            return await self._context.worker.describe(model, max_wait_s=MAX_WAIT_S)


async def _read(request: web.Request, share: Share) -> tuple[Tensors, Wanted]:
    stated = request.headers.get(JSON_LENGTH)
    if stated is not None and not re.fullmatch("[0-9]{1,12}", stated):
        raise RequestError(f"{JSON_LENGTH} must be a number of bytes")
    body = await read_body(request, share)
    json_bytes = len(body) if stated is None else int(stated)
    if json_bytes <= MAX_INLINE_JSON_BYTES:
        return read_request(body, json_bytes)
    inputs, wanted = await asyncio.to_thread(read_request, body, json_bytes)
    share.grow(max(0, sum(array.nbytes for array in inputs.values()) - json_bytes))
    return inputs, wanted


def _check_inputs(inputs: Tensors, expected: Sequence[TensorDescription]) -> None:
    def fits(tensor: TensorDescription) -> bool:
        array = inputs[tensor.name]
        shape = array.shape if tensor.shape is None else tensor.shape
        sizes_fit = all(want in (None, got) for want, got in zip(shape, array.shape, strict=False))
        return array.dtype.name == tensor.dtype and len(shape) == array.ndim and sizes_fit

    if inputs.keys() != {tensor.name for tensor in expected} or not all(map(fits, expected)):
        given = [TensorDescription(name, a.dtype.name, a.shape) for name, a in inputs.items()]
        raise RequestError(f"the model takes {_listed(expected)}, but got {_listed(given)}")


def _listed(tensors: Sequence[TensorDescription]) -> str:
    return (
        ", ".join(
            f"{tensor.name!r} as {DATATYPES.get(tensor.dtype, tensor.dtype)} "
            f"{[-1 if size is None else size for size in tensor.shape or ()]}"
            for tensor in tensors
        )
        or "nothing"
    )
