"""Reads a user's ONNX file as a small, tidy graph plus views of its weights.

The weights stay on disk, so a board can import a model that is larger than its memory.
"""

import mmap
from collections.abc import Iterator
from pathlib import Path

import onnx
from onnx import GraphProto, ModelProto, TensorProto, inliner, numpy_helper, version_converter

from placerd.pipeline.model.errors import ModelError
from placerd.pipeline.model.graph_walk import Dataflow, nested, weight_names

# Smaller tensors stay in the graph, because shape inference reads their values.
MIN_DETACHED_BYTES = 1024
OLDEST_RUNNABLE_OPSET = 7
UPGRADED_OPSET = 13
# Before this, weights had to be listed as inputs, which a stage does not do.
OLDEST_IR_VERSION = 4

Weights = dict[str, memoryview]

_VARINT, _FIXED64, _LENGTH_DELIMITED, _FIXED32 = 0, 1, 2, 5


def read_onnx(path: Path) -> tuple[ModelProto, Weights]:
    """The model, whose large top-level weights are empty, and those weights' bytes by name."""
    try:
        model, weights = _parse(map_file(path))
        if not model.graph.output:
            raise ValueError("no graph")
    except OSError:
        raise
    except Exception as error:
        raise ModelError(f"it is not an ONNX model, or is cut short. {_advice(path)}") from error
    _detach_weights(model, weights, path.parent)
    model = _modernise(model)
    _tidy(model.graph)
    used = weight_names(model.graph)
    return model, {name: data for name, data in weights.items() if name in used}


def map_file(path: Path) -> memoryview:
    with path.open("rb") as file:
        return memoryview(mmap.mmap(file.fileno(), 0, prot=mmap.PROT_READ))


def _advice(path: Path) -> str:
    with path.open("rb") as file:
        start = file.read(64)
    if start.startswith(b"version https://git-lfs"):
        return "It is a Git LFS pointer: fetch the model with `git lfs pull`."
    if start.lstrip().startswith(b"<"):
        return "It looks like a web page: download the file itself."
    return "`placerd export` converts PyTorch models."


def _parse(content: memoryview) -> tuple[ModelProto, Weights]:
    """Like `onnx.load`, but without copying the weights."""
    model = ModelProto()
    weights = {}
    for graph in _merge_except(model, content, "graph"):
        for initializer in _merge_except(model.graph, graph, "initializer"):
            tensor = model.graph.initializer.add()
            for data in _merge_except(tensor, initializer, "raw_data"):
                if len(data) < MIN_DETACHED_BYTES:
                    tensor.raw_data = bytes(data)
                else:
                    weights[tensor.name] = data
    return model, weights


def _merge_except(
    message: ModelProto | GraphProto | TensorProto, content: memoryview, field: str
) -> list[memoryview]:
    """Parse `content` into `message`, but hand back one field's values unparsed."""
    skipped_number = message.DESCRIPTOR.fields_by_name[field].number
    skipped = []
    rest = bytearray()
    for number, whole, value in _protobuf_fields(content):
        if number == skipped_number:
            skipped.append(value)
        else:
            rest += whole
    message.MergeFromString(bytes(rest))
    return skipped


def _protobuf_fields(content: memoryview) -> Iterator[tuple[int, memoryview, memoryview]]:
    """Each field's number, its whole encoding and its value."""
    start = 0
    while start < len(content):
        key, position = _varint(content, start)
        if key & 7 == _VARINT:
            size = _varint(content, position)[1] - position
        elif key & 7 == _LENGTH_DELIMITED:
            size, position = _varint(content, position)
        else:
            size = {_FIXED64: 8, _FIXED32: 4}[key & 7]
        end = position + size
        if end > len(content) or not key >> 3:
            raise ValueError("not protobuf")
        yield key >> 3, content[start:end], content[position:end]
        start = end


def _varint(content: memoryview, position: int) -> tuple[int, int]:
    value = 0
    for index, byte in enumerate(content[position : position + 10]):
        value |= (byte & 0x7F) << 7 * index
        if byte < 0x80:
            return value, position + index + 1
    raise ValueError("not protobuf")


def _detach_weights(model: ModelProto, weights: Weights, folder: Path) -> None:
    """Move all other large top-level tensors into `weights`, and bring nested ones inside."""
    files: dict[str, memoryview] = {}
    for node in model.graph.node:
        if node.op_type == "Constant" and node.attribute and node.attribute[0].name == "value":
            model.graph.initializer.append(node.attribute[0].t)
            model.graph.initializer[-1].name = node.output[0]
            node.Clear()
    for tensor in model.graph.initializer:
        data = _large_content(tensor, folder, files)
        if data is not None:
            weights[tensor.name] = data
            tensor.CopyFrom(
                TensorProto(name=tensor.name, data_type=tensor.data_type, dims=tensor.dims)
            )
        if tensor.name in weights:
            tensor.data_location = TensorProto.EXTERNAL
    for tensor in nested(model, TensorProto):
        if tensor.external_data:
            _bring_inside(tensor, _external_content(tensor, folder, files))


def _large_content(
    tensor: TensorProto, folder: Path, files: dict[str, memoryview]
) -> memoryview | None:
    if tensor.data_location == TensorProto.EXTERNAL:
        data = _external_content(tensor, folder, files)
        if len(data) >= MIN_DETACHED_BYTES:
            return data
        _bring_inside(tensor, data)
    elif tensor.ByteSize() >= 2 * MIN_DETACHED_BYTES and tensor.data_type != TensorProto.STRING:
        return memoryview(numpy_helper.from_array(numpy_helper.to_array(tensor)).raw_data)
    return None


def _bring_inside(tensor: TensorProto, data: memoryview) -> None:
    tensor.raw_data = bytes(data)
    tensor.ClearField("external_data")
    tensor.ClearField("data_location")


def _external_content(
    tensor: TensorProto, folder: Path, files: dict[str, memoryview]
) -> memoryview:
    where = {entry.key: entry.value for entry in tensor.external_data}
    location = where.get("location", "")
    # The bytes go to every peer, so a downloaded model must not be able to pick just any file.
    if Path(location).is_absolute() or ".." in Path(location).parts:
        raise ModelError(f"its weights file {location!r} is outside the model's folder")
    try:
        if location not in files:
            files[location] = map_file(folder / location)
        offset = int(where.get("offset", 0))
        length = int(where.get("length", len(files[location]) - offset))
    except (OSError, ValueError) as error:
        raise ModelError(f"its weights file {location!r} must lie beside it: {error}") from error
    if not 0 <= offset <= offset + length <= len(files[location]):
        raise ModelError(f"its weights file {location!r} is cut short")
    return files[location][offset : offset + length]


def _modernise(model: ModelProto) -> ModelProto:
    graph = model.graph
    nodes = [node for node in graph.node if node.op_type]
    weights = weight_names(graph)
    inputs = [value for value in graph.input if value.name not in weights]
    del graph.node[:], graph.input[:], model.training_info[:]
    graph.node.extend(nodes)
    graph.input.extend(inputs)
    model.ir_version = max(model.ir_version, OLDEST_IR_VERSION)
    if not model.opset_import:
        model.opset_import.append(onnx.helper.make_opsetid("", 1))
    opset = min((o.version for o in model.opset_import if o.domain in ("", "ai.onnx")), default=99)
    try:
        if opset < OLDEST_RUNNABLE_OPSET:
            model = version_converter.convert_version(model, UPGRADED_OPSET)
        return inliner.inline_local_functions(model) if model.functions else model
    except Exception as error:
        raise ModelError(f"it uses opset {opset} and cannot be converted: {error}") from error


def _tidy(graph: GraphProto) -> None:
    """Sort the nodes, and drop the nodes and weights that no output needs."""
    flow = Dataflow(graph)
    outputs = [value.name for value in graph.output]
    order = flow.in_running_order(flow.between([], outputs))
    used = {name for index in order for name in flow.reads[index]}.union(outputs)
    known = weight_names(graph).union(flow.producers, (value.name for value in graph.input))
    if undefined := sorted(used - known):
        raise ModelError(f"it uses the tensor {undefined[0]!r}, which nothing produces")
    weights = [tensor for tensor in graph.initializer if tensor.name in used]
    del graph.node[:], graph.initializer[:]
    graph.node.extend(flow.nodes[index] for index in order)
    graph.initializer.extend(weights)
