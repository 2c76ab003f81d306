"""Checkpoints: the weights, the normaliser and the optimiser in one safetensors file."""

import zlib
from dataclasses import dataclass, field, replace
from pathlib import Path

import msgspec
import numpy as np
import safetensors
import safetensors.numpy

from placerd.agents.features import FEATURE_COUNT, FEATURE_COUNTS, FEATURES_VERSION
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
    origin_crc32: int | None = None
    """Names the weights as `placerd train` left them. Learning in service passes it on."""

    @classmethod
    def untrained(cls, rng: "np.random.Generator") -> "Checkpoint":
        return cls(QNetwork.untrained(FEATURE_COUNT, rng))


class _Versions(msgspec.Struct):
    format_version: int
    features_version: int


class _CheckpointHeader(_Versions, omit_defaults=True):
    updates: int
    steps: int
    normaliser_count: int
    crc32: int
    """Of the arrays: safetensors itself would not notice a bit that an SD card flipped."""
    origin_crc32: int | None = None


def encode(checkpoint: Checkpoint) -> bytes:
    normaliser = checkpoint.network.normaliser
    statistics = {"normaliser.mean": normaliser.mean, "normaliser.variance": normaliser.variance}
    arrays = checkpoint.network.weights | checkpoint.optimiser | statistics
    # Weights that have learned nothing since release 0.1.0 stay readable after a rollback to it.
    first = _without_later_features(arrays, FEATURE_COUNTS[1])
    unchanged = _crc32(_with_later_features(first, FEATURE_COUNT - FEATURE_COUNTS[1])) == _crc32(
        arrays
    )
    arrays, features_version = (first, 1) if unchanged else (arrays, FEATURES_VERSION)
    header = _CheckpointHeader(
        format_version=FORMAT_VERSION,
        features_version=features_version,
        updates=checkpoint.updates,
        steps=checkpoint.steps,
        normaliser_count=normaliser.count,
        crc32=_crc32(arrays),
        origin_crc32=checkpoint.origin_crc32,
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
    arrays = _with_later_features(arrays, FEATURE_COUNT - FEATURE_COUNTS[header.features_version])
    normaliser = Normaliser(
        header.normaliser_count, arrays.pop("normaliser.mean"), arrays.pop("normaliser.variance")
    )
    weights = {name: arrays.pop(name) for name in weight_shapes(FEATURE_COUNT)}
    network = QNetwork(weights, normaliser)
    return Checkpoint(network, arrays, header.updates, header.steps, header.origin_crc32)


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


def as_origin(checkpoint: Checkpoint) -> Checkpoint:
    return replace(checkpoint, origin_crc32=_crc32(checkpoint.network.weights))


def write_checkpoint(checkpoint: Checkpoint, path: Path) -> None:
    with replacing(path) as draft:
        draft.write_bytes(encode(checkpoint))


def _read_header(content: bytes) -> _CheckpointHeader:
    # The library gives metadata only for files, not for bytes. It has checked this layout by now.
    length = int.from_bytes(content[:8], "little")
    text = msgspec.json.decode(content[8 : 8 + length])["__metadata__"]["placerd"]
    found = msgspec.json.decode(text, type=_Versions)
    if found.format_version != FORMAT_VERSION or found.features_version not in FEATURE_COUNTS:
        raise CheckpointError(
            f"it has format {found.format_version} and features {found.features_version}, but this "
            f"placerd reads format {FORMAT_VERSION} and features up to {FEATURES_VERSION}. "
            "Upgrade placerd, or train it again"
        )
    return msgspec.json.decode(text, type=_CheckpointHeader)


def _check_arrays(arrays: Weights, header: _CheckpointHeader) -> None:
    feature_count = FEATURE_COUNTS[header.features_version]
    shapes = weight_shapes(feature_count)
    if header.updates:
        shapes |= {f"{moment}.{name}": shapes[name] for moment in ADAM_MOMENTS for name in shapes}
    shapes |= dict.fromkeys(("normaliser.mean", "normaliser.variance"), (feature_count,))
    if {name: array.shape for name, array in arrays.items()} != shapes:
        raise CheckpointError("its arrays are not those of placerd's network")
    if _crc32(arrays) != header.crc32:
        raise CheckpointError("it is damaged: the checksum is wrong")
    if not all(array.dtype == np.float32 and np.isfinite(array).all() for array in arrays.values()):
        raise CheckpointError("it holds values that are not finite float32 numbers")


def _with_later_features(arrays: Weights, count: int) -> Weights:
    """Features that came after the checkpoint get weights of 0, so its scores stay the same."""
    padded = {
        name: np.pad(array, ((0, 0), (0, count)))
        for name, array in arrays.items()
        if name.endswith("first.weight")
    }
    padded["normaliser.mean"] = np.pad(arrays["normaliser.mean"], (0, count))
    padded["normaliser.variance"] = np.pad(
        arrays["normaliser.variance"], (0, count), constant_values=1
    )
    return arrays | padded


def _without_later_features(arrays: Weights, kept: int) -> Weights:
    return arrays | {
        name: np.ascontiguousarray(array[..., :kept])
        for name, array in arrays.items()
        if name.endswith("first.weight") or name.startswith("normaliser.")
    }


def _crc32(arrays: Weights) -> int:
    return zlib.crc32(b"".join(arrays[name].tobytes() for name in sorted(arrays)))
