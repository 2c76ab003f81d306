"""The detection routes of DeepStack and CodeProject.AI: a picture in, labelled boxes out."""

import contextlib
from typing import Any

from aiohttp import web

from placerd.web.bodies import json_reply, read_form
from placerd.web.budget import Share
from placerd.web.context import MODEL, ServerContext
from placerd.web.errors import RequestError
from placerd.web.picture_reader import DetectedObject, objects_in

# Frigate's `deepstack` detector fails on any more. It alone sends no `min_confidence`.
MAX_UNASKED_PREDICTIONS = 20

_FIELDS = ("image", "min_confidence", "api_key")
_CORNERS = ("x_min", "y_min", "x_max", "y_max")


class DeepStackRoutes:
    def __init__(self, context: ServerContext) -> None:
        self._context = context

    def routes(self) -> list[web.RouteDef]:
        return [
            web.post("/v1/vision/detection", self._detect),
            web.post("/v1/vision/custom/list", self._list),
            web.post(f"/v1/vision/custom/{MODEL}", self._detect),
        ]

    async def _list(self, request: web.Request) -> web.Response:
        with self._context.budget.admit() as share:
            form = await self._read_form(request, share)
            if "image" in form and "list" in self._context.parent.order.models:
                return await self._answer("list", form)
        return json_reply({"success": True, "models": self._context.parent.order.models})

    async def _detect(self, request: web.Request) -> web.Response:
        with self._context.budget.admit() as share:
            form = await self._read_form(request, share)
            return await self._answer(self._context.model(request.match_info.get("model")), form)

    async def _read_form(self, request: web.Request, share: Share) -> dict[str, bytearray]:
        access = self._context.access
        if not access.may_send_key(request):
            access.check_caller(request)
        form = await read_form(request, share, _FIELDS)
        access.check_caller(request, bytes(form.get("api_key", b"")))
        return form

    async def _answer(self, model: str, form: dict[str, bytearray]) -> web.Response:
        if "image" not in form:
            raise RequestError("send a multipart form with the picture as the file `image`")
        min_score = _min_confidence(form.get("min_confidence"))
        reading = await self._context.read_file(model, form["image"], min_score)
        objects = objects_in(reading.result, model)
        # A user's own task is not told of `min_score`.
        predictions = [_prediction(found) for found in objects if found.score >= (min_score or 0)]
        reply: dict[str, Any] = {"success": True, "inferenceMs": round(1000 * reading.run_s)}
        if min_score is None and len(predictions) > MAX_UNASKED_PREDICTIONS:
            reply["message"] = (
                f"these are the best {MAX_UNASKED_PREDICTIONS} of {len(predictions)}; "
                "send min_confidence to get them all"
            )
            del predictions[MAX_UNASKED_PREDICTIONS:]
        return json_reply(reply | {"count": len(predictions), "predictions": predictions})


def _min_confidence(text: bytearray | None) -> float | None:
    if not text:
        return None
    with contextlib.suppress(ValueError):
        # Clients on Windows write the decimal sign of their locale.
        if len(text) < 64 and 0 <= (value := float(text.replace(b",", b"."))) <= 1:
            return value
    shown = text[:20].decode(errors="replace")
    raise RequestError(f"min_confidence must be a number from 0 to 1, not {shown!r}")


def _prediction(found: DetectedObject) -> dict[str, Any]:
    corners = dict(zip(_CORNERS, map(round, found.box), strict=True))
    return {"label": found.label, "confidence": found.score, **corners}
