"""A model as a row of blocks, any run of which can be taken out as a model of its own."""

import functools
from collections.abc import Mapping, Sequence
from dataclasses import dataclass

import numpy as np
from onnx import ModelProto, helper

from placerd.core.plan import Span
from placerd.pipeline.model.cuts import multiplications
from placerd.pipeline.model.cuts_shapes import Shape, Sizes, dtype_of, shape_of, usual_shape
from placerd.pipeline.model.errors import InputError, ModelError
from placerd.pipeline.model.graph_walk import Dataflow, tensor_bytes
from placerd.pipeline.model.metadata import read_metadata
from placerd.pipeline.model.store_package import Package
from placerd.pipeline.protocol.codecs import Tensors

# While it builds a session, ONNX Runtime holds the weights as read and as rearranged.
WEIGHT_COPIES = 2


@dataclass(frozen=True)
class TensorSpec:
    name: str
    dtype: str
    shape: Shape | None
    """None if the model leaves even the number of dimensions open."""

    def admits(self, shape: Sequence[int]) -> bool:
        if self.shape is None:
            return True
        pairs = zip(self.shape, shape, strict=False)
        return len(shape) == len(self.shape) and all(own in (None, size) for own, size in pairs)

    def __str__(self) -> str:
        if self.shape is None:
            return f"{self.name!r}: {self.dtype}"
        sizes = ", ".join("any" if size is None else str(size) for size in self.shape)
        return f"{self.name!r}: {self.dtype}[{sizes}]"


@dataclass(frozen=True)
class BlockEstimate:
    """What can be said of a block without running it."""

    memory_bytes: int
    """At its peak, which is while its session is being built."""
    work: int
    """Multiplications, and bytes of weights to fetch."""


class ModelGraph:
    """Holds the graph in memory and the weights on disk. Any thread may use it."""

    def __init__(
        self,
        package: Package,
        *,
        model_id: str,
        name: str,
        input_shapes: Mapping[str, Sequence[int]],
    ) -> None:
        self.model_id = model_id
        self.name = name
        self.package = package
        self.block_count = len(package.cuts) - 1
        self._flow = Dataflow(package.model.graph)
        self._values = {value.name: value for value in package.model.graph.value_info}
        self.inputs = self.crossing(0)
        self.outputs = self.crossing(self.block_count)
        self.metadata = read_metadata({p.key: p.value for p in package.model.metadata_props})
        self._check_shapes(input_shapes)
        input_shapes = {**self._exported_shapes(), **input_shapes}
        self.input_shapes = {
            spec.name: tuple(input_shapes.get(spec.name) or usual_shape(spec.shape))
            for spec in self.inputs
        }
        """The sizes at which the model is timed and pictures are fed. Frames may differ."""
        self.guessed_inputs = tuple(
            spec.name
            for spec in self.inputs
            if spec.name not in input_shapes and (spec.shape is None or None in spec.shape[1:])
        )
        """Those with an open size, other than the batch, that nobody has given."""

    def crossing(self, split: int) -> tuple[TensorSpec, ...]:
        """What block `split` and all later ones need from the earlier ones."""
        values = (self._values[name] for name in self.package.cuts[split])
        return tuple(TensorSpec(v.name, str(dtype_of(v.type)), shape_of(v.type)) for v in values)

    @functools.cached_property
    def first_split_past_inputs(self) -> int:
        """The first cut that no input crosses, or else the model's end."""
        inputs, *inner, _ = map(set, self.package.cuts)
        return 1 + sum(not inputs.isdisjoint(crossing) for crossing in inner)

    def check_inputs(self, tensors: Tensors) -> None:
        if tensors.keys() != {spec.name for spec in self.inputs} or not all(
            tensors[spec.name].dtype == np.dtype(spec.dtype)
            and spec.admits(tensors[spec.name].shape)
            for spec in self.inputs
        ):
            given = (TensorSpec(name, str(a.dtype), a.shape) for name, a in tensors.items())
            raise InputError(
                f"expected {', '.join(map(str, self.inputs))}, "
                f"but got {', '.join(map(str, given)) or 'nothing'}"
            )

    def extract(self, span: Span) -> ModelProto:
        """Some blocks as a model, without the tensors that only pass through them."""
        start, end = span
        if not 0 <= start < end <= self.block_count:
            raise ModelError(f"no blocks {start}:{end} in a model of {self.block_count} blocks")
        whole = self.package.model
        given = self.package.cuts[start]
        made = [name for name in dict.fromkeys(self.package.cuts[end]) if name not in given]
        # ONNX Runtime refuses a graph without outputs, even if all it does is pass things on.
        made = made or list(self.package.cuts[end])
        indices = self._flow.between(given, made)
        used = {name for index in indices for name in self._flow.reads[index]}.union(made)
        graph = helper.make_graph(
            nodes=[self._flow.nodes[index] for index in indices],
            name=f"blocks {start}:{end}",
            inputs=[self._values[name] for name in given if name in used],
            outputs=[
                helper.make_tensor_value_info(n, self._values[n].type.tensor_type.elem_type, None)
                for n in made
            ],
            initializer=[tensor for tensor in whole.graph.initializer if tensor.name in used],
            sparse_initializer=[t for t in whole.graph.sparse_initializer if t.values.name in used],
        )
        return ModelProto(
            graph=graph,
            ir_version=whole.ir_version,
            opset_import=whole.opset_import,
            functions=whole.functions,
        )

    def memory_bytes(self, span: Span) -> int:
        return sum(estimate.memory_bytes for estimate in self.estimates[span[0] : span[1]])

    @functools.cached_property
    def sizes(self) -> Sizes:
        return Sizes(self.package.model, self.input_shapes)

    @functools.cached_property
    def estimates(self) -> tuple[BlockEstimate, ...]:
        """By block."""
        return tuple(self._estimate(block) for block in range(self.block_count))

    def _estimate(self, block: int) -> BlockEstimate:
        graph = self.extract((block, block + 1)).graph
        weight_bytes = sum(map(tensor_bytes, graph.initializer))
        weight_bytes += sum(node.ByteSize() for node in graph.node)
        results = (self.sizes.bytes(name) for node in graph.node for name in node.output)
        arithmetic = sum(multiplications(node, self.sizes) for node in graph.node)
        return BlockEstimate(
            memory_bytes=WEIGHT_COPIES * weight_bytes + 2 * max(results, default=0),
            work=1 + arithmetic + weight_bytes,
        )

    def _exported_shapes(self) -> dict[str, tuple[int, ...]]:
        """The shape of a picture at the size that the metadata gives, if the input admits it."""
        if self.metadata.picture_size is None or len(self.inputs) != 1:
            return {}
        (spec,), (width, height) = self.inputs, self.metadata.picture_size
        usual = usual_shape(spec.shape) if spec.shape else (1, 3, height, width)
        if len(usual) != 4:
            return {}
        shape = (
            (usual[0], height, width, usual[3])
            if usual[3] in (1, 3)
            else (*usual[:2], height, width)
        )
        return {spec.name: shape} if spec.admits(shape) else {}

    def _check_shapes(self, input_shapes: Mapping[str, Sequence[int]]) -> None:
        specs = {spec.name: spec for spec in self.inputs}
        for name, shape in input_shapes.items():
            if name not in specs or not specs[name].admits(shape):
                raise ModelError(
                    f"the input shape {name!r}: {list(shape)} does not suit {self.name}, "
                    f"which takes {', '.join(map(str, self.inputs))}"
                )
