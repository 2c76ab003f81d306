"""Judges a client's frame by its header, before its body is in memory."""

import functools

from placerd.pipeline.engines.run_size import RunSize
from placerd.pipeline.model import picture_files, pictures
from placerd.pipeline.model.errors import InputError
from placerd.pipeline.model.graph import ModelGraph
from placerd.pipeline.protocol import wire_arrays
from placerd.pipeline.protocol.wire_arrays import PICTURE, Layout
from placerd.pipeline.runtime.context import WorkerContext

MAX_REMEMBERED_LAYOUTS = 64


class FrameScreen:
    def __init__(self, context: WorkerContext, graph: ModelGraph) -> None:
        self._context = context
        self._graph = graph
        self._picture = pictures.picture_input(graph)
        self._whole = RunSize(graph, (0, graph.block_count))
        # Most frames are laid out like the last.
        self._check = functools.lru_cache(MAX_REMEMBERED_LAYOUTS)(self._check_anew)

    def __call__(self, layout: Layout) -> int:
        """The memory that this node is sure to need for the frame's run. Raises InputError."""
        if self._picture and len(layout) == 1:
            name, type_name, shape = layout[0]
            if (name, type_name, len(shape)) == (PICTURE, "uint8", 1):
                return 0  # A file, whose own header is in the body.
        decoding_bytes = self._check(tuple(layout))
        if self._context.orders.leased:
            return 0  # A peer may have the memory that this node lacks.
        shapes = {name: shape for name, _, shape in layout}
        ample_bytes = self._context.memory.ample_bytes
        return max(decoding_bytes, self._whole.extra_bytes(shapes, ample_bytes=ample_bytes))

    def _check_anew(self, layout: Layout) -> int:
        """Returns the memory that preparing a picture takes."""
        tensors = wire_arrays.stand_ins(layout)
        if not pictures.is_picture(tensors):
            self._graph.check_inputs(tensors)
            return 0
        if self._picture is None:
            inputs = ", ".join(map(str, self._graph.inputs))
            raise InputError(f"got a picture, but the model expects {inputs}")
        return picture_files.decoding_bytes(tensors[PICTURE], at_least=self._picture.size)
