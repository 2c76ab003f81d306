"""Checkpoints: the weights, the normaliser and the optimiser in one safetensors file."""

import zlib
from dataclasses import dataclass, field
from pathlib import Path

import msgspec
import numpy as np
import safetensors
import safetensors.numpy

from placerd.agents.features import FEATURE_COUNT, FEATURES_VERSION
from placerd.agents.network import Normaliser, QNetwork, Weights, weight_shapes
from placerd.core.errors import PlacerdError
from placerd.core.problem import Problem
from placerd.support.files import replacing

FORMAT_VERSION = 1
SHIPPED_WEIGHTS = Path(__file__).with_name("dqn.safetensors")
# A real one is about 100 kB. This keeps a model file, named by mistake, out of memory.
MAX_FILE_BYTES = 4 * 2**20
ADAM_MOMENTS = ("exp_avg", "exp_avg_sq")


class CheckpointError(PlacerdError):
    """A checkpoint is damaged, or was made for another version of placerd."""


@dataclass(frozen=True, eq=False)
class Checkpoint:
    network: QNetwork
    optimiser: Weights = field(default_factory=dict)
    """Adam's moments for each weight; empty before the first update."""
    updates: int = 0
    steps: int = 0
    """Control periods that it has learned from."""

    @classmethod
    def untrained(cls, rng: np.random.Generator) -> "Checkpoint":
        return cls(QNetwork.untrained(FEATURE_COUNT, rng))


class _Versions(msgspec.Struct):
    format_version: int
    features_version: int


class _CheckpointHeader(_Versions):
    updates: int
    steps: int
    normaliser_count: int
    crc32: int
    """Of the arrays: safetensors itself would not notice a bit that an SD card flipped."""


def encode(checkpoint: Checkpoint) -> bytes:
    normaliser = checkpoint.network.normaliser
    statistics = {"normaliser.mean": normaliser.mean, "normaliser.variance": normaliser.variance}
    arrays = checkpoint.network.weights | checkpoint.optimiser | statistics
    header = _CheckpointHeader(
        format_version=FORMAT_VERSION,
        features_version=FEATURES_VERSION,
        updates=checkpoint.updates,
        steps=checkpoint.steps,
        normaliser_count=normaliser.count,
        crc32=_crc32(arrays),
    )
    # One key, because several would be written in no fixed order and a seed should repeat.
    metadata = {"placerd": msgspec.json.encode(header).decode()}
    return safetensors.numpy.save(arrays, metadata)


def decode(content: bytes) -> Checkpoint:
    try:
        arrays = safetensors.numpy.load(content)
        header = _read_header(content)
    except (safetensors.SafetensorError, msgspec.MsgspecError, KeyError, TypeError) as error:
        raise CheckpointError("it is cut short, or not a placerd checkpoint") from error
    _check_arrays(arrays, header)
    normaliser = Normaliser(
        header.normaliser_count, arrays.pop("normaliser.mean"), arrays.pop("normaliser.variance")
    )
    weights = {name: arrays.pop(name) for name in weight_shapes(FEATURE_COUNT)}
    return Checkpoint(QNetwork(weights, normaliser), arrays, header.updates, header.steps)


def read_checkpoint(path: Path) -> Checkpoint:
    try:
        with path.open("rb") as file:
            return decode(file.read(MAX_FILE_BYTES))
    except OSError as error:
        raise PlacerdError(f"cannot read the checkpoint {path}: {error.strerror}") from error
    except CheckpointError as error:
        raise CheckpointError(f"cannot use the checkpoint {path}: {error}") from error


def read_or_shipped(path: Path | None) -> tuple[Checkpoint, tuple[Problem, ...]]:
    """For a daemon, which must start whatever became of its checkpoint."""
    try:
        return read_checkpoint(path or SHIPPED_WEIGHTS), ()
    except PlacerdError as error:
        problem = Problem(
            code="bad_checkpoint",
            message=f"Using the shipped weights: {error}.",
            fix="Correct or remove agent.checkpoint.",
        )
        return read_checkpoint(SHIPPED_WEIGHTS), (problem,)


def write_checkpoint(checkpoint: Checkpoint, path: Path) -> None:
    with replacing(path) as draft:
        draft.write_bytes(encode(checkpoint))


def _read_header(content: bytes) -> _CheckpointHeader:
    # The library gives metadata only for files, not for bytes. It has checked this layout by now.
    length = int.from_bytes(content[:8], "little")
    text = msgspec.json.decode(content[8 : 8 + length])["__metadata__"]["placerd"]
    found = msgspec.json.decode(text, type=_Versions)
    if found != _Versions(FORMAT_VERSION, FEATURES_VERSION):
        raise CheckpointError(
            f"it has format {found.format_version} and features {found.features_version}, but this "
            f"placerd reads format {FORMAT_VERSION} and features {FEATURES_VERSION}. Train it again"
        )
    return msgspec.json.decode(text, type=_CheckpointHeader)


def _check_arrays(arrays: Weights, header: _CheckpointHeader) -> None:
    shapes = weight_shapes(FEATURE_COUNT)
    if header.updates:
        shapes |= {f"{moment}.{name}": shapes[name] for moment in ADAM_MOMENTS for name in shapes}
    shapes |= dict.fromkeys(("normaliser.mean", "normaliser.variance"), (FEATURE_COUNT,))
    if {name: array.shape for name, array in arrays.items()} != shapes:
        raise CheckpointError("its arrays are not those of placerd's network")
    if _crc32(arrays) != header.crc32:
        raise CheckpointError("it is damaged: the checksum is wrong")
    if not all(array.dtype == np.float32 and np.isfinite(array).all() for array in arrays.values()):
        raise CheckpointError("it holds values that are not finite float32 numbers")


def _crc32(arrays: Weights) -> int:
    return zlib.crc32(b"".join(arrays[name].tobytes() for name in sorted(arrays)))
