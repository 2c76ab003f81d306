"""Ways of walking an ONNX graph that take its control flow into account."""

import heapq
import math
from collections import defaultdict
from collections.abc import Iterable, Iterator
from typing import Any

from onnx import GraphProto, NodeProto, TensorProto, helper

from placerd.pipeline.model.errors import ModelError


def nested(message: Any, kind: type[Any]) -> Iterator[Any]:
    """Every message of one kind inside another, wherever the schema lets it hide."""
    for field in message.DESCRIPTOR.fields:
        if field.message_type is None or field.message_type.name == "ValueInfoProto":
            continue
        children = getattr(message, field.name)
        if hasattr(children, "DESCRIPTOR"):
            children = [children] if message.HasField(field.name) else []
        for child in children:
            if isinstance(child, kind):
                yield child
            yield from nested(child, kind)


def subgraphs(node: NodeProto) -> Iterator[GraphProto]:
    for attribute in node.attribute:
        yield from [attribute.g] if attribute.HasField("g") else attribute.graphs


def weight_names(graph: GraphProto) -> set[str]:
    sparse = {weight.values.name for weight in graph.sparse_initializer}
    return {weight.name for weight in graph.initializer} | sparse


def reads(node: NodeProto) -> list[str]:
    """A node's inputs, and the outer tensors that its branches or its loop body use."""
    names = list(node.input)
    for graph in subgraphs(node):
        inner = weight_names(graph) | {value.name for value in graph.input}
        inner.update(name for child in graph.node for name in child.output)
        used = [name for child in graph.node for name in reads(child)]
        used += [value.name for value in graph.output]
        names += [name for name in used if name not in inner]
    return [name for name in dict.fromkeys(names) if name]


def tensor_bytes(tensor: TensorProto) -> int:
    return math.prod(tensor.dims) * helper.tensor_dtype_to_np_dtype(tensor.data_type).itemsize


class Dataflow:
    """Which node makes each tensor, and which tensors each node reads."""

    def __init__(self, graph: GraphProto) -> None:
        self.nodes = list(graph.node)
        self.reads = [reads(node) for node in self.nodes]
        self.producers = {
            name: index for index, node in enumerate(self.nodes) for name in node.output if name
        }

    def between(self, given: Iterable[str], wanted: Iterable[str]) -> list[int]:
        """The nodes needed to get from some tensors to others, in the file's order."""
        seen = set(given)
        needed = set()
        waiting = list(wanted)
        while waiting:
            name = waiting.pop()
            if name not in seen and name in self.producers:
                seen.add(name)
                needed.add(self.producers[name])
                waiting += self.reads[self.producers[name]]
        return sorted(needed)

    def in_running_order(self, indices: list[int]) -> list[int]:
        """The file's own order, mended where a node stands before one that it depends on."""
        missing = {}
        followers = defaultdict(list)
        for index in indices:
            sources = {self.producers[name] for name in self.reads[index] if name in self.producers}
            missing[index] = len(sources)
            for source in sources:
                followers[source].append(index)
        ready = [index for index in indices if not missing[index]]
        order = []
        while ready:
            order.append(heapq.heappop(ready))
            for follower in followers[order[-1]]:
                missing[follower] -= 1
                if not missing[follower]:
                    heapq.heappush(ready, follower)
        if len(order) < len(indices):
            raise ModelError("its graph has a cycle")
        return order
