"""Finds the fastest setup for a model on this board. This runs in a throwaway process.

Each contender meets the usual setup in a *duel* of several rounds, so only two are built at a
time. A round times both, one straight after the other, and only their ratio counts: a change of
clock or of load between rounds then favours neither.
"""

import math
import os
import statistics
import time
from collections.abc import Callable, Sequence
from concurrent.futures import ThreadPoolExecutor
from typing import NamedTuple

import psutil
from msgspec.structs import asdict, replace

from placerd.pipeline.engines.stages import StageSession, return_free_memory
from placerd.pipeline.model.errors import ModelError
from placerd.pipeline.model.graph import ModelGraph
from placerd.pipeline.profiling.agreement import Reference
from placerd.pipeline.protocol.codecs import Tensors
from placerd.pipeline.protocol.engine_setup import EngineSetup, Race, RaceEntry

# No duel starts that would end later than this, or than so many lone frames of a slow model.
BUDGET_S = 10.0
BUDGET_FRAMES = 60
MIN_ROUNDS = 3
MAX_ROUNDS = 5
# How long each side is timed for in a round.
LONE_S = 0.03
LOADED_S = 0.07
MIN_FRAMES = 2
# A winner's two gains, multiplied, reach the first of these, and neither is below the second.
WINNING_GAIN = 1.15
MIN_GAIN = 0.9
# Handing frames to a session's helper threads costs the worker about 0.4 ms of CPU time each, which
# a race does not see. So they are kept only if they save a lone frame both of these.
MIN_HELP_S = 0.0005
MIN_HELP_RATIO = 0.1
# Of the cores. If other processes take more, wall times say more about them than about a setup.
MAX_OTHERS_SHARE = 0.2
# A lone frame cannot be timed on such a board, so a winner there needs this gain under load.
BUSY_WINNING_GAIN = 1.3


class Speed(NamedTuple):
    fps: float
    """With every slot busy."""
    cpu_s: float
    """For each of those frames."""
    lone_s: float


class Round(NamedTuple):
    usual: Speed
    contender: Speed
    was_quiet: bool


class Gain(NamedTuple):
    """How many times as fast as the usual setup."""

    loaded: float
    lone: float


def race(graph: ModelGraph, usual: EngineSetup, contenders: Sequence[EngineSetup]) -> Race:
    started_s = time.monotonic()
    yardstick = StageSession(graph, (0, graph.block_count), usual)
    reference = Reference(graph, yardstick)
    lone_s = _lone_s(yardstick, reference.usual_frame)
    deadline_s = started_s + max(BUDGET_S, BUDGET_FRAMES * lone_s)
    duels: dict[EngineSetup, list[Round]] = {}
    faults: dict[EngineSetup, str] = {}
    duel_s = 0.0
    for setup in contenders:
        duel_started_s = time.monotonic()
        if duels and duel_started_s + duel_s > deadline_s:
            break
        if _kind(setup) not in map(_kind, faults):
            try:
                duels[setup] = _duel(graph, yardstick, setup, reference, deadline_s)
                duel_s = time.monotonic() - duel_started_s
            except ModelError as error:
                faults[setup] = str(error)
            return_free_memory()
    speeds = [each.usual for rounds in duels.values() for each in rounds]
    speeds = speeds or [_speed(yardstick, reference.usual_frame) for _ in range(MIN_ROUNDS)]
    first = RaceEntry(
        **asdict(usual),
        fps=statistics.median(speed.fps for speed in speeds),
        lone_ms=1000 * statistics.median(speed.lone_s for speed in speeds),
    )
    entries = [first, *(disqualified(setup, fault) for setup, fault in faults.items())]
    for setup, rounds in duels.items():
        doubt = None if setup.engine == usual.engine else reference.doubt(setup.compute_precision)
        entry = replace(judge(first, setup, rounds), note=doubt)
        if setup == replace(usual, threads=1, lone_threads=1) and helpers_gain_little(
            speeds, rounds
        ):
            entry = replace(entry, is_faster=True)
        entries.append(entry)
    return Race(entries=tuple(entries), was_quiet=all(map(_was_quiet, duels.values())))


def disqualified(setup: EngineSetup, fault: str) -> RaceEntry:
    return RaceEntry(**asdict(setup), agrees=False, note=fault)


def judge(usual: RaceEntry, setup: EngineSetup, rounds: Sequence[Round]) -> RaceEntry:
    gains = _gains(usual, setup, rounds)
    typical = Gain(*map(statistics.median, zip(*gains, strict=True)))
    # A long duel may have one bad round.
    is_sure = _lost_rounds(usual, setup, rounds) <= (len(gains) >= MAX_ROUNDS)
    return RaceEntry(
        **asdict(setup),
        fps=usual.fps * typical.loaded,
        lone_ms=usual.lone_ms / typical.lone,
        is_faster=is_sure and (min(typical) >= MIN_GAIN or not _was_quiet(rounds)),
    )


def helpers_gain_little(with_helpers: Sequence[Speed], without: Sequence[Round]) -> bool:
    """By the best times of the whole race, since a helper may be kept from its core for a while."""
    helped_s = min(speed.lone_s for speed in with_helpers)
    alone_s = min(each.contender.lone_s for each in without)
    return _was_quiet(without) and alone_s - helped_s < max(MIN_HELP_S, MIN_HELP_RATIO * alone_s)


def winner(result: Race, engine: str | None) -> RaceEntry:
    """The usual setup, unless another is clearly faster or the config names another engine."""
    usual, *others = result.entries
    if engine in (None, usual.engine):
        eligible = [entry for entry in others if entry.is_faster and not entry.note]
    else:
        eligible = [entry for entry in others if entry.agrees and entry.engine == engine]
    return max(eligible, key=lambda entry: entry.fps / entry.lone_ms, default=usual)


def _kind(setup: EngineSetup) -> tuple[str, str]:
    return setup.engine, setup.compute_precision


def _was_quiet(rounds: Sequence[Round]) -> bool:
    return sum(each.was_quiet for each in rounds) >= MIN_ROUNDS


def _lost_rounds(usual: EngineSetup, setup: EngineSetup, rounds: Sequence[Round]) -> int:
    gains = _gains(usual, setup, rounds)
    if _was_quiet(rounds):
        return sum(gain.loaded * gain.lone < WINNING_GAIN for gain in gains)
    return sum(gain.loaded < BUSY_WINNING_GAIN for gain in gains)


def _gains(usual: EngineSetup, setup: EngineSetup, rounds: Sequence[Round]) -> list[Gain]:
    if _was_quiet(rounds):
        return [
            Gain(each.contender.fps / each.usual.fps, each.usual.lone_s / each.contender.lone_s)
            for each in rounds
            if each.was_quiet
        ]
    # CPU time does not depend on who else wants the cores, but nor does it then show what a frame's
    # threads waste. Speed is taken to grow with their root: on a Pi 5, four give 2.2 times one.
    slots_ratio = setup.parallel_frames / usual.parallel_frames
    loaded_scale = slots_ratio * math.sqrt(setup.threads / usual.threads)
    lone_scale = math.sqrt(setup.lone_threads / usual.lone_threads)
    savings = (each.usual.cpu_s / each.contender.cpu_s for each in rounds)
    return [Gain(saving * loaded_scale, saving * lone_scale) for saving in savings]


def _duel(
    graph: ModelGraph,
    yardstick: StageSession,
    setup: EngineSetup,
    reference: Reference,
    deadline_s: float,
) -> list[Round]:
    """Raises ModelError if the contender cannot be built, or is wrong."""
    contender = StageSession(graph, yardstick.span, setup)
    if fault := reference.fault_of(contender):
        raise ModelError(fault)
    rounds: list[Round] = []
    while len(rounds) < MAX_ROUNDS:
        others_share = _watch_others()
        # Each goes first in turn, since the other then finds the caches cold and the board warm.
        order = (yardstick, contender)[:: -1 if len(rounds) % 2 else 1]
        speeds = {stage: _speed(stage, reference.usual_frame) for stage in order}
        was_quiet = others_share() <= MAX_OTHERS_SHARE
        rounds.append(Round(speeds[yardstick], speeds[contender], was_quiet))
        has_lost = _lost_rounds(yardstick.setup, setup, rounds) > 1
        if len(rounds) >= MIN_ROUNDS and (has_lost or time.monotonic() > deadline_s):
            break
    return rounds


def _speed(stage: StageSession, frame: Tensors) -> Speed:
    def loaded_times_s(_slot: int) -> list[float]:
        stage.run(frame)  # Untimed: the first of these takes the threads of a lone frame.
        return _times_s(stage, frame, LOADED_S)

    slots, cpu_before_s = stage.setup.parallel_frames, time.process_time()
    with ThreadPoolExecutor(slots) as pool:
        by_slot = list(pool.map(loaded_times_s, range(slots)))
    cpu_s = (time.process_time() - cpu_before_s) / (slots + sum(map(len, by_slot)))
    fps = sum(1 / statistics.mean(times_s) for times_s in by_slot)
    return Speed(fps, cpu_s, _lone_s(stage, frame))


def _lone_s(stage: StageSession, frame: Tensors) -> float:
    return statistics.median(_times_s(stage, frame, LONE_S))


def _times_s(stage: StageSession, frame: Tensors, duration_s: float) -> list[float]:
    times_s: list[float] = []
    started_s = last_s = time.perf_counter()
    while len(times_s) < MIN_FRAMES or last_s - started_s < duration_s:
        stage.run(frame)
        times_s.append(time.perf_counter() - last_s)
        last_s += times_s[-1]
    return times_s


def _watch_others() -> Callable[[], float]:
    """Gives the share of this process's cores that other processes have taken since this call."""
    cores = os.sched_getaffinity(0)

    def ours_or_idle_s() -> float:
        times = (each for core, each in enumerate(psutil.cpu_times(percpu=True)) if core in cores)
        return time.process_time() + sum(each.idle + each.iowait for each in times)

    started_s, before_s = time.monotonic(), ours_or_idle_s()
    return lambda: 1 - (ours_or_idle_s() - before_s) / (len(cores) * (time.monotonic() - started_s))
