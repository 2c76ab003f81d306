"""Measures what each block of a model costs to run, and each cut to send.

A block run alone is slower than the same block fused with its neighbours, and may be too short for
a wall clock on a busy or duty-cycled board. So blocks are only compared with each other, by CPU
time, and are then scaled to the wall time of the largest fused stages that fit in memory.
"""

import statistics
import time
from collections.abc import Callable, Iterator, Sequence
from pathlib import Path

import numpy as np
from msgspec.structs import replace

from placerd.core.plan import Span
from placerd.core.profile import Block, ModelProfile
from placerd.pipeline.engines.memory import available_bytes
from placerd.pipeline.engines.providers import CPU_ONLY, usable_providers
from placerd.pipeline.engines.run_watch import Run, RunWatch
from placerd.pipeline.engines.stages import StageSession
from placerd.pipeline.model.errors import ModelError
from placerd.pipeline.model.graph import ModelGraph
from placerd.pipeline.model.pictures import picture_input, preprocess
from placerd.pipeline.profiling import cache
from placerd.pipeline.profiling.inputs import made_up_inputs, made_up_tensor
from placerd.pipeline.profiling.transfers import CodecMeter, resized, total_bytes
from placerd.pipeline.protocol.codecs import Tensors
from placerd.pipeline.protocol.description import Preprocessing
from placerd.pipeline.protocol.engine_setup import EngineSetup

# Long enough to span several periods of a CPU quota or of the scheduler.
BATCH_S = 0.1
BATCHES = 5
BLOCK_RUNS = 3
# A slow model gives steady figures from fewer runs.
ENOUGH_S = 2.0
# Of the free memory; the rest is for the other processes on the board.
MEMORY_SHARE = 0.8
# A slow board's rate, from which to expect how long a stage takes before it has been timed.
WORK_PER_S = 1e9


def profile_model(
    graph: ModelGraph,
    *,
    threads: int = 1,
    providers: Sequence[str] = CPU_ONLY,
    cache_dir: Path | None = None,
    clock_ratio: float = 1.0,
    memory_limit_bytes: int | None = None,
    watch: RunWatch | None = None,
) -> ModelProfile:
    """Time the model, or recall an earlier timing, which keeps its own `clock_ratio`."""
    bench = _Bench(graph, threads, providers, memory_limit_bytes, watch)
    path = cache_dir and cache.cache_path(Path(cache_dir), graph, threads, bench.providers)
    if path and (cached := cache.read_profile(path, graph)):
        return cached
    profile = replace(bench.profile(), clock_ratio=clock_ratio)
    # Guesses made while memory was short should not outlive the shortage.
    if path and not bench.oversized:
        cache.write_profile(path, profile)
    return profile


def time_sample(
    graph: ModelGraph,
    *,
    threads: int = 1,
    providers: Sequence[str] = CPU_ONLY,
    memory_limit_bytes: int | None = None,
    watch: RunWatch | None = None,
) -> tuple[Span, float]:
    """The largest stage that fits here and its time in ms, to compare with the head's profile."""
    bench = _Bench(graph, threads, providers, memory_limit_bytes, watch)
    pieces = bench.pieces()
    span = max(pieces, key=lambda piece: sum(e.work for e in graph.estimates[slice(*piece)]))
    tensors = made_up_inputs(graph)
    for block in range(span[0]):
        tensors = bench.run_block(block, tensors)
    return span, bench.fused_ms(span, tensors)


def remeasure_transfers(
    profile: ModelProfile,
    graph: ModelGraph,
    frame: Tensors,
    *,
    preprocessing: Preprocessing | None = None,
    threads: int = 1,
    providers: Sequence[str] = CPU_ONLY,
) -> ModelProfile:
    """Correct the sizes from a real frame, as it arrived: a picture is sent whole as a picture.

    Codec times are scaled with the sizes, so they stay on the profile's clock.
    """
    bench = _Bench(graph, threads, providers, None)
    tensors = preprocess(frame, graph, preprocessing or Preprocessing())
    sizes = []
    transfers = [resized(profile.transfers[0], frame)]
    for block in range(graph.block_count):
        tensors = bench.run_block(block, tensors)
        sizes.append(total_bytes(tensors))
        transfers.append(resized(profile.transfers[block + 1], tensors))
    blocks = (replace(b, output_bytes=n) for b, n in zip(profile.blocks, sizes, strict=True))
    return replace(profile, blocks=tuple(blocks), transfers=tuple(transfers))


class _Bench:
    """Times one model on this board, holding one session at a time."""

    def __init__(
        self,
        graph: ModelGraph,
        threads: int,
        providers: Sequence[str],
        limit_bytes: int | None,
        watch: RunWatch | None = None,
    ) -> None:
        self.providers = usable_providers(tuple(providers))
        self._graph = graph
        self._setup = EngineSetup(threads=threads, lone_threads=threads)
        self._watch = watch or RunWatch()
        self._limit_bytes = limit_bytes or int(MEMORY_SHARE * available_bytes())
        self.oversized = [
            block
            for block, estimate in enumerate(graph.estimates)
            if estimate.memory_bytes > self._limit_bytes
        ]
        # An accelerator's work does not show in this thread's CPU time.
        self._block_clock = time.thread_time if self.providers == CPU_ONLY else time.perf_counter

    def profile(self) -> ModelProfile:
        graph = self._graph
        pieces = self.pieces()
        tensors = made_up_inputs(graph)
        meter = CodecMeter()
        meter.measure(tensors)
        piece_inputs, alone_s, sizes = {}, {}, []
        for block in range(graph.block_count):
            if any(start == block for start, _ in pieces):
                piece_inputs[block] = tensors
            tensors, alone_s[block] = self._time_block(block, tensors)
            sizes.append(total_bytes(tensors))
            meter.measure(tensors)
        times_ms: dict[int, float] = {}
        for start, end in pieces:
            fused_ms = self.fused_ms((start, end), piece_inputs.pop(start))
            total_s = sum(alone_s[block] for block in range(start, end))
            times_ms |= {block: fused_ms * alone_s[block] / total_s for block in range(start, end)}
        ms_per_work = sum(times_ms.values()) / sum(graph.estimates[b].work for b in times_ms)
        blocks = tuple(
            Block(
                time_ms=times_ms.get(block, ms_per_work * estimate.work),
                output_bytes=sizes[block],
                memory_bytes=estimate.memory_bytes,
            )
            for block, estimate in enumerate(graph.estimates)
        )
        return ModelProfile(
            model_id=graph.model_id,
            name=graph.name,
            blocks=blocks,
            transfers=meter.transfers(),
            note=" ".join(self._notes(pieces)) or None,
            picture_size=picture.size if (picture := picture_input(graph)) else None,
            first_split_past_inputs=graph.first_split_past_inputs,
        )

    def pieces(self) -> list[Span]:
        """Stages that each fit in memory, and cover all but the oversized blocks."""
        pieces: list[Span] = []
        for block in range(self._graph.block_count):
            joins = pieces and pieces[-1][1] == block
            if joins and self._graph.memory_bytes((pieces[-1][0], block + 1)) <= self._limit_bytes:
                pieces[-1] = (pieces[-1][0], block + 1)
            elif block not in self.oversized:
                pieces.append((block, block + 1))
        if not pieces:
            smallest = min(estimate.memory_bytes for estimate in self._graph.estimates)
            raise ModelError(
                f"no block of {self._graph.name} fits in memory: the smallest needs "
                f"{smallest / 1e6:.0f} MB, and {self._limit_bytes / 1e6:.0f} MB are free"
            )
        return pieces

    def fused_ms(self, span: Span, tensors: Tensors) -> float:
        """Wall time, as live frames will see it: means within batches, and their median."""
        stage = self._stage(span)
        self._first_run(stage, tensors)
        means_s = _repeat(lambda: _batch_mean_s(lambda: stage.run(tensors)), BATCHES)
        return 1000 * statistics.median(means_s)

    def run_block(self, block: int, tensors: Tensors) -> Tensors:
        if block in self.oversized:
            return self._stand_in(block, tensors)
        return self._first_run(self._stage((block, block + 1)), tensors)

    def _time_block(self, block: int, tensors: Tensors) -> tuple[Tensors, float]:
        if block in self.oversized:
            return self._stand_in(block, tensors), 0.0
        stage = self._stage((block, block + 1))
        outputs = self._first_run(stage, tensors)

        def run_s() -> float:
            started_s = self._block_clock()
            stage.run(tensors)
            return self._block_clock() - started_s

        return outputs, max(min(_repeat(run_s, BLOCK_RUNS)), 1e-7)

    def _stage(self, span: Span) -> StageSession:
        return StageSession(self._graph, span, setup=self._setup, providers=self.providers)

    def _first_run(self, stage: StageSession, tensors: Tensors) -> Tensors:
        work = sum(estimate.work for estimate in self._graph.estimates[slice(*stage.span)])
        run = Run(
            self._watch, usual_s=work / WORK_PER_S, model_id=self._graph.model_id, is_frame=False
        )
        try:
            with run:
                return stage.run(tensors, run)
        except ModelError as error:
            shapes = {name: list(shape) for name, shape in self._graph.input_shapes.items()}
            raise ModelError(
                f"cannot time the model with inputs of the shapes {shapes}; "
                f"pipeline.input_shapes sets others. {error}"
            ) from error

    def _stand_in(self, block: int, tensors: Tensors) -> Tensors:
        """Something like the outputs of a block that is too large to run here."""
        rng = np.random.default_rng(block)
        outputs = {}
        for spec in self._graph.crossing(block + 1):
            shape = self._graph.sizes.known_shape(spec.name)
            if spec.name in tensors:
                outputs[spec.name] = tensors[spec.name]
            elif shape is not None:
                outputs[spec.name] = made_up_tensor(spec.dtype, shape, rng)
            else:
                raise ModelError(
                    f"block {block} of {self._graph.name} does not fit in this node's memory, "
                    "and the sizes of its results are unknown without running it"
                )
        return outputs

    def _notes(self, pieces: list[Span]) -> Iterator[str]:
        graph = self._graph
        if graph.block_count == 1:
            yield "The model has no place worth cutting, so each frame runs whole on one node."
        for name in graph.guessed_inputs:
            shape = list(graph.input_shapes[name])
            yield f"Timed with {name!r} as {shape}; pipeline.input_shapes can give its real size."
        if len(pieces) > 1:
            yield f"Too large for this node's free memory, so timed in {len(pieces)} pieces."
        if self.oversized:
            blocks = ", ".join(map(str, self.oversized))
            yield f"Blocks too large to run here have estimated times: {blocks}."


def _repeat(measure: Callable[[], float], most: int) -> list[float]:
    deadline_s = time.perf_counter() + ENOUGH_S
    figures = [measure()]
    while len(figures) < most and time.perf_counter() < deadline_s:
        figures.append(measure())
    return figures


def _batch_mean_s(run: Callable[[], object]) -> float:
    started_s = time.perf_counter()
    runs = 0
    while (elapsed_s := time.perf_counter() - started_s) < BATCH_S or not runs:
        run()
        runs += 1
    return elapsed_s / runs
