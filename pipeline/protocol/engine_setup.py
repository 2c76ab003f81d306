"""How a board runs a model: on which engine, and how many frames at once."""

from typing import Literal

from msgspec import Struct

EngineName = Literal["onnxruntime", "openvino"]
ComputePrecision = Literal["exact", "float16"]


class EngineSetup(Struct, frozen=True, kw_only=True):
    engine: EngineName = "onnxruntime"
    parallel_frames: int = 1
    """The number of slots. A slot computes one frame at a time."""
    threads: int = 1
    """For each frame, while every slot is busy."""
    lone_threads: int = 1
    """For a frame that has the board to itself."""
