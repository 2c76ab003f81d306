"""Finds out which of the configured ONNX Runtime providers work on this machine."""

import contextlib
import functools
import logging
import re
import sys
from collections.abc import Sequence

import numpy as np
import onnxruntime
from onnx import TensorProto, helper

log = logging.getLogger(__name__)

CPU = "CPUExecutionProvider"
CUDA = "CUDAExecutionProvider"
CPU_ONLY = (CPU,)
_FATAL_ONLY = 4

# By default CUDA multiplies float32 as TF32, and results would depend on which node ran a frame.
_OPTIONS = {CUDA: {"use_tf32": "0"}}
_ADVICE = {CUDA: "It needs an NVIDIA driver, access to the GPU, and onnxruntime-gpu[cuda,cudnn]"}


@functools.cache
def usable_providers(wanted: tuple[str, ...]) -> tuple[str, ...]:
    """Those that can run a model here. A missing accelerator is no reason to stop."""
    if CUDA in wanted:
        # The linker does not look where pip puts CUDA. Complaints must stay out of --json.
        with contextlib.redirect_stdout(sys.stderr):
            onnxruntime.preload_dlls()
    obstacles = {name: _obstacle(name) for name in wanted if name != CPU}
    usable = tuple(name for name in wanted if not obstacles.get(name)) or CPU_ONLY
    for name, obstacle in obstacles.items():
        if obstacle:
            advice = _ADVICE.get(name, "Check pipeline.providers")
            log.warning("cannot use %s, so using %s: %s. %s.", name, usable[0], obstacle, advice)
    return usable


def open_session(
    model: bytes, options: onnxruntime.SessionOptions, providers: Sequence[str]
) -> onnxruntime.InferenceSession:
    # Failures come back as exceptions; the log would repeat them for every frame.
    options.log_severity_level = _FATAL_ONLY
    configured = [(name, _OPTIONS.get(name, {})) for name in providers]
    return onnxruntime.InferenceSession(model, options, configured, enable_fallback=False)


def _obstacle(name: str) -> str | None:
    """ONNX Runtime lists the providers that it was built with, whether or not they can start."""
    available = onnxruntime.get_available_providers()
    if name not in available:
        return f"this ONNX Runtime has only {', '.join(available)}"
    options = onnxruntime.SessionOptions()
    options.intra_op_num_threads = 1
    try:
        session = open_session(convolution(), options, [name])
        if name not in session.get_providers():
            return "ONNX Runtime could not load it"
        session.run(None, {"x": np.ones((1, 1, 4, 4), np.float32)})
    except Exception as error:
        # CUDA's own few words come amid several lines of C++ signatures.
        cause = re.search(r"CU\w+ failure \d+: [^;]+", str(error))
        return " ".join((cause[0] if cause else str(error)).split())
    return None


def convolution() -> bytes:
    """Sums each 3×3 of a 4×4. It needs cuDNN, which is not loaded until a layer asks for it."""
    graph = helper.make_graph(
        [helper.make_node("Conv", ["x", "weight"], ["y"])],
        "probe",
        [helper.make_tensor_value_info("x", TensorProto.FLOAT, (1, 1, 4, 4))],
        [helper.make_tensor_value_info("y", TensorProto.FLOAT, (1, 1, 2, 2))],
        [helper.make_tensor("weight", TensorProto.FLOAT, (1, 1, 3, 3), [1.0] * 9)],
    )
    model = helper.make_model(graph, opset_imports=[helper.make_opsetid("", 17)], ir_version=8)
    return bytes(model.SerializeToString())
