"""What was measured of a model on this board, kept on disk so that a restart need not repeat it."""

import hashlib
import logging
import platform
from collections.abc import Sequence
from pathlib import Path

import msgspec
import onnxruntime

from placerd.core.profile import ModelProfile
from placerd.pipeline.model.graph import ModelGraph
from placerd.support.files import replacing

log = logging.getLogger(__name__)

FORMAT_VERSION = 1
MAX_PROFILES = 32

_CPU_FIELDS = ("model name", "CPU part", "Model")


class _Stored(msgspec.Struct):
    version: int
    profile: ModelProfile


def cache_path(folder: Path, graph: ModelGraph, threads: int, providers: Sequence[str]) -> Path:
    return path_for(folder, graph, threads, providers)


def path_for(folder: Path, graph: ModelGraph, *settings: object) -> Path:
    """A name that changes with anything that changes the timings, such as the SD card's board."""
    conditions = (graph.input_shapes, *settings, onnxruntime.__version__, _processor())
    digest = hashlib.sha256(msgspec.json.encode(conditions)).hexdigest()
    return folder / f"{graph.model_id[:16]}-{digest[:16]}.json"


def read_profile(path: Path, graph: ModelGraph) -> ModelProfile | None:
    """None if it is absent, damaged or in another format."""
    try:
        stored = msgspec.json.decode(path.read_bytes(), type=_Stored)
    except (OSError, ValueError, msgspec.DecodeError):
        return None
    profile = stored.profile
    found = (stored.version, profile.model_id, profile.block_count, len(profile.transfers) - 1)
    if found != (FORMAT_VERSION, graph.model_id, graph.block_count, graph.block_count):
        return None
    return msgspec.structs.replace(profile, name=graph.name)


def write_profile(path: Path, profile: ModelProfile) -> None:
    write(path, _Stored(FORMAT_VERSION, profile), what="the model's profile")


def write(path: Path, content: msgspec.Struct, *, what: str) -> None:
    """The folder keeps only its latest files."""
    try:
        with replacing(path, sync=False) as draft:
            draft.write_bytes(msgspec.json.encode(content))
        files = sorted(path.parent.glob("*-*.json"), key=lambda old: old.stat().st_mtime_ns)
        for old in files[:-MAX_PROFILES]:
            old.unlink()
    except OSError as error:
        log.warning("cannot save %s in %s: %s", what, path.parent, error.strerror)


def _processor() -> list[str]:
    try:
        lines = Path("/proc/cpuinfo").read_text(errors="replace").splitlines()
    except OSError:
        lines = []
    return [platform.machine(), *sorted({line for line in lines if line.startswith(_CPU_FIELDS)})]
