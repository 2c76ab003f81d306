"""Chooses an int8 version of a model, checks it, and writes it if it is faster and agrees."""

import contextlib
import logging
import shutil
import statistics
import tempfile
import time
from collections.abc import Iterable, Iterator, Mapping, Sequence
from dataclasses import dataclass
from pathlib import Path

import numpy as np
from msgspec import Struct

from placerd.core.errors import PlacerdError
from placerd.pipeline.describe import describe
from placerd.pipeline.engines.stages import StageSession
from placerd.pipeline.model.errors import ModelError
from placerd.pipeline.model.graph import ModelGraph
from placerd.pipeline.model.pictures import PICTURE, preprocess
from placerd.pipeline.model.store import ModelStore
from placerd.pipeline.protocol.codecs import Tensors
from placerd.pipeline.protocol.description import TaskSettings
from placerd.pipeline.quantizing.agreement import AGREEMENTS, Agreement
from placerd.pipeline.quantizing.convert import Converter
from placerd.pipeline.quantizing.samples import Samples
from placerd.pipeline.result_decoder import ResultDecoder
from placerd.support.files import replacing

log = logging.getLogger(__name__)

# Errors in the first layers do the most harm. These shares of the arithmetic, from the start of
# the model, are left in float in turn, until the rest can be expected to agree.
FLOAT_SHARES = (0, 0.3, 0.5, 0.75)
# A smaller gain is within the noise of timing, and not worth any error.
MIN_SPEED_RATIO = 1.05
TIMING_ROUNDS = 7
ROUND_S = 0.05

Shapes = Mapping[str, Sequence[int]]


class Report(Struct, frozen=True, kw_only=True):
    """What `placerd quantize --json` prints."""

    speed_ratio: float
    """The copy's frames a second over the original's, on one thread of ONNX Runtime here."""
    agreement_ratio: float
    written: bool
    reason: str | None
    """Why nothing was written."""
    measure: str
    min_agreement_ratio: float
    float_ratio: float
    """The share of the arithmetic, from the start of the model, that was left in float."""
    calibration_pictures: int
    check_pictures: int
    unreadable_pictures: int
    blocks: int


@dataclass(frozen=True)
class _Copy:
    path: Path
    graph: ModelGraph
    float_ratio: float
    speed_ratio: float


def quantize(
    model: Path,
    pictures: Path,
    output: Path,
    *,
    settings: TaskSettings,
    input_shapes: Shapes,
    min_agreement_ratio: float | None = None,
    seed: int = 0,
) -> Report:
    """`seed` decides which pictures are calibrated on. Only those sway the choice of a copy."""
    with tempfile.TemporaryDirectory(prefix="placerd-") as folder:
        trial = _Trial(model, pictures, settings, input_shapes, Path(folder), seed)
        minimum = trial.kind.usual_minimum if min_agreement_ratio is None else min_agreement_ratio
        # A copy that is expected only just to pass would fail half of the checks.
        copy = trial.choose(aim_ratio=(1 + minimum) / 2)
        agreement = trial.compare(_whole(copy.graph), trial.samples.for_check())
        reason = _objection(copy.speed_ratio, agreement.ratio(), minimum)
        if reason is None:
            with replacing(output) as draft:
                shutil.copyfile(copy.path, draft)
    return Report(
        speed_ratio=round(copy.speed_ratio, 3),
        agreement_ratio=round(agreement.ratio(), 4),
        written=reason is None,
        reason=reason,
        measure=agreement.measure,
        min_agreement_ratio=minimum,
        float_ratio=round(copy.float_ratio, 2),
        calibration_pictures=trial.samples.calibration_count,
        check_pictures=agreement.picture_count,
        unreadable_pictures=trial.samples.unreadable_count,
        blocks=copy.graph.block_count,
    )


class _Trial:
    """An original and its pictures. Every model runs as a node would run it."""

    def __init__(
        self,
        model: Path,
        pictures: Path,
        settings: TaskSettings,
        input_shapes: Shapes,
        scratch: Path,
        seed: int,
    ) -> None:
        self._model, self._scratch = model, scratch
        self._store = ModelStore(scratch / "store", limit_bytes=0)
        self._graph = self._store.open(self._store.add(model), input_shapes)
        description = describe(self._graph, settings)
        if description.task not in AGREEMENTS:
            raise PlacerdError(
                f"only the results of classify and yolo can be compared, not of {description.task}"
            )
        self.kind = AGREEMENTS[description.task]
        self._decoder = ResultDecoder(description)
        self.samples = Samples(pictures, self._prepare, scratch, seed=seed)
        self._original = _whole(self._graph)
        self._frame = next(self.samples.for_calibration())
        # Outputs that cannot be read are refused now, and not after minutes of work.
        self.compare(self._original, [self._frame])

    def choose(self, *, aim_ratio: float) -> _Copy:
        """The first copy that is expected to agree that well, or else the last that is faster."""
        shapes, calibration = self._graph.input_shapes, self.samples.for_calibration
        with self._explained():
            converter = Converter(self._model, shapes, calibration, self._scratch)
        chosen = None
        for share in FLOAT_SHARES:
            path = self._scratch / f"int8-{share}.onnx"
            with self._explained():
                float_ratio = converter.write(path, float_share=share)
            graph = self._store.open(self._store.add(path), shapes)
            session = _whole(graph)
            copy = _Copy(path, graph, float_ratio, self._speed_ratio(session))
            if copy.speed_ratio < MIN_SPEED_RATIO:
                return chosen or copy
            chosen, expected = copy, self.compare(session, calibration()).expected_ratio()
            log.info(
                "with %.0f%% left in float: %.2f times as fast, and expected to agree %.1f%%",
                *(100 * float_ratio, copy.speed_ratio, 100 * expected),
            )
            if expected >= aim_ratio:
                break
        return copy

    def compare(self, copy: StageSession, frames: Iterable[Tensors]) -> Agreement:
        agreement = self.kind(self._decoder)
        for frame in frames:
            agreement.add(self._original.run(frame), copy.run(frame))
        return agreement

    def _prepare(self, file: bytes) -> Tensors:
        picture = {PICTURE: np.frombuffer(file, np.uint8)}
        return preprocess(picture, self._graph, self._decoder.description.preprocessing)

    def _speed_ratio(self, copy: StageSession) -> float:
        """By this thread's CPU time and in alternate turns, so that other work hardly sways it."""

        def frame_s(session: StageSession) -> float:
            started_s, runs = time.thread_time(), 0
            while time.thread_time() - started_s < ROUND_S or not runs:
                session.run(self._frame)
                runs += 1
            return (time.thread_time() - started_s) / runs

        copy.run(self._frame)
        ratios = (frame_s(self._original) / frame_s(copy) for _ in range(TIMING_ROUNDS))
        return statistics.median(ratios)

    @contextlib.contextmanager
    def _explained(self) -> Iterator[None]:
        """The quantiser raises errors of every kind for a graph that it cannot handle."""
        try:
            yield
        except Exception as error:
            reason = str(error) or repr(error)
            raise ModelError(f"cannot quantise {self._model}: {reason}") from error


def _whole(graph: ModelGraph) -> StageSession:
    return StageSession(graph, (0, graph.block_count))


def _objection(speed_ratio: float, agreement_ratio: float, minimum: float) -> str | None:
    faults = []
    if speed_ratio < MIN_SPEED_RATIO:
        faults.append(f"is not clearly faster here ({speed_ratio:.2f} times the speed)")
    if agreement_ratio < minimum:
        faults.append(f"agrees {agreement_ratio:.1%}, below the {minimum:.0%} of --min-agreement")
    return f"the int8 model {' and '.join(faults)}" if faults else None
