"""Small models that give a fixed answer in any exporter's layout, and a way to read them."""

import numpy as np
import onnx
from onnx import helper, numpy_helper

from placerd.pipeline.describe import describe
from placerd.pipeline.protocol.description import TaskSettings
from placerd.pipeline.result_decoder import ResultDecoder
from tests.support import models

# A picture of 512×256 goes into the input at half its size, 32 pixels down.
INPUT, PICTURE = (256, 192), (512, 256)
NAMES = {0: "fox", 1: "hen", 2: "gate"}
THINGS = [
    {"class": 1, "label": "hen", "score": 0.8, "box": [40, 60, 200, 220]},
    {"class": 0, "label": "fox", "score": 0.5, "box": [300, 20, 480, 140]},
]
CELLS = np.array(
    [(x, y, s) for s in (8, 16, 32) for y in range(INPUT[1] // s) for x in range(INPUT[0] // s)]
)


def notes(task="detect", **more):
    """The metadata that Ultralytics writes."""
    return {"author": "Ultralytics", "task": task, "names": NAMES, "imgsz": [192, 256]} | more


def corners(thing, top=32):
    return np.divide(thing["box"], 2) + np.array([0, top, 0, top])


def centre_and_size(box):
    return np.r_[box[:2] + box[2:], 2 * (box[2:] - box[:2])] / 2


def by_class(top=32):
    """A row for each cell: centre, size and three scores. A weaker row repeats each thing."""
    rows = np.zeros((len(CELLS), 7))
    rows[:, :2], rows[:, 2:4], rows[:, 4:] = (CELLS[:, :2] + 0.5) * CELLS[:, 2:], 20, 2e-4
    for index, thing in enumerate(THINGS):
        for row, weakness in ((rows[100 + index], 0.1), (rows[900 + index], 0)):
            row[:4] = centre_and_size(corners(thing, top)) + 10 * weakness
            row[4 + thing["class"]] = thing["score"] - weakness
    return rows


def with_objectness(rows):
    best = rows[:, 4:].max(axis=1, keepdims=True)
    return np.hstack([rows[:, :4], best / 0.9, 0.9 * rows[:, 4:] / best])


def final(count, things=THINGS):
    """Corners, score and class, padded with zeros."""
    rows = np.zeros((count, 6))
    for row, thing in zip(rows, things, strict=False):
        row[:] = *corners(thing), thing["score"], thing["class"]
    return rows


def extended(rows, extras):
    return np.hstack([rows, np.tile(np.ravel(extras), (len(rows), 1))])


def save_model(path, outputs, metadata=None, *, shape=(1, 3, 192, 256), last="Identity", more=()):
    """`outputs` are arrays without their batch. `more` are further inputs."""
    named = outputs if isinstance(outputs, dict) else {f"out{i}": o for i, o in enumerate(outputs)}
    weights = [numpy_helper.from_array(np.float32(0), "zero")]
    nodes = [helper.make_node("ReduceMax", ["images"], ["peak"], keepdims=0)]
    nodes.append(helper.make_node("Mul", ["peak", "zero"], ["nothing"]))
    for name, value in named.items():
        weights.append(numpy_helper.from_array(np.float32(value)[None], f"{name}.value"))
        nodes.append(helper.make_node("Sum", ["nothing", f"{name}.value"], [f"{name}.sum"]))
        nodes.append(helper.make_node(last, [f"{name}.sum"], [name]))
    inputs = [helper.make_tensor_value_info("images", onnx.TensorProto.FLOAT, shape), *more]
    graph = helper.make_graph(nodes, "fixed", inputs, list(map(models.floats, named)), weights)
    model = helper.make_model(graph, opset_imports=[helper.make_opsetid("", 17)], ir_version=8)
    helper.set_model_props(model, {key: str(value) for key, value in (metadata or {}).items()})
    onnx.save(model, path)
    return path


def reader_for(graph, **keys):
    """As a source would make it, but with no worker between it and the model."""
    return ResultDecoder(describe(graph, TaskSettings(**keys)))


def filled(polygon, shape):
    """Which pixels have their centre inside the polygon, by the even-odd rule."""
    start = np.asarray(polygon, float).reshape(-1, 2)
    end = np.roll(start, -1, axis=0)
    inside = np.zeros(shape, bool)
    for row, y in zip(inside, np.arange(shape[0]) + 0.5, strict=True):
        crossing = (start[:, 1] <= y) != (end[:, 1] <= y)
        (x0, y0), (x1, y1) = start[crossing].T, end[crossing].T
        crossings = np.sort(x0 + (y - y0) * (x1 - x0) / (y1 - y0))
        row[:] = np.searchsorted(crossings, np.arange(shape[1]) + 0.5) % 2
    return inside
