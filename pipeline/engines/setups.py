"""The ways to divide a board's cores between frames, as far as the config leaves that open."""

import os

from msgspec.structs import replace

from placerd.pipeline.engines.interface import openvino_version
from placerd.pipeline.engines.memory import RESERVE_BYTES, available_bytes
from placerd.pipeline.engines.paired_session import affords_a_pair
from placerd.pipeline.engines.providers import CPU_ONLY, usable_providers
from placerd.pipeline.engines.run_size import RunSize
from placerd.pipeline.model.graph import ModelGraph
from placerd.pipeline.protocol.engine_setup import ComputePrecision, EngineSettings, EngineSetup

# Of the memory that the model leaves free, for the runs of slots beyond the first.
SLOT_MEMORY_SHARE = 0.5


def core_count() -> int:
    return len(os.sched_getaffinity(0))


def usual_setup(settings: EngineSettings, graph: ModelGraph) -> EngineSetup:
    """On ONNX Runtime. By default a slot for each core, whose threads all help a lone frame."""
    slots = settings.parallel_frames
    if slots is None:
        is_open = settings.threads is None and usable_providers(settings.providers) == CPU_ONLY
        slots = min(core_count(), affordable_slots(graph)) if is_open else 1
    if settings.threads:
        lone_threads = 1 if settings.threads == 1 else slots * settings.threads
    else:
        lone_threads = core_count()
    threads = settings.threads or max(1, lone_threads // slots)
    return EngineSetup(parallel_frames=slots, threads=threads, lone_threads=lone_threads)


def affordable_slots(graph: ModelGraph) -> int:
    whole = (0, graph.block_count)
    free_bytes = max(0, available_bytes() - RESERVE_BYTES - graph.memory_bytes(whole))
    return 1 + int(SLOT_MEMORY_SHARE * free_bytes / RunSize(graph, whole).usual_peak_bytes)


def named_setup(settings: EngineSettings, usual: EngineSetup) -> EngineSetup:
    """The usual division of the cores, on the engine that the config names."""
    if settings.engine != "openvino":
        return usual
    return _on_openvino(usual.parallel_frames, usual.threads, settings.compute_precision)


def contenders(
    settings: EngineSettings, graph: ModelGraph, usual: EngineSetup
) -> list[EngineSetup]:
    """What is worth racing against the usual setup, the most promising first."""
    if settings.threads or settings.providers != CPU_ONLY:
        return []
    cores, slots = core_count(), usual.parallel_frames
    slot_counts = [slots] if settings.parallel_frames else [slots, max(1, slots // 2), 1]
    setups = []
    if settings.engine != "onnxruntime" and openvino_version():
        precisions: list[ComputePrecision] = [settings.compute_precision, "exact"]
        setups += [_on_openvino(n, max(1, cores // n), p) for p in precisions for n in slot_counts]
        if affords_a_pair(graph, (0, graph.block_count), slots):
            setups = [replace(setup, lone_threads=cores) for setup in setups]
    if settings.engine != "openvino":
        # Fewer threads for a lone frame, and fewer frames at once.
        divisions = [(slots, max(1, cores // 2)), (slots, 1), (slot_counts[-1], cores)]
        setups += [
            EngineSetup(parallel_frames=n, threads=max(1, threads // n), lone_threads=threads)
            for n, threads in divisions
        ]
    if set(setups) <= {named_setup(settings, usual)}:
        return []
    return [setup for setup in dict.fromkeys(setups) if setup != usual]


def _on_openvino(slots: int, threads: int, precision: ComputePrecision) -> EngineSetup:
    """Its slots keep their threads to themselves, so a lone frame gets no more than the others."""
    return EngineSetup(
        engine="openvino",
        compute_precision=precision,
        parallel_frames=slots,
        threads=threads,
        lone_threads=threads,
    )
