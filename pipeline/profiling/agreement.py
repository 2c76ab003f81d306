"""Checks an engine's outputs against ONNX Runtime's, on inputs that tell right from wrong."""

import contextlib
from concurrent.futures import ThreadPoolExecutor
from typing import NamedTuple

import numpy as np

from placerd.core.plan import Span
from placerd.pipeline.engines.interface import TITLES
from placerd.pipeline.engines.stages import StageSession
from placerd.pipeline.model.errors import ModelError
from placerd.pipeline.model.graph import ModelGraph
from placerd.pipeline.model.pictures import picture_input
from placerd.pipeline.profiling.inputs import made_up_inputs, noisy_inputs
from placerd.pipeline.protocol.codecs import Array, Tensors
from placerd.pipeline.protocol.engine_setup import ComputePrecision, EngineSetup


class _Tolerance(NamedTuple):
    tensor_ratio: float
    """Of the largest value in the tensor."""
    row_ratio: float
    """Of the largest in the row. A detector's scores share a tensor with its boxes' pixels."""
    row_floor: float
    """Engines approximate a sigmoid's tails in their own ways."""


TOLERANCES: dict[ComputePrecision, _Tolerance] = {
    "exact": _Tolerance(1e-4, 1e-2, 1e-5),
    "float16": _Tolerance(1e-2, 1e-1, 1e-3),
}
# The largest value of a shorter row may be near zero by chance.
MIN_ROW_LENGTH = 64
# Where a ranking is cut off, engines may keep different ones of several entries that all but tie.
RANKING_TAIL_RATIO = 0.1
MAX_RANKING_VALUES = 1 << 15


class Reference:
    """Some frames as they reach a stage, and what ONNX Runtime makes of each."""

    def __init__(self, graph: ModelGraph, stage: StageSession) -> None:
        self._graph = graph
        self._is_last = stage.span[1] == graph.block_count
        self._ranks = any(node.op_type == "TopK" for node in graph.extract(stage.span).graph.node)
        self._frames, self._expected = _accepted(stage, _frames_at(graph, stage.span[0]))

    @property
    def usual_frame(self) -> Tensors:
        return self._frames[0]

    def fault_of(self, stage: StageSession) -> str | None:
        """Each frame runs alone, and twice with every slot in use: a fault may show in only one."""
        title, slots = TITLES[stage.setup.engine], stage.setup.parallel_frames
        alone = list(range(len(self._frames)))
        together = [index % len(alone) for index in range(2 * max(slots, len(alone)))]
        try:
            results = list(map(stage.run, self._frames))
            with ThreadPoolExecutor(slots) as pool:
                results += pool.map(stage.run, (self._frames[case] for case in together))
        except ModelError as error:
            return f"on {title}, {error}"
        for case, result in zip(alone + together, results, strict=True):
            if error_text := self._difference(result, case, stage.setup.compute_precision):
                return f"{title} does not agree with ONNX Runtime: {error_text}"
        return None

    def doubt(self, precision: ComputePrecision) -> str | None:
        """Why agreement on these frames says too little about the user's."""
        takes_integers = any(spec.dtype in ("int32", "int64") for spec in self._graph.inputs)
        if takes_integers and not picture_input(self._graph):
            return "the model takes indices, and only ONNX Runtime refuses one that is out of range"
        is_blank = any(not any(e[name].any() for e in self._expected) for name in self._expected[0])
        if is_blank or not any(self._difference(e, 0, precision) for e in self._expected[1:]):
            return "the test frames all give the same outputs, so a wrong answer would not show"
        return None

    def _difference(self, actual: Tensors, case: int, precision: ComputePrecision) -> str | None:
        for name, expected in self._expected[case].items():
            text = difference(actual[name], expected, precision, by_row=self._is_last)
            if text and not (self._ranks and same_ranking(actual[name], expected, precision)):
                return f"{name!r} {text}"
        return None


def check(graph: ModelGraph, span: Span, setup: EngineSetup) -> str | None:
    """Why this setup must not run these blocks, or None if it may."""
    reference = Reference(graph, StageSession(graph, span))
    try:
        return reference.fault_of(StageSession(graph, span, setup))
    except ModelError as error:
        return str(error)


def difference(
    actual: Array, expected: Array, precision: ComputePrecision, *, by_row: bool
) -> str | None:
    """How two arrays differ, unless that is by rounding alone."""
    if (actual.dtype, actual.shape) != (expected.dtype, expected.shape):
        wanted = f"{expected.dtype}{list(expected.shape)}"
        return f"is {actual.dtype}{list(actual.shape)} and not {wanted}"
    is_measurable = np.isfinite(expected) & (expected.dtype.kind == "f")
    if not np.array_equal(actual[~is_measurable], expected[~is_measurable], equal_nan=True):
        return "has other values"
    actual, expected = (np.where(is_measurable, a, 0).astype(float) for a in (actual, expected))
    errors = np.abs(actual - expected)
    is_wrong = ~(errors <= _limits(expected, precision, by_row=by_row))
    return f"is off by {np.max(errors, where=is_wrong, initial=0):.2g}" if is_wrong.any() else None


def same_ranking(actual: Array, expected: Array, precision: ComputePrecision) -> bool:
    """Whether two lists of the best objects, as [batch, object, value], hold the same ones.

    Rounding changes the order of objects whose scores are all but equal.
    """
    is_alike = (actual.dtype, actual.shape) == (expected.dtype, expected.shape)
    is_list = expected.ndim == 3 and 0 < expected.size <= MAX_RANKING_VALUES
    if not (is_alike and is_list and expected.dtype.kind == "f"):
        return False
    leaders = expected.shape[1] - int(RANKING_TAIL_RATIO * expected.shape[1])
    for ours, theirs in zip(actual, expected, strict=True):
        limits = _limits(theirs, precision, by_row=True)
        matches = np.array([(np.abs(theirs - entry) <= limits).all(axis=1) for entry in ours])
        if not (matches[:leaders].any(axis=1).all() and matches[:, :leaders].any(axis=0).all()):
            return False
    return True


def _limits(expected: Array, precision: ComputePrecision, *, by_row: bool) -> Array:
    sizes, tolerance = np.abs(expected), TOLERANCES[precision]
    limits = tolerance.tensor_ratio * sizes.max(initial=0)
    if by_row and expected.size and max(expected.shape, default=0) >= MIN_ROW_LENGTH:
        row_peaks = sizes.max(axis=int(np.argmax(expected.shape)), keepdims=True)
        limits = np.minimum(limits, tolerance.row_ratio * row_peaks + tolerance.row_floor)
    return np.asarray(limits)


def _frames_at(graph: ModelGraph, split: int) -> list[Tensors]:
    """One block at a time, since this node may have no room for more."""
    frames = [made_up_inputs(graph), made_up_inputs(graph, seed=1), noisy_inputs(graph)]
    for block in range(split):
        _, frames = _accepted(StageSession(graph, (block, block + 1)), frames)
    return frames


def _accepted(stage: StageSession, frames: list[Tensors]) -> tuple[list[Tensors], list[Tensors]]:
    """The frames that the stage takes, and its outputs. It must take the first."""
    taken, outputs = frames[:1], [stage.run(frames[0])]
    for frame in frames[1:]:
        with contextlib.suppress(ModelError):
            outputs.append(stage.run(frame))
            taken.append(frame)
    return taken, outputs
