"""Keeps a quantised model in integer kernels on both sides of a cut, on x86.

There, ONNX Runtime has fast kernels only for unsigned activations, and converts each signed pair
of QuantizeLinear and DequantizeLinear by itself. A cut parts such a pair, and the layers next to it
would fall back to floats. So a stage makes the same conversion at its ends. The tensors that
travel stay signed, which is what Arm wants.
"""

import collections
import platform

import numpy as np
from onnx import GraphProto, TensorProto, numpy_helper

from placerd.pipeline.model.graph_walk import reads
from placerd.pipeline.protocol.codecs import Array


def make_ends_unsigned(stage: GraphProto, whole: GraphProto) -> set[str]:
    """Change `stage` in place, and return the tensors that must be flipped to and from it."""
    if platform.machine() != "x86_64":
        return set()
    ends = {value.name: value for value in (*stage.input, *stage.output)}
    zero_points = _signed_pairs(whole)
    flipped = ends.keys() & zero_points.keys()
    for name in flipped:
        ends[name].type.tensor_type.elem_type = TensorProto.UINT8
        unsigned = flip(numpy_helper.to_array(zero_points[name]))
        stage.initializer.append(numpy_helper.from_array(unsigned, f"{name}/unsigned_zero"))
        for node in stage.node:
            if name in (*node.input, *node.output):
                node.input[2] = f"{name}/unsigned_zero"
    return flipped


def flip(array: Array) -> Array:
    """The same quantised values, 128 up as uint8 or 128 down as int8."""
    other = np.uint8 if array.dtype == np.int8 else np.int8
    return np.asarray(array.view(np.uint8) ^ np.uint8(128)).view(other)


def _signed_pairs(graph: GraphProto) -> dict[str, TensorProto]:
    """The zero point of each signed tensor that is made, restored and used exactly once."""
    scalars = {
        t.name: t for t in graph.initializer if t.data_type == TensorProto.INT8 and not t.dims
    }
    if not scalars:
        return {}
    uses = collections.Counter(name for node in graph.node for name in reads(node))
    uses.update(value.name for value in graph.output)
    signed = [node for node in graph.node if len(node.input) == 3 and node.input[2] in scalars]
    made = {n.output[0]: n.input[2] for n in signed if n.op_type == "QuantizeLinear"}
    return {
        node.input[0]: scalars[node.input[2]]
        for node in signed
        if node.op_type == "DequantizeLinear"
        and made.get(node.input[0]) == node.input[2]
        and uses[node.input[0]] == uses[node.output[0]] == 1
    }
