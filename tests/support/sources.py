"""A real source process that feeds a real worker, and files for it to read."""

import contextlib

import av
import numpy as np
from PIL import Image

from placerd.pipeline.protocol.description import TaskSettings
from placerd.pipeline.protocol.source_messages import (
    SourceEvent,
    SourceResult,
    SourceSettings,
)
from placerd.pipeline.protocol.source_progress import SourceProgress
from placerd.support.child import Child
from tests.support.models import Builder, floats
from tests.support.waiting import wait_for
from tests.support.workers import workers


class SourceRig:
    def __init__(self, worker, uri, **settings):
        self.events = []
        self.child = Child(
            "placerd.pipeline.source.source",
            settings=SourceSettings(uri=str(uri), socket_path=worker.socket_path, **settings),
            event_type=SourceEvent,
            on_event=self.events.append,
        )
        self.child.order(SourceProgress())

    def of(self, kind):
        return [event for event in list(self.events) if isinstance(event, kind)]

    def wait_for(self, kind, count=1, **options):
        wait_for(lambda: len(self.of(kind)) >= count, what=self.events, **options)
        return self.of(kind)

    def wait_for_results(self, count, **options):
        return self.wait_for(SourceResult, count, **options)


@contextlib.contextmanager
def source_on(worker, uri, **settings):
    wait_for(lambda: worker.profile, what="the profile", timeout_s=1200)
    rig = SourceRig(worker, uri, **settings)
    rig.child.start()
    try:
        yield rig
    finally:
        rig.child.stop()


@contextlib.contextmanager
def run_source(model, uri, **keys):
    """`keys` are those of the config's `source`."""
    task = {key: keys.pop(key) for key in TaskSettings.__struct_fields__ if key in keys}
    with workers() as start:
        worker = start("head", model=model, task=TaskSettings(**task))
        with source_on(worker, uri, **keys) as rig:
            yield rig


def write_video(file, colours, *, codec="libx264", size=(96, 64), rotation=0, **options):
    """A frame of each colour, 25 to the second, each of which can be decoded alone."""
    with av.open(file, "w", **options) as container:
        stream = container.add_stream(codec, rate=25, options={"g": "1"})
        stream.width, stream.height = size
        stream.pix_fmt = "yuvj420p" if codec == "mjpeg" else "yuv420p"
        if rotation:
            stream.set_display_rotation(rotation)
        for colour in colours:
            pixels = np.full((size[1], size[0], 3), colour, np.uint8)
            container.mux(stream.encode(av.VideoFrame.from_ndarray(pixels, format="rgb24")))
        container.mux(stream.encode())
    return file


RED, GREEN, BLUE = (255, 0, 0), (0, 255, 0), (0, 0, 255)


def colour_model(path):
    """Its classes are red, green and blue."""
    b = Builder()
    b.Flatten(b.GlobalAveragePool("input"), name="output")
    b.save(path, [floats("input", [1, 3, 16, 16])], [floats("output", [1, 3])])
    return path


def paint(path, colour):
    path.parent.mkdir(parents=True, exist_ok=True)
    Image.new("RGB", (40, 30), colour).save(path)
    return path
