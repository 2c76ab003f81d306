"""The one file in which a model is stored and sent: its cuts, its graph, then its weights.

The head finds the cuts once and they travel with the model, so nodes agree on the block numbers
whatever versions of ONNX they have. The model's id is the SHA-256 of this file.
"""

import struct
from collections.abc import Iterator
from dataclasses import dataclass
from pathlib import Path

import msgspec
from onnx import ModelProto, NodeProto, TensorProto, TypeProto, helper

from placerd.pipeline.model.cuts import find_cuts
from placerd.pipeline.model.cuts_shapes import dtype_of, infer_types
from placerd.pipeline.model.errors import ModelError
from placerd.pipeline.model.graph_walk import nested
from placerd.pipeline.model.store_file import StoredFile
from placerd.pipeline.model.store_import import Weights, read_onnx

FORMAT_VERSION = 1
WEIGHTS_LOCATION = "placerd-weights"
"""Stands for the package's own weights, and is the only location that a tensor may name."""

_MAGIC = b"placerd\0"
_HEADER = struct.Struct("<8sIII")
_ALIGNMENT = 64

Cuts = tuple[tuple[str, ...], ...]


@dataclass(frozen=True)
class Package:
    cuts: Cuts
    model: ModelProto
    """Without its large weights, and with the type of every tensor that crosses a cut."""
    file: StoredFile
    """Its weights name this file."""


def pack(path: Path) -> list[memoryview]:
    """An ONNX file as the consecutive parts of a package."""
    try:
        return _pack(*read_onnx(path))
    except (ModelError, OSError):
        raise
    except Exception as error:
        raise ModelError(f"its graph is not valid ONNX: {error!r}") from error


def _pack(model: ModelProto, weights: Weights) -> list[memoryview]:
    weight_parts = _lay_out(model, weights)
    _check_self_contained(model)
    types = infer_types(model)
    _check_ends(model, types)
    cuts = find_cuts(model, types)
    graph = model.graph
    crossing = dict.fromkeys(name for cut in cuts for name in cut)
    del graph.value_info[:]
    graph.value_info.extend(helper.make_value_info(name, types[name]) for name in crossing)
    table = msgspec.json.encode(cuts)
    skeleton = model.SerializeToString(deterministic=True)
    header = _HEADER.pack(_MAGIC, FORMAT_VERSION, len(table), len(skeleton))
    return [*_padded(memoryview(header + table + skeleton)), *weight_parts]


def unpack(file: StoredFile) -> Package:
    """Read a package, which may have come from another node."""
    content = file.content
    try:
        magic, version, table_bytes, skeleton_bytes = _HEADER.unpack_from(content)
        if (magic, version) != (_MAGIC, FORMAT_VERSION):
            raise ModelError(f"it is not in format {FORMAT_VERSION}: run one placerd version")
        table_end = _HEADER.size + table_bytes
        skeleton_end = table_end + skeleton_bytes
        cuts = msgspec.json.decode(content[_HEADER.size : table_end], type=Cuts)
        model = ModelProto.FromString(content[table_end:skeleton_end])
    except ModelError:
        raise
    except Exception as error:
        raise ModelError(f"it is damaged: {error}") from error
    typed = {value.name for value in model.graph.value_info if dtype_of(value.type)}
    if len(cuts) < 2 or not all(map(typed.issuperset, cuts)):
        raise ModelError("its cuts do not suit its graph")
    _check_self_contained(model)
    weights_start = skeleton_end + -skeleton_end % _ALIGNMENT
    for tensor in model.graph.initializer:
        if tensor.external_data:
            _point_into(tensor, file.path.name, weights_start)
    return Package(cuts, model, file)


def _point_into(tensor: TensorProto, file_name: str, weights_start: int) -> None:
    where = {entry.key: entry.value for entry in tensor.external_data}
    try:
        offset, length = int(where["offset"]), int(where["length"])
    except (KeyError, ValueError) as error:
        raise ModelError(f"it does not say where the weight {tensor.name!r} lies") from error
    _locate(tensor, file_name, weights_start + offset, length)


def _locate(tensor: TensorProto, location: str, offset: int, length: int) -> None:
    tensor.ClearField("raw_data")
    tensor.ClearField("external_data")
    tensor.data_location = TensorProto.EXTERNAL
    for key, value in (("location", location), ("offset", offset), ("length", length)):
        tensor.external_data.add(key=key, value=str(value))


def _padded(part: memoryview) -> Iterator[memoryview]:
    yield part
    yield memoryview(bytes(-len(part) % _ALIGNMENT))


def _lay_out(model: ModelProto, weights: Weights) -> list[memoryview]:
    """Put the weights one after another, and note in the graph where each lies."""
    parts: list[memoryview] = []
    offset = 0
    for tensor in model.graph.initializer:
        if (data := weights.get(tensor.name)) is not None:
            _locate(tensor, WEIGHTS_LOCATION, offset, len(data))
            parts += _padded(data)
            offset += len(data) + len(parts[-1])
    return parts


def _check_ends(model: ModelProto, types: dict[str, TypeProto]) -> None:
    for role, values in (("input", model.graph.input), ("output", model.graph.output)):
        for value in values:
            if not dtype_of(types[value.name]):
                raise ModelError(f"its {role} {value.name!r} is not an array of plain numbers")


def _check_self_contained(model: ModelProto) -> None:
    """Refuse whatever would make ONNX Runtime open a file."""

    def is_external(tensor: TensorProto) -> bool:
        return tensor.data_location == TensorProto.EXTERNAL or bool(tensor.external_data)

    def is_packaged(tensor: TensorProto) -> bool:
        locations = [entry.value for entry in tensor.external_data if entry.key == "location"]
        return locations == [WEIGHTS_LOCATION]

    external_count = sum(map(is_external, nested(model, TensorProto)))
    if external_count != sum(map(is_packaged, model.graph.initializer)):
        raise ModelError("it names a file outside itself")
    if any(node.op_type == "EPContext" for node in nested(model, NodeProto)):
        raise ModelError("it was compiled for one accelerator; use the plain ONNX model")
