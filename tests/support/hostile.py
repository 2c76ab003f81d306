"""Models that a frame can make run for ever or fill the memory, and clients that misbehave."""

import io
import json
import socket

import numpy as np
from onnx import TensorProto, helper
from PIL import Image

from placerd.pipeline.protocol import wire, wire_arrays
from tests.support.models import Builder, floats, integers

ENDLESS = 1 << 62


def looping(path, *, count=None, hoarding=False):
    """`output` is `input` [4] plus one, `count` times. Unless given, that is an input too.

    `hoarding` also keeps 64 KiB from each turn.
    """
    body = Builder(prefix="body")
    going = [helper.make_tensor_value_info(name, TensorProto.BOOL, []) for name in ("go", "on")]
    body.Identity("go", name="on")
    results = [going[1], floats(body.Add("sum", body.constant(1)), [4])]
    if hoarding:
        results.append(floats(body.Tile("sum", body.constant([4096], np.int64)), [16384]))
    graph = body.graph([integers("turn", []), going[0], floats("sum", [4])], results)
    b = Builder()
    operands = [b.constant(count, np.int64) if count else "count", b.constant(True, bool), "input"]
    names = ["output", "hoard"][: 1 + hoarding]
    b.nodes.append(helper.make_node("Loop", operands, names, body=graph))
    inputs = [floats("input", [4])] + ([] if count else [integers("count", [])])
    return b.save(path, inputs, list(map(floats, names)))


def loop_frame(count):
    return {"input": np.zeros(4, np.float32), "count": np.array(count, np.int64)}


def one_slow_operator(path):
    """`input` [1, 1, any, any]. At 2000 × 2000, its only operator takes minutes."""
    b = Builder()
    b.MaxPool("input", kernel_shape=[220, 220], name="output")
    return b.save(path, [floats("input", [1, 1, "height", "width"])], [floats("output")])


def square_frame(side):
    return {"input": np.ones((1, 1, side, side), np.float32)}


def amplifying(path, *, output_mib):
    """`output` is the one float in `input`, repeated."""
    b = Builder()
    b.Expand("input", b.constant([output_mib << 18], np.int64), name="output")
    return b.save(path, [floats("input", [1])], [floats("output", [output_mib << 18])])


def one_float(value):
    return {"input": np.full(1, value, np.float32)}


def flat_png(width, height, mode="RGBA"):
    """A small file that is large once decoded."""
    file = io.BytesIO()
    Image.new(mode, (width, height), "teal").save(file, "PNG", compress_level=3)
    return file.getvalue()


class RawClient(socket.socket):
    """Speaks the wire directly, so that it can stop at any point."""

    def __init__(self, path):
        super().__init__(socket.AF_UNIX)
        self.settimeout(60)
        self.connect(path)
        self._inbox = wire.Inbox()

    def announce(self, layout, body_bytes):
        """Send a frame's header, and none of its body."""
        header = json.dumps({"type": "frame", "id": 0, "arrays": layout}).encode()
        self.sendall(wire.PREFIX.pack(wire.MAGIC, wire.VERSION, len(header), body_bytes) + header)

    def submit(self, frame):
        layout, buffers = wire_arrays.pack(frame)
        self.announce(layout, wire.size_of(buffers))
        self.sendall(b"".join(buffers))

    def next_header(self, *types):
        """Of the next message that is of one of these types."""
        while (header := json.loads(self._inbox.read(self).header))["type"] not in types:
            pass
        return header
