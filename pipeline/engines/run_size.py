"""How much memory a stage takes to run, for frames of any size that its model allows."""

import functools
import math
from collections.abc import Mapping, Sequence

from onnx import ModelProto

from placerd.core.plan import Span
from placerd.pipeline.model.cuts_shapes import Sizes
from placerd.pipeline.model.graph import ModelGraph
from placerd.pipeline.model.graph_walk import reads

Shapes = Mapping[str, Sequence[int]]

# Beside the tensors that the graph needs at once, ONNX Runtime holds reordered copies and scratch.
ENGINE_OVERHEAD_RATIO = 1.5
MAX_REMEMBERED_SHAPES = 64


class RunSize:
    """Estimates for one stage. The usual frame is the one that the model was timed with."""

    def __init__(self, graph: ModelGraph, span: Span) -> None:
        self._model = graph.extract(span)
        given, made = (graph.package.cuts[split] for split in span)
        self.is_open = any(spec.shape is None or None in spec.shape for spec in graph.inputs)
        """Whether frames may differ in size."""
        self.output_bytes = sum(graph.sizes.bytes(name) for name in made if name not in given)
        """For the usual frame."""
        self._usual_elements = {
            value.name: max(1, graph.sizes.elements.get(value.name, 1))
            for value in self._model.graph.input
        }
        self.usual_peak_bytes = max(1, _peak_bytes(self._model, graph.sizes))
        self._inferred_bytes = functools.lru_cache(MAX_REMEMBERED_SHAPES)(self._infer_bytes)

    def growth(self, shapes: Shapes) -> float:
        """How many times larger than usual the most enlarged input is; at least 1."""
        if not self.is_open:
            return 1.0
        usual = self._usual_elements.items()
        return max([1.0, *(math.prod(_filled(shapes.get(name, ()))) / n for name, n in usual)])

    def extra_bytes(self, shapes: Shapes, *, ample_bytes: int) -> int:
        """What a run takes beyond its inputs and what the plan has set aside for the stage.

        Working that out is slow, so a quick upper bound is given if it is below `ample_bytes`.
        """
        growth = self.growth(shapes)
        if growth == 1:
            return self.output_bytes
        # Attention grows with the square of its input, and nothing common grows faster.
        bound_bytes = int(self.usual_peak_bytes * growth**2)
        if bound_bytes < ample_bytes:
            return bound_bytes
        filled = tuple((name, _filled(shapes.get(name, ()))) for name in self._usual_elements)
        return self._inferred_bytes(filled) or int(self.usual_peak_bytes * growth)

    def _infer_bytes(self, shapes: tuple[tuple[str, tuple[int, ...]], ...]) -> int | None:
        try:
            return _peak_bytes(self._model, Sizes(self._model, dict(shapes)))
        except Exception:  # ONNX has errors of many kinds for sizes that do not go together.
            return None


def _filled(shape: Sequence[int]) -> tuple[int, ...]:
    """An empty input can still have a long side, from which the model makes large tensors."""
    return tuple(size or 1 for size in shape)


def _peak_bytes(model: ModelProto, sizes: Sizes) -> int:
    """The most that the results of operators take at any one time."""
    nodes, outputs = model.graph.node, {value.name for value in model.graph.output}
    last_reader = {name: index for index, node in enumerate(nodes) for name in reads(node)}
    live: dict[str, int] = {}
    peak_bytes = 0
    for index, node in enumerate(nodes):
        live |= {name: sizes.bytes(name) for name in node.output}
        peak_bytes = max(peak_bytes, sum(live.values()))
        live = {
            n: size for n, size in live.items() if n in outputs or last_reader.get(n, 0) > index
        }
    return int(ENGINE_OVERHEAD_RATIO * peak_bytes)
