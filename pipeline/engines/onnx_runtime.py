"""The engine that is always there, and that every other one is checked against."""

from collections.abc import Sequence

import onnxruntime
from onnx import ModelProto

from placerd.pipeline.engines.providers import open_session, usable_providers
from placerd.pipeline.engines.run_watch import Run
from placerd.pipeline.engines.shared_session import SharedSession
from placerd.pipeline.engines.stages_int8 import flip, make_ends_unsigned
from placerd.pipeline.model.store_package import Package
from placerd.pipeline.protocol.codecs import Array, Tensors
from placerd.pipeline.protocol.engine_setup import EngineSetup


class OnnxRuntimeSession:
    def __init__(
        self,
        model: ModelProto,
        package: Package,
        setup: EngineSetup,
        *,
        providers: Sequence[str],
        use_arena: bool,
    ) -> None:
        self._flipped = make_ends_unsigned(model.graph, package.model.graph)
        self._outputs = [value.name for value in model.graph.output]
        options = _options(setup.lone_threads, package)
        options.enable_cpu_mem_arena = use_arena
        self._session = SharedSession(
            open_session(model.SerializeToString(), options, usable_providers(tuple(providers))),
            threads=setup.lone_threads,
            parallel_frames=setup.parallel_frames,
        )

    def run(self, inputs: Tensors, run: Run | None) -> list[Array]:
        options = onnxruntime.RunOptions()
        if run:
            run.interrupt_with(lambda: setattr(options, "terminate", True))
        if not self._flipped:
            return self._session.run(self._outputs, inputs, options)
        inputs = {name: self._flip(name, array) for name, array in inputs.items()}
        outputs = self._session.run(self._outputs, inputs, options)
        return list(map(self._flip, self._outputs, outputs))

    def _flip(self, name: str, array: Array) -> Array:
        return flip(array) if name in self._flipped else array


def _options(threads: int, package: Package) -> onnxruntime.SessionOptions:
    options = onnxruntime.SessionOptions()
    options.intra_op_num_threads = threads
    # Threads that spin between operators save a lone frame a wake-up at each. Between frames they
    # would only heat the board.
    options.add_session_config_entry("session.force_spinning_stop", "1")
    if package.file.is_at_path:
        # Mapping the weights from their file halves the memory that a build needs.
        key = "session.model_external_initializers_file_folder_path"
        options.add_session_config_entry(key, str(package.file.path.parent))
    else:
        options.add_external_initializers_from_files_in_memory(
            [package.file.path.name], [package.file.content], [len(package.file.content)]
        )
    return options
