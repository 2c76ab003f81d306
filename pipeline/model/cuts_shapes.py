"""The types and sizes of a model's inner tensors, as far as the file alone tells them."""

import math
from collections.abc import Mapping

from onnx import ModelProto, TensorProto, TypeProto, helper, shape_inference

from placerd.pipeline.model.graph_walk import reads, tensor_bytes, weight_names
from placerd.pipeline.protocol.codecs import DTYPES

Shape = tuple[int | None, ...]
"""None stands for a size that each frame chooses."""

USUAL_PICTURE_SIZE = 224
USUAL_SEQUENCE_LENGTH = 64

# ONNX Runtime's own operators that yield one tensor, of their first input's type.
_TYPE_KEEPING = {
    *("Gelu", "BiasGelu", "FastGelu", "QuickGelu", "RotaryEmbedding", "GroupNorm"),
    *("FusedConv", "FusedGemm", "FusedMatMul", "MatMulNBits", "DynamicQuantizeMatMul"),
    *("Attention", "MultiHeadAttention", "SkipLayerNormalization"),
}
_SENDABLE = {
    code: dtype.name
    for code in TensorProto.DataType.values()
    if code and (dtype := helper.tensor_dtype_to_np_dtype(code)).name in DTYPES
}


def dtype_of(value: TypeProto) -> str | None:
    """NumPy's name for it. None for what cannot travel: strings, sequences, maps and so on."""
    return _SENDABLE.get(value.tensor_type.elem_type)


def shape_of(value: TypeProto) -> Shape | None:
    """None if not even the number of dimensions is known."""
    if not value.tensor_type.HasField("shape"):
        return None
    return tuple(d.dim_value if d.dim_value > 0 else None for d in value.tensor_type.shape.dim)


def usual_shape(shape: Shape | None) -> tuple[int, ...]:
    """A guess at the open sizes: one frame, and a common picture size or sequence length."""
    if shape is None:
        return (1,)
    guesses = [1] + [USUAL_SEQUENCE_LENGTH] * len(shape)
    if len(shape) == 4:
        size = USUAL_PICTURE_SIZE
        guesses = [1, size, size, 3] if shape[3] in (1, 3) else [1, 3, size, size]
    return tuple(size or guess for size, guess in zip(shape, guesses, strict=False))


def infer_types(
    model: ModelProto, input_shapes: Mapping[str, Shape] | None = None
) -> dict[str, TypeProto]:
    """Worked out from the inputs, since the shapes noted in edited files are often stale."""
    bare = ModelProto()
    bare.CopyFrom(model)
    graph = bare.graph
    # A note on a weight would take the place of the weight's own shape.
    weights = weight_names(graph)
    notes = [value for value in graph.value_info if value.name not in weights]
    del graph.value_info[:]
    graph.value_info.extend(notes)
    _note_quantised_types(bare)
    for value in (*graph.value_info, *graph.output):
        if value.type.HasField("tensor_type"):
            value.type.tensor_type.ClearField("shape")
    for value in graph.input:
        if input_shapes:
            kind = value.type.tensor_type.elem_type
            value.type.CopyFrom(helper.make_tensor_type_proto(kind, input_shapes[value.name]))
        for dimension in value.type.tensor_type.shape.dim:
            # Some exporters write an open size as -1.
            if dimension.HasField("dim_value") and dimension.dim_value <= 0:
                dimension.Clear()
    _stand_in_for_runtime_operators(bare)
    graph = shape_inference.infer_shapes(bare, data_prop=True).graph
    return {value.name: value.type for value in (*graph.value_info, *graph.output, *graph.input)}


def _note_quantised_types(model: ModelProto) -> None:
    """ONNX does not know ONNX Runtime's QLinear operators. Each yields its zero point's type."""
    weights = {tensor.name: tensor.data_type for tensor in model.graph.initializer}
    for node in model.graph.node:
        if node.domain == "com.microsoft" and node.op_type.startswith("QLinear"):
            zero_point = node.input[1 if node.op_type == "QLinearConcat" else -1]
            if zero_point in weights:
                value = helper.make_tensor_value_info(node.output[0], weights[zero_point], None)
                model.graph.value_info.append(value)


def _stand_in_for_runtime_operators(model: ModelProto) -> None:
    """To ONNX, a Reshape to an unknown shape says as much as is known of them: the type."""
    unknown = helper.make_tensor_value_info("placerd/unknown shape", TensorProto.INT64, None)
    for node in model.graph.node:
        known = node.domain == "com.microsoft" and node.op_type in _TYPE_KEEPING
        if known and not any(node.output[1:]):
            node.CopyFrom(
                helper.make_node("Reshape", [node.input[0], unknown.name], node.output[:1])
            )
    model.graph.input.append(unknown)


class Sizes:
    """Estimates for one frame, of the usual size unless another is given."""

    def __init__(self, model: ModelProto, input_shapes: Mapping[str, Shape] | None = None) -> None:
        usual = {value.name: usual_shape(shape_of(value.type)) for value in model.graph.input}
        types = infer_types(model, input_shapes or usual)
        self.shapes = {name: shape_of(value) for name, value in types.items()}
        self.shapes |= {tensor.name: tuple(tensor.dims) for tensor in model.graph.initializer}
        self.weight_bytes = {t.name: tensor_bytes(t) for t in model.graph.initializer}
        self.elements = {value.name: self._count(value.name, 1) for value in model.graph.input}
        for node in model.graph.node:
            # Where inference gives up, take a result to be as large as the largest operand.
            largest = max((self.elements.get(name, 1) for name in reads(node)), default=1)
            self.elements |= {name: self._count(name, largest) for name in node.output}
        self._item_bytes = {
            name: helper.tensor_dtype_to_np_dtype(value.tensor_type.elem_type).itemsize
            for name, value in types.items()
            if dtype_of(value)
        }

    def bytes(self, name: str) -> int:
        return self.elements.get(name, 0) * self._item_bytes.get(name, 4)

    def known_shape(self, name: str) -> tuple[int, ...] | None:
        shape = self.shapes.get(name)
        return None if shape is None or None in shape else tuple(filter(None, shape))

    def _count(self, name: str, otherwise: int) -> int:
        shape = self.known_shape(name)
        return otherwise if shape is None else math.prod(shape)
