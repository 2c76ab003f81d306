"""The kind of layer that makes a classifier's scores, which their values cannot always tell."""

from typing import Literal

from onnx import GraphProto

LastLayer = Literal["probabilities", "linear", "unknown"]

_PROBABILITIES = {"Sigmoid", "Softmax", "QLinearSigmoid", "QLinearSoftmax"}
_LINEAR = {"Gemm", "MatMul", "Conv", "QGemm", "QLinearMatMul", "QLinearConv"}
_LINEAR |= {"MatMulInteger", "ConvInteger", "BatchNormalization", "LayerNormalization"}
# Probabilities that pass through these are still probabilities, and logits still logits.
_NEUTRAL = {"Identity", "Cast", "Reshape", "Flatten", "Squeeze", "Unsqueeze", "Transpose"}
_NEUTRAL |= {"Dropout", "Relu", "ReduceMean", "GlobalAveragePool", "AveragePool"}
_NEUTRAL |= {"QuantizeLinear", "DequantizeLinear", "Slice", "Gather"}
# A bias or a scale, which keeps logits logits but may make anything of probabilities.
_AFFINE = {"Add", "Mul", "Div", "QLinearAdd"}
_MAX_STEPS = 16


def last_layer(graph: GraphProto) -> LastLayer:
    """Follows the first output back to the layer that decides what its values are."""
    producers = {name: node for node in graph.node for name in node.output}
    weights = {tensor.name for tensor in graph.initializer}
    name, scaled = graph.output[0].name, False
    for _ in range(_MAX_STEPS):
        node = producers.get(name)
        if node is None or node.op_type in _LINEAR:
            return "linear"
        if node.op_type in _PROBABILITIES and not scaled:
            return "probabilities"
        computed = [name for name in node.input if name not in weights]
        if not computed or node.op_type not in _NEUTRAL | _AFFINE:
            break
        name, scaled = computed[0], scaled or node.op_type in _AFFINE
    return "unknown"
