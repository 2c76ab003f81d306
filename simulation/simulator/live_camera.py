"""Offers a running head frames at set times, as a camera does: late ones are dropped."""

import io
import math
import threading
import time
from collections import deque
from collections.abc import Iterator
from pathlib import Path
from typing import Any, Self

import numpy as np
from PIL import Image

from placerd.core.errors import PlacerdError
from placerd.pipeline.client import Client, Frame
from placerd.simulation.traces import Trace

PICTURE_SIZE = (1280, 720)
MAX_FPS = 10_000
FRAME_TIMEOUT_S = 60.0


class LiveCamera:
    """Sends one made-up frame again and again. Times are on the monotonic clock."""

    def __init__(self, socket_path: Path, model: str | None = None) -> None:
        self._client = Client(socket_path, timeout_s=FRAME_TIMEOUT_S, model=model)
        self._frame = made_up_frame(self._client.describe())
        self._changed = threading.Condition()
        self._due_s: deque[float] = deque()
        self._under_way_s: deque[float] = deque()
        self._latencies_s: dict[float, float] = {}
        """Of the delivered frames, by when each was due."""
        self._failure: PlacerdError | None = None
        self._closed = False
        self._thread = threading.Thread(target=self._run, name="camera", daemon=True)

    def __enter__(self) -> Self:
        self._thread.start()
        return self

    def __exit__(self, *_: object) -> None:
        with self._changed:
            self._closed = True
            self._changed.notify_all()
        self._client.close()
        self._thread.join()

    def offer(self, times_s: list[float]) -> None:
        """Replace the frames that are still to come."""
        with self._changed:
            self._due_s = deque(times_s)
            self._changed.notify_all()

    def finish(self) -> dict[float, float]:
        """Wait for the last frame. Returns the latencies of those delivered, by their times."""
        with self._changed:
            self._changed.wait_for(lambda: self._failure or not (self._due_s or self._under_way_s))
            if self._failure:
                raise PlacerdError(f"a made-up frame got no result: {self._failure}")
            latencies_s, self._latencies_s = self._latencies_s, {}
        return latencies_s

    def flat_out_fps(self, duration_s: float) -> float:
        """The rate at which frames are delivered while there is always another."""
        ends_s = time.monotonic() + duration_s
        frames = iter(lambda: self._frame if time.monotonic() < ends_s else None, None)
        started_s = time.monotonic()
        count = sum(1 for _ in self._client.stream(frames))
        return count / (time.monotonic() - started_s)

    def _run(self) -> None:
        try:
            for _ in self._client.stream(self._frames()):
                with self._changed:
                    due_s = self._under_way_s.popleft()
                    self._latencies_s[due_s] = time.monotonic() - due_s
                    self._changed.notify_all()
        except PlacerdError as error:
            with self._changed:
                self._failure = error
                self._changed.notify_all()

    def _frames(self) -> Iterator[Frame]:
        """The client asks for a frame only when the last one has started."""
        while self._take_newest():
            yield self._frame

    def _take_newest(self) -> bool:
        with self._changed:
            while not self._closed:
                now_s = time.monotonic()
                if self._due_s and self._due_s[0] <= now_s:
                    while self._due_s and self._due_s[0] <= now_s:
                        newest_s = self._due_s.popleft()
                    self._under_way_s.append(newest_s)
                    return True
                self._changed.wait(self._due_s[0] - now_s if self._due_s else None)
            return False


def arrival_times_s(load: Trace, start_s: float, duration_s: float) -> list[float]:
    """Counted from `start_s`. Parts of frames add up from the load's own start, so none is lost."""
    times_s: list[float] = []
    elapsed_s, frames = 0.0, 0.5 + (start_s * load.mean(0.0, start_s) if start_s > 0 else 0.0)
    for held_s, fps in load.pieces(start_s, duration_s):
        if fps > MAX_FPS:
            raise PlacerdError(
                f"the load reaches {fps:.0f} frames/s, and at most {MAX_FPS} can be offered; "
                "scale it with --load-peak"
            )
        numbers = range(math.floor(frames) + 1, math.floor(frames + fps * held_s) + 1)
        times_s += [elapsed_s + (number - frames) / fps for number in numbers]
        elapsed_s, frames = elapsed_s + held_s, frames + fps * held_s
    return times_s


def made_up_frame(description: dict[str, Any]) -> Frame:
    """A camera's JPEG for a model that takes pictures, and otherwise its tensors."""
    rng = np.random.default_rng(0)
    if description["picture_size"]:
        # Patches with a little grain compress about as a photograph does.
        patches = Image.fromarray(rng.integers(0, 230, (27, 48, 3), np.uint8)).resize(PICTURE_SIZE)
        grain = rng.integers(0, 12, (*reversed(PICTURE_SIZE), 1), np.uint8)
        file = io.BytesIO()
        Image.fromarray(np.asarray(patches) + grain).save(file, "JPEG", quality=85)
        return file.getvalue()
    tensors = {}
    for each in description["inputs"]:
        shape = [size or 1 for size in each["shape"] or ()]
        # 1 is valid as a token, a mask, a count and a size.
        values = rng.standard_normal(shape) if "float" in each["dtype"] else np.ones(shape)
        tensors[each["name"]] = np.asarray(values, each["dtype"])
    return tensors
