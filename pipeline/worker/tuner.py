"""Chooses the engine and the slots for one model, while its frames flow on ONNX Runtime.

The race picks a setup for the whole model. A stage then moves to another engine only once a
throwaway process has built those very blocks on it, and has found that they agree.
"""

import asyncio
import contextlib
import logging
import os
import threading
import time
from collections.abc import Callable, Sequence
from pathlib import Path

from msgspec.structs import replace

from placerd.core.plan import Span
from placerd.pipeline.engines import setups
from placerd.pipeline.engines.interface import openvino_version
from placerd.pipeline.model.graph import ModelGraph
from placerd.pipeline.profiling import cache
from placerd.pipeline.profiling.findings import Findings
from placerd.pipeline.profiling.race import winner
from placerd.pipeline.profiling.trials import NoOutcomeError, check_apart, race_apart
from placerd.pipeline.protocol.engine_setup import EngineReport, EngineSettings, EngineSetup, Race
from placerd.pipeline.runtime.context import WorkerContext

log = logging.getLogger(__name__)

NOT_INSTALLED = "OpenVINO is not installed"
# A race waits this long for the model's first stage, and for other models that are loading.
SETTLE_S = 0.5
# With a named engine, a new stage waits this long for its check before it starts on ONNX Runtime.
MAX_WAIT_FOR_CHECK_S = 5.0
# A race that was skipped, or held beside other work, gets one more try when the load is this low.
QUIET_LOAD_PER_CORE = 0.15
LOOK_FOR_QUIET_EVERY_S = 60.0


class Tuner:
    """Make it on the loader thread, as it reads files. All else is for the event loop."""

    def __init__(self, context: WorkerContext, graph: ModelGraph, settings: EngineSettings) -> None:
        self.usual = setups.usual_setup(settings, graph)
        self._context = context
        self._graph = graph
        self._named = setups.named_setup(settings, self.usual)
        self._bar = context.settings.engine_crashes.get(graph.model_id)
        """Why nothing but the usual setup may be used."""
        if self._named != self.usual and not openvino_version():
            self._bar = NOT_INSTALLED
        self._contenders = [] if self._bar else setups.contenders(settings, graph, self.usual)
        conditions = (self.usual, self._contenders, setups.core_count(), openvino_version())
        folder = Path(context.settings.state_dir) / "engines"
        self._found = Findings(cache.path_for(folder, graph, *conditions), graph.model_id)
        self._is_racing = bool(self._contenders) and not self._found.race
        self._no_race: str | None = None
        # Unlike a check's faults, these may pass, so they last only as long as this object.
        self._failures: dict[tuple[Span, EngineSetup], str] = {}
        self._checking_since_s: dict[tuple[Span, EngineSetup], float] = {}
        self._on_change: Callable[[], None] = lambda: None
        self._tasks: list[asyncio.Task[None]] = []
        self._stopped = threading.Event()

    @property
    def chosen(self) -> EngineSetup:
        if self._bar:
            return self.usual
        if not self._found.race:
            return self._named
        engine = self._named.engine if self._named != self.usual else None
        best = winner(self._found.race, engine).setup
        return best if engine in (None, best.engine) else self._named

    def start(self, on_change: Callable[[], None]) -> None:
        self._on_change = on_change
        if self._contenders:
            self._tasks.append(asyncio.create_task(self._race_as_needed()))

    def stop(self) -> None:
        self._stopped.set()
        for task in self._tasks:
            task.cancel()

    def setup_for(self, span: Span, built: EngineSetup | None) -> EngineSetup | None:
        """What a stage should be on now; None if it should wait. This starts any check it needs."""
        for setup in self._preferences():
            if self._fault(span, setup):
                continue
            if setup.engine == self.usual.engine or (span, setup) in self._found.faults:
                return setup
            waited_s = time.monotonic() - self._check_soon(span, setup)
            should_wait = self._named != self.usual and waited_s < MAX_WAIT_FOR_CHECK_S
            if built and not self._fault(span, built):
                return built
            return None if should_wait and not built else self.usual
        return self.usual

    def reject(self, span: Span, setup: EngineSetup, reason: str) -> None:
        """A setup that had passed its check has failed in the worker."""
        if (span, setup) not in self._failures:
            log.warning("leaving %s for blocks %d:%d: %s", setup.engine, *span, reason)
            self._failures[span, setup] = reason

    def report(self, spans: Sequence[Span]) -> EngineReport:
        faults = {span: self._fault(span, self.chosen) for span in spans}
        notes = [f"blocks {s[0]}:{s[1]} fell back: {fault}" for s, fault in faults.items() if fault]
        is_refused = bool(self._bar or (notes and self._named != self.usual))
        return EngineReport(
            is_racing=self._is_racing,
            race=self._found.race,
            notes=tuple(filter(None, (self._bar, self._no_race, *notes))),
            is_refused=is_refused,
        )

    def speedup(self, setup: EngineSetup) -> float:
        """Of a lone frame, over the usual setup, on which the model was timed."""
        entries = self._found.race.entries if self._found.race else ()
        times_ms = {entry.setup: entry.lone_ms for entry in entries if entry.agrees}
        return times_ms[self.usual] / times_ms[setup] if setup in times_ms else 1.0

    def _preferences(self) -> tuple[EngineSetup, ...]:
        return self.chosen, replace(self.chosen, compute_precision="exact")

    def _fault(self, span: Span, setup: EngineSetup) -> str | None:
        return self._failures.get((span, setup)) or self._found.faults.get((span, setup))

    def _check_soon(self, span: Span, setup: EngineSetup) -> float:
        """Returns when the check was first asked for."""
        if (span, setup) not in self._checking_since_s:
            self._checking_since_s[span, setup] = time.monotonic()
            self._tasks.append(asyncio.create_task(self._check(span, setup)))
        return self._checking_since_s[span, setup]

    async def _check(self, span: Span, setup: EngineSetup) -> None:
        impatience = asyncio.get_running_loop().call_later(MAX_WAIT_FOR_CHECK_S, self._on_change)
        try:
            async with self._context.trials.checking:
                fault = await asyncio.to_thread(
                    check_apart, self._graph, span, setup, self._stopped.is_set
                )
        except NoOutcomeError as error:
            self.reject(span, setup, f"there was no check, because {error}")
        else:
            if fault:
                log.warning("not using %s for blocks %d:%d: %s", setup.engine, *span, fault)
            self._found.faults[span, setup] = fault
            await asyncio.to_thread(self._found.save)
        finally:
            impatience.cancel()
        self._on_change()

    async def _race_as_needed(self) -> None:
        if not self._found.race:
            try:
                await self._adopt(await self._race())
            except NoOutcomeError as error:
                self._no_race = f"there was no race, because {error}"
                log.warning("%s: %s", self._graph.name, self._no_race)
            self._is_racing = False
            self._on_change()
        if not (self._found.race and self._found.race.was_quiet):
            await _until_quiet()
            with contextlib.suppress(NoOutcomeError):
                if (again := await self._race()).was_quiet or not self._found.race:
                    await self._adopt(again)
                    self._on_change()

    async def _race(self) -> Race:
        turns = self._context.trials
        async with turns.racing:
            while True:
                await asyncio.sleep(SETTLE_S)
                if self._must_rest:
                    raise NoOutcomeError("the board is at its limit of heat or power")
                if not (turns.is_timing or turns.checking.locked()) and (
                    race := await self._race_unless_called_off()
                ):
                    return race

    async def _race_unless_called_off(self) -> Race | None:
        stop = self._context.trials.stop_race = threading.Event()

        def should_stop() -> bool:
            if self._must_rest:
                stop.set()
            return stop.is_set()

        try:
            return await asyncio.to_thread(
                race_apart, self._graph, self.usual, self._contenders, should_stop
            )
        except NoOutcomeError:
            if stop.is_set():
                return None
            raise
        finally:
            stop.set()

    @property
    def _must_rest(self) -> bool:
        return self._context.orders.shedding or bool(self._context.allowance.cores)

    async def _adopt(self, race: Race) -> None:
        self._no_race = None
        self._found.note_race(race, (0, self._graph.block_count))
        await asyncio.to_thread(self._found.save)
        for note in dict.fromkeys(entry.note for entry in race.entries if entry.note):
            log.info("%s: %s", self._graph.name, note)
        log.info("%s will run on %s", self._graph.name, self.chosen.summary)


async def _until_quiet() -> None:
    await asyncio.sleep(LOOK_FOR_QUIET_EVERY_S)
    while os.getloadavg()[0] > QUIET_LOAD_PER_CORE * setups.core_count():
        await asyncio.sleep(LOOK_FOR_QUIET_EVERY_S)
