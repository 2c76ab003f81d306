"""OpenVINO as an engine. One compiled model serves every slot, so its weights are held once."""

import ctypes
import functools
import importlib
import math
import mmap
import sys
import threading
from queue import LifoQueue
from typing import Any

import numpy as np
from onnx import GraphProto, ModelProto, TensorProto, helper

from placerd.pipeline.engines.providers import convolution
from placerd.pipeline.engines.run_watch import Run
from placerd.pipeline.model.errors import ModelError
from placerd.pipeline.model.store_package import Package
from placerd.pipeline.protocol.codecs import Array, Tensors
from placerd.pipeline.protocol.engine_setup import EngineSetup

# Two threads that convert an array at once, for the first time in a process, can deadlock in
# OpenVINO's bindings while one of them holds Python's lock.
_converting = threading.Lock()


@functools.cache
def runtime() -> Any:
    """The module `openvino`, without its model converter.

    Importing the converter reports to Intel, and writes an id into the home folder. OpenVINO does
    without the converter if that import fails, which None in `sys.modules` brings about.
    """
    modules: dict[str, Any] = sys.modules
    modules.setdefault("openvino.tools.ovc", None)
    return importlib.import_module("openvino")


def try_out() -> None:
    """Raises an error, or kills the process, if OpenVINO cannot compute on this CPU."""
    model = _core().read_model(convolution())
    compiled = _core().compile_model(model, "CPU", _properties(EngineSetup()))
    # Half precision would lose the 1.
    if compiled(np.full((1, 1, 4, 4), 4097, np.float32))[0].max() != 9 * 4097:
        raise ModelError("it gives a wrong sum")


class OpenVinoSession:
    def __init__(self, model: ModelProto, package: Package, setup: EngineSetup) -> None:
        self._inputs = [value.name for value in model.graph.input]
        self._output_count = len(model.graph.output)
        self._integer_ranges = _integer_ranges(model.graph)
        self._may_overflow = setup.compute_precision == "float16"
        # The compiled model points into this mapping.
        self._content = package.file.content
        compiled = _core().compile_model(_read(model, self._content), "CPU", _properties(setup))
        # The last used first, so that a light load keeps to one request's memory.
        self._idle_requests: LifoQueue[Any] = LifoQueue()
        for _ in range(setup.parallel_frames):
            self._idle_requests.put(compiled.create_infer_request())

    def run(self, inputs: Tensors, run: Run | None) -> list[Array]:
        for name, (lowest, highest) in self._integer_ranges.items():
            if ((inputs[name] < lowest) | (inputs[name] > highest)).any():
                raise ModelError(f"{name!r} has a value outside {lowest} to {highest}")
        # OpenVINO reads these in place, so they must live until it has finished.
        arrays = [np.require(inputs[name], requirements=["C", "A", "W"]) for name in self._inputs]
        request = self._idle_requests.get()
        try:
            if run:
                run.interrupt_with(request.cancel)
            outputs = self._infer(request, arrays)
        finally:
            if run:
                run.interrupt_with(None)  # Or it could end the request's next frame.
            self._idle_requests.put(request)
        if self._may_overflow and not all(np.isfinite(array).all() for array in outputs):
            raise ModelError("a value overflowed in half precision")
        return outputs

    def _infer(self, request: Any, arrays: list[Array]) -> list[Array]:
        with _converting:
            for index, array in enumerate(arrays):
                request.set_input_tensor(index, runtime().Tensor(array, shared_memory=True))
        # Not `infer`, which converts outside the lock, and with one slot cannot be cancelled.
        request.start_async()
        request.wait()
        with _converting:
            return [request.get_output_tensor(i).data.copy() for i in range(self._output_count)]


@functools.cache
def _core() -> Any:
    return runtime().Core()


def _properties(setup: EngineSetup) -> dict[str, object]:
    return {
        # Left alone, it computes in float16 on Arm and in bfloat16 on recent x86.
        "INFERENCE_PRECISION_HINT": "f16" if setup.compute_precision == "float16" else "f32",
        # This also keeps it from quantising the inputs of large layers as it runs.
        "EXECUTION_MODE_HINT": "ACCURACY",
        "NUM_STREAMS": setup.parallel_frames,
        "INFERENCE_NUM_THREADS": setup.parallel_frames * setup.threads,
        "ENABLE_HYPER_THREADING": True,
        # Decoding and other models share these cores, so the kernel must be free to move threads.
        "ENABLE_CPU_PINNING": False,
    }


def _integer_ranges(graph: GraphProto) -> dict[str, tuple[int, int]]:
    """By input, the values that OpenVINO gets right. For others it is wrong without an error.

    It computes integers in 32 bits, and gives zeros for an index beyond a table such as a model's
    vocabulary.
    """
    wide = (TensorProto.INT32, TensorProto.UINT32, TensorProto.INT64, TensorProto.UINT64)
    limits = {v.name: 1 << 31 for v in graph.input if v.type.tensor_type.elem_type in wide}
    tables = {tensor.name: tensor.dims for tensor in graph.initializer}
    for node in graph.node:
        if node.op_type == "Gather" and node.input[0] in tables and node.input[1] in limits:
            axis = next((each.i for each in node.attribute if each.name == "axis"), 0)
            limits[node.input[1]] = min(limits[node.input[1]], tables[node.input[0]][axis])
    return {name: (-limit, limit - 1) for name, limit in limits.items()}


def _read(model: ModelProto, content: mmap.mmap) -> Any:
    """OpenVINO's form of a model, whose weights stay in the stored file.

    It copies the weights of a model that it is given as bytes. So it reads a graph in which they
    are inputs, and those inputs are then replaced by constants that lie in the mapping.
    """
    graph = model.graph
    input_count = len(graph.input)
    weights = []
    for index, tensor in reversed(list(enumerate(graph.initializer))):
        if tensor.external_data:
            weights.append(_mapped(tensor, content))
            graph.input.append(
                helper.make_tensor_value_info(tensor.name, tensor.data_type, tensor.dims)
            )
            del graph.initializer[index]
    converted = _core().read_model(model.SerializeToString())
    for parameter, weight in zip(converted.get_parameters()[input_count:], weights, strict=True):
        with _converting:
            constant = runtime().op.Constant(weight, shared_memory=True)
        parameter.output(0).replace(constant.output(0))
        converted.remove_parameter(parameter)
    converted.validate_nodes_and_infer_types()
    return converted


def _mapped(tensor: TensorProto, content: mmap.mmap) -> Array:
    where = {entry.key: entry.value for entry in tensor.external_data}
    data = np.frombuffer(content, np.uint8, int(where["length"]), int(where["offset"]))
    dtype = helper.tensor_dtype_to_np_dtype(tensor.data_type)
    if dtype.kind not in "biuf" or data.size != dtype.itemsize * math.prod(tensor.dims):
        raise ModelError(f"the weight {tensor.name!r} is not an array of plain numbers")
    # OpenVINO shares only arrays that claim to be writable. It does not write to them.
    writable = (ctypes.c_char * data.size).from_address(data.ctypes.data)
    return np.frombuffer(memoryview(writable), dtype).reshape(tensor.dims)
