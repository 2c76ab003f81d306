"""Divides a board's cores between frames, as far as the config leaves that open."""

import os

from placerd.pipeline.engines.memory import RESERVE_BYTES, available_bytes
from placerd.pipeline.engines.providers import CPU_ONLY, usable_providers
from placerd.pipeline.engines.run_size import RunSize
from placerd.pipeline.model.graph import ModelGraph
from placerd.pipeline.protocol.engine_setup import EngineSetup
from placerd.pipeline.protocol.messages import WorkerSettings

# Of the memory that the model leaves free, for the runs of slots beyond the first.
SLOT_MEMORY_SHARE = 0.5


def core_count() -> int:
    return len(os.sched_getaffinity(0))


def usual_setup(settings: WorkerSettings, graph: ModelGraph) -> EngineSetup:
    """By default a slot for each core, whose threads all help a frame that is alone."""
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
