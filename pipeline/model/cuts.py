"""Finds the places where a model is worth cutting, from its content alone.

The nodes are taken in running order, so any place between two of them divides the model, and what
crosses it is every tensor made before it and read after it. An If or a Loop is a single node.
"""

import itertools
import math
from collections import defaultdict
from dataclasses import dataclass

from onnx import ModelProto, NodeProto, TypeProto

from placerd.pipeline.model.cuts_shapes import Sizes, dtype_of
from placerd.pipeline.model.graph_walk import Dataflow, subgraphs, weight_names

MAX_BLOCKS = 32

_CONVOLUTIONS = {"Conv", "ConvTranspose", "ConvInteger", "QLinearConv", "FusedConv", "DeformConv"}
_PRODUCTS = {"Gemm", "QGemm", "FusedGemm", "Einsum", "LSTM", "GRU", "RNN"}
# ONNX Runtime folds these into the node that feeds them...
_FOLDED_BACKWARDS = {
    *("BatchNormalization", "Add", "Mul", "Div", "QuantizeLinear"),
    *("Relu", "Clip", "LeakyRelu", "Sigmoid", "HardSigmoid", "HardSwish", "Tanh", "Gelu"),
}
# ...and these into the node that they feed.
_FOLDED_FORWARDS = {"Pad", "Transpose", "Softmax", "DynamicQuantizeLinear"}
_LARGE_TABLE_BYTES = 1 << 20


@dataclass(frozen=True)
class _Place:
    """A possible cut, just before the step of that number."""

    position: int
    tensors: tuple[str, ...]
    size_bytes: int


@dataclass(frozen=True)
class _Step:
    """A node that must run once for each frame, on one side of each cut."""

    node: NodeProto
    reads: frozenset[str]
    """Tensors that depend on the frame."""
    weight_bytes: int


def find_cuts(model: ModelProto, types: dict[str, TypeProto]) -> list[tuple[str, ...]]:
    """The tensors that cross each split: the model's inputs first and its outputs last."""
    sizes = Sizes(model)
    steps, results = _steps(model, sizes)
    inputs = tuple(value.name for value in model.graph.input)
    uncuttable = _inside_fusions(steps, results)
    places = [
        _Place(position, tensors, sum(map(sizes.bytes, tensors)))
        for position, tensors in enumerate(_crossings(steps, inputs, results))
        if tensors
        and uncuttable.isdisjoint(tensors)
        and all(name in types and dtype_of(types[name]) for name in tensors)
    ]
    places = _thin(_one_between_heavy_steps(places, steps), steps, sizes)
    outputs = tuple(value.name for value in model.graph.output)
    return [inputs, *(place.tensors for place in places), outputs]


def _steps(model: ModelProto, sizes: Sizes) -> tuple[list[_Step], set[str]]:
    """The steps, and the tensors from which the outputs come.

    Nodes that need only weights are not steps: each stage that wants one gets its own copy. The
    same goes for DequantizeLinear, which keeps it by the node that it feeds and makes the small,
    quantised tensor the one that travels.
    """
    flow = Dataflow(model.graph)
    origins = {name: frozenset[str]() for name in weight_names(model.graph)}
    weight_bytes = dict(sizes.weight_bytes)
    steps = []
    for node, names in zip(flow.nodes, flow.reads, strict=True):
        reads = frozenset[str]().union(*(origins.get(name, {name}) for name in names))
        weights = sum(weight_bytes.get(name, 0) for name in names)
        random = node.op_type.startswith(("Random", "Bernoulli", "Multinomial"))
        if random or any(subgraphs(node)) or (reads and node.op_type != "DequantizeLinear"):
            steps.append(_Step(node, reads, weights))
        else:
            origins |= dict.fromkeys(node.output, reads)
            weight_bytes |= dict.fromkeys(node.output, weights)
    results = {name for out in model.graph.output for name in origins.get(out.name, {out.name})}
    return steps, results


def _crossings(
    steps: list[_Step], inputs: tuple[str, ...], results: set[str]
) -> list[tuple[str, ...]]:
    """What is alive before each step."""
    last_read = {name: index for index, step in enumerate(steps) for name in step.reads}
    last_read |= dict.fromkeys(results, len(steps))
    alive = inputs
    crossings = []
    for index, step in enumerate(steps):
        alive = tuple(name for name in alive if last_read.get(name, -1) >= index)
        crossings.append(alive)
        alive += tuple(step.node.output)
    return crossings


def _inside_fusions(steps: list[_Step], results: set[str]) -> set[str]:
    """Tensors that ONNX Runtime never makes, because it merges the nodes on either side."""
    readers = defaultdict(list)
    for step in steps:
        for name in step.reads:
            readers[name].append(step.node.op_type)
    inside = set()
    for step in steps:
        kind = step.node.op_type
        absorbs = _multiplies(kind) or kind == "BatchNormalization"
        for name in set(step.node.output) - results:
            only_reader = readers[name][0] if len(readers[name]) == 1 else None
            if (
                only_reader == "QuantizeLinear"
                or (absorbs and only_reader in _FOLDED_BACKWARDS)
                or (kind in _FOLDED_FORWARDS and only_reader and _multiplies(only_reader))
            ):
                inside.add(name)
    return inside


def _multiplies(kind: str) -> bool:
    return kind in _CONVOLUTIONS or kind in _PRODUCTS or "MatMul" in kind or "Attention" in kind


def _is_heavy(step: _Step) -> bool:
    return (
        _multiplies(step.node.op_type)
        or step.weight_bytes >= _LARGE_TABLE_BYTES
        or any(subgraphs(step.node))
    )


def _cheapest(places: list[_Place]) -> _Place:
    """Of equals the latest, which leaves an activation or a norm with the layer before it."""
    return min(places, key=lambda place: (place.size_bytes, -place.position))


def _one_between_heavy_steps(places: list[_Place], steps: list[_Step]) -> list[_Place]:
    """Moving a cut past light nodes hardly shifts the load, so only the cheapest place counts."""
    heavy_before = [0, *itertools.accumulate(map(int, map(_is_heavy, steps)))]
    gaps = itertools.groupby(places, key=lambda place: heavy_before[place.position])
    return [_cheapest(list(gap)) for count, gap in gaps if 0 < count < heavy_before[-1]]


def _thin(places: list[_Place], steps: list[_Step], sizes: Sizes) -> list[_Place]:
    """Divide the model into equal stretches of arithmetic and weights; keep each one's cheapest."""
    if len(places) < MAX_BLOCKS:
        return places
    work = [0, *itertools.accumulate(multiplications(step.node, sizes) for step in steps)]
    weights = [0, *itertools.accumulate(step.weight_bytes for step in steps)]

    def stretch(place: _Place) -> int:
        done = 3 * work[place.position] / work[-1] + weights[place.position] / (weights[-1] or 1)
        return min(int(done / 4 * (MAX_BLOCKS - 1)), MAX_BLOCKS - 2)

    return [_cheapest(list(group)) for _, group in itertools.groupby(places, key=stretch)]


def multiplications(node: NodeProto, sizes: Sizes) -> int:
    """Roughly: the elements of the result, times the terms that each one sums."""
    terms = 1
    if _multiplies(node.op_type) and len(node.input) > 1:
        second = node.input[3 if node.op_type.startswith(("QLinear", "QGemm")) else 1]
        if node.op_type in _CONVOLUTIONS:
            terms = math.prod(size or 1 for size in (sizes.shapes.get(second) or ())[1:])
        else:
            operand = (sizes.shapes.get(second) or ())[-2:-1]
            terms = (sizes.shapes.get(node.input[0]) or (None,))[-1] or sum(filter(None, operand))
    return max(1, terms * sizes.elements.get(node.output[0], 1))
