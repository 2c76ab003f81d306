"""Writes a model in int8, with ONNX Runtime's quantiser.

A layer is a convolution or a matrix product with weights. The last layers, and all that follows
them, stay in float: a detector's boxes and scores share one tensor there, which 256 levels ruin.
"""

import collections
import functools
import itertools
import logging
import math
import platform
from collections.abc import Callable, Iterator, Mapping, Sequence
from pathlib import Path

import numpy as np
import onnx
import onnxruntime
from onnx import ModelProto, NodeProto, TensorProto, helper, numpy_helper, version_converter
from onnxruntime import quantization

from placerd.pipeline.model.cuts import multiplications
from placerd.pipeline.model.cuts_shapes import Sizes
from placerd.pipeline.model.errors import ModelError
from placerd.pipeline.model.graph_walk import Dataflow, nested
from placerd.pipeline.protocol.codecs import Array, Tensors
from placerd.pipeline.quantizing.rounding import Rounder

# The first with a scale for each channel.
MIN_OPSET = 13
# YOLOv8's decoding has a convolution with 16 fixed weights, which is no layer of the network.
MIN_LAYER_WEIGHTS = 65

_LAYERS = ("Conv", "Gemm", "MatMul")
# These have integer kernels, or only move values. Softmax and norms lose too much.
_QUANTIZED = [
    *(*_LAYERS, "Add", "Mul", "Relu", "Clip", "LeakyRelu", "Sigmoid", "MaxPool", "AveragePool"),
    *("GlobalAveragePool", "Concat", "Split", "Resize", "Reshape", "Transpose"),
]


class Converter:
    """Does once what all the int8 versions of a model have in common."""

    def __init__(
        self,
        path: Path,
        input_shapes: Mapping[str, Sequence[int]],
        calibration: Callable[[], Iterator[Tensors]],
        scratch: Path,
    ) -> None:
        original = onnx.load(path, format="protobuf")
        if any("Quantize" in node.op_type for node in original.graph.node):
            raise ModelError("it is already quantised")
        self._notes = {note.key: note.value for note in original.metadata_props}
        self._model = _folded(original, scratch / "folded.onnx")
        self._calibration = calibration
        self._nodes = list(self._model.graph.node)
        for index, node in enumerate(self._nodes):
            # Nodes are left in float by name, and ONNX lets names be empty or the same.
            node.name = f"{index}:{node.name or node.op_type}"
        self._weights = {tensor.name: tensor for tensor in self._model.graph.initializer}
        self._last = self._last_nodes()
        self._layers = [
            index
            for index, node in enumerate(self._nodes)
            if self._is_layer(node) and index not in self._last
        ]
        if not self._layers:
            raise ModelError("it has no float32 convolutions or matrix products before its last")
        sizes = Sizes(self._model, {name: tuple(shape) for name, shape in input_shapes.items()})
        self._work = [multiplications(self._nodes[index], sizes) for index in self._layers]
        self._rounded = self._rounded_weights()

    def write(self, path: Path, *, float_share: float) -> float:
        """The first layers stay in float too, until they make up that share of the arithmetic.

        Returns the share that they do make up.
        """
        before = [0, *itertools.accumulate(self._work[:-1])]
        shares = [work / sum(self._work) for work in before]
        skipped = min(sum(share < float_share for share in shares), len(shares) - 1)
        in_float = self._last.union(range(self._layers[skipped] if skipped else 0))
        model = ModelProto()
        model.CopyFrom(self._model)
        used = {self._nodes[index].input[1] for index in self._layers[skipped:]}
        for tensor in model.graph.initializer:
            if tensor.name in used and tensor.name in self._rounded:
                tensor.CopyFrom(numpy_helper.from_array(self._rounded[tensor.name], tensor.name))
        onnx.save(model, path)
        _quantize(path, self._calibration(), [self._nodes[index].name for index in in_float])
        model = onnx.load(path)
        helper.set_model_props(model, self._notes)
        _drop_unused_opsets(model)
        onnx.save(model, path)
        return shares[skipped]

    def _is_layer(self, node: NodeProto) -> bool:
        weights = self._weights.get(node.input[1]) if node.op_type in _LAYERS else None
        is_float = weights is not None and weights.data_type == TensorProto.FLOAT
        return bool(weights and is_float and math.prod(weights.dims) >= MIN_LAYER_WEIGHTS)

    def _last_nodes(self) -> set[int]:
        """Those from which an output is reached without passing through a layer."""
        flow = Dataflow(self._model.graph)
        ends = [node for node in self._nodes if self._is_layer(node) or node.op_type == "Shape"]
        last = flow.between(
            [name for node in ends for name in node.output],
            [output.name for output in self._model.graph.output],
        )
        read = {name for index in last for name in flow.reads[index]}
        read.update(output.name for output in self._model.graph.output)
        return {*last, *(flow.producers[name] for name in read if name in flow.producers)}

    def _rounded_weights(self) -> dict[str, Array]:
        """Of the two-dimensional convolutions. The quantiser rounds the others to the nearest."""
        uses = collections.Counter(name for node in self._nodes for name in node.input)
        layers = [
            node
            for node in (self._nodes[index] for index in self._layers)
            if len(self._weights[node.input[1]].dims) == 4
            and node.op_type == "Conv"
            and uses[node.input[1]] == 1
        ]
        rounders = [_rounder(node, self._weights[node.input[1]]) for node in layers]
        for tensors in self._tensors({node.input[0] for node in layers}):
            for node, rounder in zip(layers, rounders, strict=True):
                rounder.see(tensors[node.input[0]][0])
        max_level = 64 if saturates() else 127
        return {n.input[1]: r.rounded(max_level) for n, r in zip(layers, rounders, strict=True)}

    def _tensors(self, names: set[str]) -> Iterator[Tensors]:
        """What those tensors hold for each calibration picture."""
        model = ModelProto()
        model.CopyFrom(self._model)
        names = names - {value.name for value in (*model.graph.input, *model.graph.output)}
        model.graph.output.extend(map(helper.make_empty_tensor_value_info, names))
        session = _session(model)
        made = [output.name for output in model.graph.output]
        for inputs in self._calibration():
            yield inputs | dict(zip(made, session.run(made, inputs), strict=True))


class _Reader(quantization.CalibrationDataReader):  # type: ignore[misc]
    def __init__(self, inputs: Iterator[Tensors]) -> None:
        self._inputs = inputs

    def get_next(self) -> Tensors | None:
        return next(self._inputs, None)


def _quantize(path: Path, calibration: Iterator[Tensors], float_nodes: list[str]) -> None:
    # It would report each filter of zeros, on the root logger.
    logging.disable(logging.WARNING)
    try:
        quantization.quantize_static(
            path,
            path,
            _Reader(calibration),
            op_types_to_quantize=_QUANTIZED,
            nodes_to_exclude=float_nodes,
            per_channel=True,
            reduce_range=saturates(),
            activation_type=quantization.QuantType["QInt8" if prefers_signed() else "QUInt8"],
        )
    finally:
        logging.disable(logging.NOTSET)


def prefers_signed() -> bool:
    """ONNX Runtime's fastest kernels take signed activations on Arm, and unsigned ones on x86."""
    return platform.machine() != "x86_64"


@functools.cache
def saturates() -> bool:
    """Whether sums of two products are cut off at 16 bits here, as on an x86 without VNNI."""
    weights = numpy_helper.from_array(np.full((64, 16), 127, np.int8), "weights")
    graph = helper.make_graph(
        [helper.make_node("MatMulInteger", ["input", "weights"], ["sums"])],
        "probe",
        [helper.make_tensor_value_info("input", TensorProto.UINT8, (16, 64))],
        [helper.make_empty_tensor_value_info("sums")],
        [weights],
    )
    model = helper.make_model(graph, opset_imports=[helper.make_opsetid("", 13)], ir_version=8)
    (sums,) = _session(model).run(None, {"input": np.full((16, 64), 255, np.uint8)})
    return bool((sums != 64 * 255 * 127).any())


def _folded(model: ModelProto, scratch_file: Path) -> ModelProto:
    """With norms folded into their layers and constants worked out, in standard operators."""
    if any(not each.domain and each.version < MIN_OPSET for each in model.opset_import):
        model = version_converter.convert_version(model, MIN_OPSET)
    # Weights that are also listed as inputs could be replaced, so they would not be folded.
    weights = {tensor.name for tensor in model.graph.initializer}
    inputs = [value for value in model.graph.input if value.name not in weights]
    model.graph.ClearField("input")
    model.graph.input.extend(inputs)
    model.ir_version = max(model.ir_version, 7)
    _session(model, save_to=scratch_file)
    return onnx.load(scratch_file)


def _session(model: ModelProto, *, save_to: Path | None = None) -> onnxruntime.InferenceSession:
    options = onnxruntime.SessionOptions()
    options.log_severity_level = 3
    options.add_session_config_entry("session.intra_op.allow_spinning", "0")
    if save_to:
        options.graph_optimization_level = onnxruntime.GraphOptimizationLevel.ORT_ENABLE_BASIC
        options.optimized_model_filepath = str(save_to)
    return onnxruntime.InferenceSession(
        model.SerializeToString(), options, ["CPUExecutionProvider"]
    )


def _rounder(node: NodeProto, weights: TensorProto) -> Rounder:
    given = {each.name: helper.get_attribute_value(each) for each in node.attribute}
    dilations = tuple(given.get("dilations", (1, 1)))
    return Rounder(
        numpy_helper.to_array(weights), groups=given.get("group", 1), dilations=dilations
    )


def _drop_unused_opsets(model: ModelProto) -> None:
    """ONNX Runtime lists all that it knows, which another engine or an older release may refuse."""
    domains = {"", *(node.domain for node in nested(model, NodeProto))}
    used = [opset for opset in model.opset_import if opset.domain in domains]
    model.ClearField("opset_import")
    model.opset_import.extend(used)
