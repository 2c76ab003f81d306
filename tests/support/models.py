"""Small seeded ONNX models. Each builder writes `path` and returns it."""

import itertools

import numpy as np
import onnx
import onnxruntime
from onnx import TensorProto, helper, numpy_helper

from placerd.pipeline.engines.stages import StageSession
from placerd.pipeline.model.store import ModelStore
from placerd.pipeline.protocol import codecs


class Builder:
    """Writes a graph one operator at a time: `b.Relu(b.conv("input", 3, 8))`."""

    def __init__(self, seed=0, prefix="t"):
        self.rng = np.random.default_rng(seed)
        self.nodes = []
        self.weights = []
        self._prefix = prefix

    def __getattr__(self, op_type):
        def add(*inputs, name=None, **attributes):
            output = name or f"{self._prefix}{len(self.nodes)}_{op_type}"
            self.nodes.append(helper.make_node(op_type, inputs, [output], **attributes))
            return output

        return add

    def constant(self, value, dtype=np.float32):
        name = f"{self._prefix}_weight{len(self.weights)}"
        self.weights.append(numpy_helper.from_array(np.asarray(value, dtype), name))
        return name

    def random(self, *shape, fan_in=2):
        return self.constant(self.rng.normal(0, (2 / fan_in) ** 0.5, shape))

    def conv(self, x, channels_in, channels_out, stride=1):
        weight = self.random(channels_out, channels_in, 3, 3, fan_in=9 * channels_in)
        return self.Conv(x, weight, kernel_shape=[3, 3], pads=[1] * 4, strides=[stride] * 2)

    def norm(self, x, channels):
        parameters = (self.constant(self.rng.uniform(0.5, 1, channels)) for _ in range(4))
        return self.BatchNormalization(x, *parameters)

    def dense(self, x, width_in, width_out, name=None):
        product = self.MatMul(x, self.random(width_in, width_out, fan_in=width_in))
        return self.Add(product, self.random(width_out, fan_in=200), name=name)

    def graph(self, inputs, outputs):
        return helper.make_graph(self.nodes, "model", inputs, outputs, self.weights)

    def save(self, path, inputs, outputs, *, opset=17):
        imports = [helper.make_opsetid("", opset)]
        model = helper.make_model(self.graph(inputs, outputs), opset_imports=imports, ir_version=9)
        onnx.save(model, path)
        return path


def floats(name, shape=None):
    return helper.make_tensor_value_info(name, TensorProto.FLOAT, shape)


def integers(name, shape=None):
    return helper.make_tensor_value_info(name, TensorProto.INT64, shape)


def tiny_cnn(path, *, seed=0, size=32, channels=16, layers=3, classes=10, batch=1, opset=17):
    """`input` [batch, 3, size, size] to `output` [batch, classes], in `layers` + 1 blocks."""
    b = Builder(seed)
    x = "input"
    for layer in range(layers):
        x = b.Relu(b.norm(b.conv(x, channels if layer else 3, channels), channels))
    weight, bias = b.random(channels, classes, fan_in=channels), b.random(classes)
    b.Gemm(b.Flatten(b.GlobalAveragePool(x)), weight, bias, name="output")
    inputs = [floats("input", [batch, 3, size, size])]
    return b.save(path, inputs, [floats("output", [batch, classes])], opset=opset)


def tiny_necked(path, *, seed=0):
    """Skip connections, inputs `input` and `offset`, and outputs `early` and `output`."""
    b = Builder(seed)
    fine = b.Relu(b.conv("input", 3, 8))
    fine = b.Relu(b.Add(fine, b.conv(b.Relu(b.conv(fine, 8, 8)), 8, 8)))
    coarse = b.Relu(b.conv(fine, 8, 16, stride=2))
    b.GlobalAveragePool(coarse, name="early")
    raised = b.Resize(b.Relu(b.conv(coarse, 16, 8)), "", b.constant([1, 1, 2, 2]))
    merged = b.Relu(b.conv(b.Concat(fine, raised, axis=1), 16, 8))
    b.Add(b.conv(merged, 8, 4), "offset", name="output")
    inputs = [floats("input", [1, 3, 16, 16]), floats("offset", [1, 4, 1, 1])]
    return b.save(path, inputs, [floats("early", [1, 16, 1, 1]), floats("output", [1, 4, 16, 16])])


def tiny_residual(path):
    """`input` [1, 3, 32, 32] to `output`, in 4 blocks. The input itself crosses cuts 1 and 2."""
    b, x = Builder(), "input"
    for _ in range(2):
        x = b.Relu(b.conv(x, 3, 3))
    x = b.Relu(b.Add("input", b.conv(x, 3, 3)))
    b.Relu(b.conv(x, 3, 3), name="output")
    return b.save(path, [floats("input", [1, 3, 32, 32])], [floats("output")])


def tiny_transformer(path, *, seed=0, layers=2, width=32):
    """int64 `tokens` (below 50) and `mask`, both [batch, sequence], to `output`."""
    b = Builder(seed)
    x = b.Gather(b.random(50, width), "tokens")
    hidden = b.Sub(b.constant(1), b.Cast("mask", to=TensorProto.FLOAT))
    bias = b.Unsqueeze(b.Mul(hidden, b.constant(-3e38)), b.constant([1], np.int64))
    for _ in range(layers):
        query, key, value = (b.dense(x, width, width) for _ in range(3))
        scores = b.Div(b.MatMul(query, b.Transpose(key, perm=[0, 2, 1])), b.constant(width**0.5))
        attended = b.MatMul(b.Softmax(b.Add(scores, bias), axis=-1), value)
        x = b.LayerNormalization(b.Add(x, attended), b.random(width))
        wide = b.Relu(b.dense(x, width, 4 * width))
        x = b.LayerNormalization(b.Add(x, b.dense(wide, 4 * width, width)), b.random(width))
    b.dense(x, width, 4, name="output")
    inputs = [integers(name, ["batch", "sequence"]) for name in ("tokens", "mask")]
    return b.save(path, inputs, [floats("output", ["batch", "sequence", 4])])


def tiny_branching(path, *, seed=0):
    """`input` [1, 32] to `output`, through an If whose branches read tensors from outside."""
    b = Builder(seed)
    first = b.Relu(b.dense("input", 32, 32))
    second = b.dense(first, 32, 32)
    branches = {}
    for branch, source in (("then_branch", first), ("else_branch", second)):
        inner = Builder(seed + len(branches) + 1, prefix=branch)
        output = inner.dense(inner.Relu(inner.dense(source, 32, 32)), 32, 32)
        branches[branch] = inner.graph([], [floats(output, [1, 32])])
    chosen = b.If(b.Greater(b.ReduceSum("input", keepdims=0), b.constant(0)), **branches)
    b.dense(chosen, 32, 4, name="output")
    return b.save(path, [floats("input", [1, 32])], [floats("output", [1, 4])])


def uncuttable(path):
    """`output` is twice `input`, a float32 vector of any length: one block."""
    b = Builder()
    b.Mul("input", b.constant(2), name="output")
    return b.save(path, [floats("input", ["length"])], [floats("output", ["length"])])


def random_frame(seed=0, *, size=32):
    """An input for `tiny_cnn`."""
    return {"input": np.random.default_rng(seed).normal(size=(1, 3, size, size)).astype(np.float32)}


def whole_model(path):
    """The file as plain ONNX Runtime runs it: a function from inputs to outputs."""
    options = onnxruntime.SessionOptions()
    options.intra_op_num_threads = 1
    options.log_severity_level = 3
    session = onnxruntime.InferenceSession(str(path), options, ["CPUExecutionProvider"])
    names = [output.name for output in session.get_outputs()]
    return lambda inputs: dict(zip(names, session.run(names, inputs), strict=True))


def assert_same_outputs(actual, expected, *, tolerance=1e-4):
    """Equal to within `tolerance` of each output's own size."""
    assert actual.keys() == expected.keys()
    for name, wanted in expected.items():
        assert (actual[name].dtype, actual[name].shape) == (wanted.dtype, wanted.shape)
        error = np.abs(actual[name].astype(np.float64) - wanted).max()
        assert error <= tolerance * np.abs(wanted).max(), f"{name} is off by {error}"


def open_graph(path, input_shapes=None):
    """The model as placerd sees it, stored beside its file."""
    store = ModelStore(path.parent / "store", 1 << 40)
    return store.open(store.add(path), input_shapes)


def assert_splits_everywhere(graph, frames, run_whole):
    """Two fused stages give the whole model's outputs at each cut, and so do single blocks."""
    expected = [run_whole(frame) for frame in frames]
    end = graph.block_count
    routes = [[0, split, end] for split in range(1, end)] + [[0, end], range(end + 1)]
    for route in routes:
        batch = frames
        for span in itertools.pairwise(route):
            stage = StageSession(graph, span)
            wires = [b"".join(codecs.encode(stage.run(tensors), "raw")) for tensors in batch]
            batch = [codecs.decode(wire, 1 << 32) for wire in wires]
        for actual, wanted in zip(batch, expected, strict=True):
            assert_same_outputs(actual, wanted)
