"""What placerd asks of an engine, which is a library that computes ONNX models.

An engine builds an `EngineSession` from some blocks of a model. Names, types and layouts are ONNX's
at both ends, so neighbours in a route need not know each other's engines.
"""

import importlib.metadata
from typing import Protocol

from placerd.pipeline.engines.run_watch import Run
from placerd.pipeline.protocol.codecs import Array, Tensors
from placerd.pipeline.protocol.engine_setup import EngineName

TITLES: dict[EngineName, str] = {"onnxruntime": "ONNX Runtime", "openvino": "OpenVINO"}


class EngineSession(Protocol):
    def run(self, inputs: Tensors, run: Run | None) -> list[Array]:
        """The outputs in the graph's order, as arrays that no later run will change.

        There may be a call for each slot at once. The inputs are left as they are. If `run` is
        ended, this raises an error soon after.
        """


def openvino_version() -> str | None:
    """None if it is not installed. This does not load it, which could crash."""
    try:
        return importlib.metadata.version("openvino")
    except importlib.metadata.PackageNotFoundError:
        return None
