"""What races and checks have found about one model on this board, so that each is held once."""

from pathlib import Path

import msgspec

from placerd.core.plan import Span
from placerd.pipeline.profiling import cache
from placerd.pipeline.protocol.engine_setup import EngineSetup, Race

FORMAT_VERSION = 1


class Check(msgspec.Struct, frozen=True):
    span: Span
    setup: EngineSetup
    fault: str | None


class _StoredFindings(msgspec.Struct):
    version: int
    model_id: str
    race: Race | None
    checks: list[Check]


class Findings:
    """They start empty if their file is absent, damaged or in another format."""

    def __init__(self, path: Path, model_id: str) -> None:
        self.race: Race | None = None
        self.faults: dict[tuple[Span, EngineSetup], str | None] = {}
        """Of each stage that was checked; None if it passed."""
        self._path = path
        self._model_id = model_id
        try:
            stored = msgspec.json.decode(path.read_bytes(), type=_StoredFindings)
        except (OSError, ValueError, msgspec.DecodeError):
            return
        if (stored.version, stored.model_id) == (FORMAT_VERSION, model_id):
            self.race = stored.race
            self.faults = {(check.span, check.setup): check.fault for check in stored.checks}

    def note_race(self, race: Race, whole: Span) -> None:
        self.race = race
        self.faults |= {(whole, e.setup): None if e.agrees else e.note for e in race.entries}

    def save(self) -> None:
        checks = [Check(*stage, fault) for stage, fault in self.faults.copy().items()]
        stored = _StoredFindings(FORMAT_VERSION, self._model_id, self.race, checks)
        cache.write(self._path, stored, what="the choice of engine")
