"""Races and checks engines in throwaway processes, so that a crash or a hang costs no frame."""

import contextlib
import os
import re
import signal
import socket
import subprocess
import textwrap
import time
from collections.abc import Callable, Sequence

from msgspec import Struct
from msgspec.structs import replace

from placerd.core.errors import PlacerdError
from placerd.core.plan import Span
from placerd.pipeline.engines.interface import TITLES
from placerd.pipeline.engines.memory import RESERVE_BYTES, available_bytes
from placerd.pipeline.engines.run_size import RunSize
from placerd.pipeline.model.graph import ModelGraph
from placerd.pipeline.profiling.profiler import WORK_PER_S
from placerd.pipeline.profiling.race import disqualified
from placerd.pipeline.protocol.engine_setup import EngineSetup, Race
from placerd.support.child import Channel, spawn

# Python with both engines loaded. The weights are then read once and rearranged by each engine.
PROCESS_BYTES = 100 << 20
WEIGHTS_RATIO = 2
# A trial has hung after this long, plus so many runs on a slow board.
HUNG_AFTER_S = 60.0
HUNG_AFTER_RUNS = 30
POLL_S = 0.1
MAX_FAULT_LENGTH = 300


class RaceTask(Struct, frozen=True, tag=True):
    usual: EngineSetup
    contenders: tuple[EngineSetup, ...]


class CheckTask(Struct, frozen=True, tag=True):
    span: Span
    setup: EngineSetup


class EngineTrial(Struct, frozen=True, kw_only=True):
    task: RaceTask | CheckTask
    parent_pid: int
    model_id: str
    model_fd: int
    model_path: str
    name: str
    input_shapes: dict[str, tuple[int, ...]]


class TrialOutcome(Struct, frozen=True, kw_only=True):
    race: Race | None = None
    fault: str | None = None
    """What a check found."""
    error: str | None = None
    """Why there is neither."""


class NoOutcomeError(PlacerdError):
    """A trial could not be held, or was cut short, through no fault of an engine."""


class _CrashError(NoOutcomeError):
    pass


def race_apart(
    graph: ModelGraph,
    usual: EngineSetup,
    contenders: Sequence[EngineSetup],
    should_stop: Callable[[], bool] = lambda: False,
) -> Race:
    """A crash is the second engine's if the race then goes well without it."""
    whole = (0, graph.block_count)
    _require_memory(graph, whole, runs=2 * usual.parallel_frames)
    try:
        result = _hold(graph, RaceTask(usual, tuple(contenders)), should_stop).race
    except _CrashError as crash:
        suspects = [setup for setup in contenders if setup.engine != usual.engine]
        if not suspects:
            raise
        rest = race_apart(graph, usual, [s for s in contenders if s not in suspects], should_stop)
        entry = disqualified(suspects[0], f"{TITLES[suspects[0].engine]} failed: {crash}")
        result = replace(rest, entries=(*rest.entries, entry))
    assert result
    return replace(result, entries=tuple(replace(e, note=_brief(e.note)) for e in result.entries))


def check_apart(
    graph: ModelGraph,
    span: Span,
    setup: EngineSetup,
    should_stop: Callable[[], bool] = lambda: False,
) -> str | None:
    """Why this setup must not run these blocks, or None if it may."""
    _require_memory(graph, span, runs=1 + setup.parallel_frames)
    try:
        return _brief(_hold(graph, CheckTask(span, setup), should_stop).fault)
    except _CrashError as crash:
        return f"{TITLES[setup.engine]} failed: {crash}"


def _require_memory(graph: ModelGraph, span: Span, *, runs: int) -> None:
    # The blocks before the span are run too, one at a time.
    earlier = (estimate.memory_bytes for estimate in graph.estimates[: span[0]])
    needed_bytes = PROCESS_BYTES + runs * RunSize(graph, span).usual_peak_bytes
    needed_bytes += max([WEIGHTS_RATIO * graph.memory_bytes(span), *earlier])
    free_bytes = max(0, available_bytes() - 2 * RESERVE_BYTES)
    if needed_bytes > free_bytes:
        needed_mb, free_mb = needed_bytes // 10**6, free_bytes // 10**6
        raise NoOutcomeError(f"it needs {needed_mb} MB of memory, and {free_mb} MB are free")


def _hold(
    graph: ModelGraph, task: RaceTask | CheckTask, should_stop: Callable[[], bool]
) -> TrialOutcome:
    file = graph.package.file
    trial = EngineTrial(
        task=task,
        parent_pid=os.getpid(),
        model_id=graph.model_id,
        model_fd=file.fileno(),
        model_path=str(file.path),
        name=graph.name,
        input_shapes=graph.input_shapes,
    )
    run_s = sum(estimate.work for estimate in graph.estimates) / WORK_PER_S
    try:
        ours, theirs = socket.socketpair()
        with contextlib.closing(Channel(ours)) as channel:
            with theirs:
                process = spawn(f"{__package__}.trial_main", theirs.fileno(), [file.fileno()])
            channel.send(trial)
            _wait(process, HUNG_AFTER_S + HUNG_AFTER_RUNS * run_s, should_stop)
            outcome = channel.receive(TrialOutcome)
    except OSError as error:
        raise NoOutcomeError(f"its process did not start: {error.strerror}") from error
    except EOFError:
        raise _ending(process.returncode) from None
    if outcome.error:
        raise NoOutcomeError(_brief(outcome.error))
    return outcome


def _wait(
    process: "subprocess.Popen[bytes]", patience_s: float, should_stop: Callable[[], bool]
) -> None:
    try:
        # Counted in polls, so that a pause of the whole service is not taken for a hang.
        for _ in range(int(patience_s / POLL_S)):
            if process.poll() is not None:
                return
            time.sleep(POLL_S)
            if should_stop():
                raise NoOutcomeError("it was called off")
            if available_bytes() < 2 * RESERVE_BYTES:
                raise NoOutcomeError("memory ran short")
        raise _CrashError(f"its trial had not ended after {patience_s:.0f} s")
    finally:
        process.kill()
        process.wait()


def _ending(status: int) -> NoOutcomeError:
    if -status in (signal.SIGKILL, signal.SIGTERM):
        return NoOutcomeError("its process was killed, as happens when memory runs out")
    if status < 0:
        return _CrashError(f"its trial crashed ({signal.strsignal(-status)})")
    return _CrashError(f"its trial exited with status {status}")


def _brief(text: str | None) -> str | None:
    """An engine's errors can run to pages, and begin with places in its source."""
    if text is None:
        return None
    text = re.sub(r"(Exception from|Check '.*?' failed at) \S+:\d+:", "", text)
    return textwrap.shorten(text, MAX_FAULT_LENGTH, placeholder="…")
