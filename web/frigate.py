"""The process that serves Frigate's `zmq` detector.

Frigate's protocol has no errors: a frame that fails looks like one with nothing in it. So every
failure here also becomes a problem in the node's status.
"""

import asyncio
import collections
import logging
import socket
import time

import zmq
import zmq.asyncio
from zmq.utils.monitor import parse_monitor_message

from placerd.core.errors import PlacerdError
from placerd.core.names import pick_model
from placerd.daemon.serving.messages import FrigateSettings
from placerd.pipeline.protocol.codecs import Array
from placerd.support.addresses import format_address
from placerd.web import frigate_messages as messages
from placerd.web.errors import NotNowError, RefusedError
from placerd.web.frigate_labels import FrigateLabels
from placerd.web.listening import listen_patiently
from placerd.web.parent import Parent, run_as_child
from placerd.web.picture_reader import PictureReader, objects_in
from placerd.web.problems import ProblemList
from placerd.web.worker_client import WorkerClient

log = logging.getLogger(__name__)

# A larger part of a message ends its connection.
MAX_PART_BYTES = 32 << 20
# Each of Frigate's detectors sends one frame at a time.
MAX_FRAMES = 32
MAX_FRAME_BYTES = 32 << 20
# A frame may always wait for this share of the timeout, however long the last run took.
MIN_WAIT_SHARE = 0.25
# Being late is a problem when this many of the recent frames are.
RECENT_FRAMES, MAX_LATE_FRAMES = 20, 3

_LAYOUT_FIX = (
    "In Frigate's `model` section, set input_tensor: nhwc, input_dtype: int and "
    "input_pixel_format: rgb."
)


class FrigateServer:
    def __init__(
        self, settings: FrigateSettings, parent: Parent, router: zmq.asyncio.Socket
    ) -> None:
        self._settings, self._parent, self._router = settings, parent, router
        self._timeout_s = settings.timeout_ms / 1000
        self._pictures = PictureReader(WorkerClient(settings.frame_socket))
        self._problems = ProblemList(parent)
        self._labels = FrigateLabels(self._timeout_s)
        self._were_late: collections.deque[bool] = collections.deque(maxlen=RECENT_FRAMES)
        self._last_run_s = 0.0
        self._frames: dict[asyncio.Task[None], tuple[int, int]] = {}
        """The descriptor of each one's connection, and its size in bytes."""

    async def serve(self) -> None:
        while True:
            await self._take(await self._router.recv_multipart(copy=False))
            await asyncio.sleep(0)  # Receiving does not yield while messages are queued.

    async def drop_abandoned(self, monitor: zmq.asyncio.Socket) -> None:
        """Frigate closes its socket when it gives a frame up."""
        while True:
            descriptor = parse_monitor_message(await monitor.recv_multipart())["value"]
            for task, (sender, _) in self._frames.items():
                if sender == descriptor and task.cancel():
                    self._note_timing(late=True)

    async def _take(self, parts: list[zmq.Frame]) -> None:
        """A REQ socket's message is its address, an empty part, a header and perhaps a body."""
        if len(parts) < 3 or len(parts[1]):
            return
        address = parts[0].bytes
        try:
            header = messages.read_header(parts[2].buffer)
            if header.model_data or header.model_request:
                self._labels.note_greeting(time.monotonic())
                reply = messages.UPLOAD_REFUSED if header.model_data else messages.MODEL_READY
                await self._reply(address, reply)
                return
            pixels = messages.read_pixels(header, parts[3].buffer if len(parts) == 4 else b"")
        except messages.MisfitError as error:
            message = f"Frigate gets no detections for {error}."
            self._problems.note("misfit", message, _LAYOUT_FIX, code="frigate")
            await self._reply(address, messages.NO_DETECTIONS)
            return
        self._problems.end("misfit")
        self._labels.note_frame(time.monotonic())
        held_bytes = sum(size_bytes for _, size_bytes in self._frames.values())
        if len(self._frames) >= MAX_FRAMES or held_bytes + pixels.nbytes > MAX_FRAME_BYTES:
            self._note_timing(late=True)
            await self._reply(address, messages.NO_DETECTIONS)
            return
        task = asyncio.create_task(self._answer(address, pixels))
        self._frames[task] = (int(parts[2].get(zmq.SRCFD)), pixels.nbytes)
        task.add_done_callback(self._frames.pop)

    async def _answer(self, address: bytes, pixels: Array) -> None:
        arrived_s, reply = time.monotonic(), messages.NO_DETECTIONS
        try:
            reply = await self._detect(pixels)
        except PlacerdError as error:
            if isinstance(error, NotNowError) and not isinstance(error, RefusedError):
                self._note_timing(late=True)
            else:
                fix = "Check frigate.model, and the model that it names."
                message = f"Frigate gets no detections: {error}."
                self._problems.note("model", message, fix, code="frigate")
        else:
            self._problems.end("model")
            self._note_timing(late=time.monotonic() - arrived_s > self._timeout_s)
        await self._reply(address, reply)

    async def _detect(self, pixels: Array) -> bytes:
        model = pick_model(self._parent.order.models, self._settings.model)
        size = (pixels.shape[1], pixels.shape[0])
        # A frame that starts later than this would end after Frigate has moved on.
        max_wait_s = max(self._timeout_s - self._last_run_s, MIN_WAIT_SHARE * self._timeout_s)
        reading = await self._pictures.read(model, pixels, size, max_wait_s=max_wait_s)
        self._last_run_s = reading.run_s
        self._check_labels(model, reading.labels)
        if size == reading.input_size:
            self._problems.end("size")
        else:
            width, height = reading.input_size
            self._problems.note(
                "size",
                f"Frigate's frames are {size[0]}×{size[1]}, but the model {model} takes "
                f"{width}×{height}, so each has to be resized.",
                f"In Frigate's `model` section, set width: {width} and height: {height}.",
                code="frigate_resized",
            )
        return messages.write_detections(objects_in(reading.result, model), size)

    def _check_labels(self, model: str, labels: dict[int, str]) -> None:
        if self._labels.match(labels):
            self._problems.end("labels")
        else:
            self._problems.note(
                "labels",
                f"The classes of the model {model} have changed since Frigate started, "
                "so Frigate gives objects the wrong names.",
                "Save the new classes in Frigate's `labelmap_path`, and restart Frigate.",
                code="frigate",
            )

    def _note_timing(self, *, late: bool) -> None:
        ready = self._parent.order.ready_models
        if not ready or self._settings.model not in (None, *ready):
            return  # The status already says that the model is loading, or why it cannot run.
        self._were_late.append(late)
        if sum(self._were_late) < MAX_LATE_FRAMES:
            self._problems.end("late")
        elif late:
            self._problems.note(
                "late",
                f"Frigate's frames are not answered within {self._settings.timeout_ms:g} ms, "
                "so it takes them to be empty.",
                "Use a smaller model or `objective: latency`, or raise both frigate.timeout_ms "
                "and request_timeout_ms in Frigate's detector.",
                code="frigate",
            )

    async def _reply(self, address: bytes, reply: bytes) -> None:
        """This never waits: a ROUTER socket drops what its receiver does not take."""
        await self._router.send_multipart([address, b"", reply])


async def serve(settings: FrigateSettings, parent: Parent) -> None:
    listener = await listen_patiently(settings.listen, "frigate", parent)
    listener.setblocking(False)
    router = zmq.asyncio.Context.instance().socket(zmq.ROUTER)
    router.set(zmq.MAXMSGSIZE, MAX_PART_BYTES)
    router.set(zmq.RCVHWM, 2)
    router.set(zmq.TCP_KEEPALIVE, 1)
    router.set(zmq.IPV6, listener.family == socket.AF_INET6)
    address = format_address(settings.listen)
    router.set(zmq.USE_FD, listener.detach())
    monitor = router.get_monitor_socket(zmq.EVENT_DISCONNECTED)
    router.bind(f"tcp://{address}")
    log.info("serving Frigate on tcp://%s", address)
    server = FrigateServer(settings, parent, router)
    await asyncio.gather(server.serve(), server.drop_abandoned(monitor))


if __name__ == "__main__":
    run_as_child(serve, FrigateSettings)
