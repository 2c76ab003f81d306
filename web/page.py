"""The live page: its files, and the two requests that its script makes."""

import asyncio
import time
from importlib import resources

from aiohttp import web

from placerd.web.bodies import json_reply, read_body
from placerd.web.context import MODEL, ServerContext
from placerd.web.errors import NotFoundError, RequestError
from placerd.web.explain import describe_routes, explain
from placerd.web.previews import Previews, small_jpeg

_CONTENT_TYPES = {
    "html": "text/html",
    "css": "text/css",
    "js": "text/javascript",
    "svg": "image/svg+xml",
}


class PageRoutes:
    def __init__(self, context: ServerContext, previews: Previews) -> None:
        self._context = context
        self._previews = previews
        folder = resources.files("placerd.web") / "static"
        self._files = {
            file.name: (file.read_bytes(), content_type)
            for file in folder.iterdir()
            if (content_type := _CONTENT_TYPES.get(file.name.rpartition(".")[2]))
        }

    def routes(self) -> list[web.RouteDef]:
        return [
            web.get("/", self._file),
            web.get("/static/{name}", self._file),
            web.get("/page/state", self._state),
            web.post(f"/page/try/{MODEL}", self._try),
        ]

    async def _file(self, request: web.Request) -> web.Response:
        self._context.access.check_page(request)
        if (file := self._files.get(request.match_info.get("name", "index.html"))) is None:
            raise NotFoundError("the page has no such file")
        return web.Response(body=file[0], content_type=file[1], charset="utf-8")

    async def _state(self, request: web.Request) -> web.Response:
        """Leaves out the samples up to `since_s`, and the pictures whose serials are in `have`."""
        self._context.access.check_viewer(request)
        try:
            since_s = float(request.query.get("since_s", -1))
        except ValueError:
            raise RequestError("since_s must be a number") from None
        view = await self._context.parent.view()
        status, have = view.status, request.query.get("have", "").split(",")
        pictures = await self._previews.latest(status.sources)
        changes = [
            {"at_s": change.at_s, "model": change.model, "text": describe_routes(change.routes)}
            for change in view.changes
        ]
        return json_reply(
            {
                "time": time.time(),
                "started": view.started,
                "now_s": view.now_s,
                "status_age_s": view.now_s - view.status_s,
                "status": status,
                "reasons": {name: explain(model, status) for name, model in status.models.items()},
                "samples": [sample for sample in view.samples if sample.at_s > since_s],
                "changes": changes,
                "pictures": {name: p for name, p in pictures.items() if p.serial not in have},
            }
        )

    async def _try(self, request: web.Request) -> web.Response:
        self._context.access.check_viewer(request)
        model = self._context.model(request.match_info["model"])
        with self._context.budget.admit() as share:
            file = await read_body(request, share)
            reading = await self._context.read_file(model, file)
            jpeg = await asyncio.to_thread(lambda: small_jpeg(bytes(file)))
        return json_reply(reading._asdict() | {"jpeg": jpeg})
