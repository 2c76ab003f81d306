"""What control knows of the models in its worker, and what it hands on to the next worker."""

import threading
from collections import Counter
from collections.abc import Collection

from msgspec.structs import replace

from placerd.core.problem import Problem
from placerd.core.profile import ModelProfile
from placerd.daemon.children.worker_health import FrameHealth, ending
from placerd.pipeline.protocol.messages import (
    ModelInService,
    ModelLoading,
    ModelRefused,
    ModelSettings,
    Profiled,
    Revision,
    RunStuck,
    Survived,
    Trying,
    WorkerSettings,
)

# One death while a file is loaded may have had another cause, so it takes two.
STRIKES_FOR_A_DEATH = 5
STRIKES_TO_REFUSE = 2 * STRIKES_FOR_A_DEATH
# Beside a frame that may be the cause, it is this many: a client sends a deadly frame five times.
STRIKES_BESIDE_A_FRAME = 1


class ModelRecord:
    """One name. It outlives a worker, since the next one goes on with the same revision."""

    def __init__(self) -> None:
        self.wanted: ModelSettings | None = None
        self.revision: Revision | None = None
        """In service. None, like `profile`, until the model is loaded."""
        self.profile: ModelProfile | None = None
        self.refusal: ModelRefused | None = None
        self.health = FrameHealth()

    @property
    def is_swapping(self) -> bool:
        settled = [each.settings for each in (self.revision, self.refusal) if each]
        return self.revision is not None and self.wanted not in settled

    def note(self, event: ModelInService | ModelRefused) -> None:
        if isinstance(event, ModelRefused):
            self.refusal = event
            if not event.is_swap:
                self.revision = self.profile = None
            return
        # A new worker starts with the old revision, which does not outdate a later refusal.
        if self.refusal and self.refusal.settings.reloads <= event.revision.settings.reloads:
            self.refusal = None
        is_same = self.revision is not None and self.revision.id == event.revision.id
        self.revision = event.revision
        if not is_same:
            self.note_profile(Profiled(event.revision.id, event.profile))

    def note_profile(self, event: Profiled) -> None:
        if self.revision and self.revision.id == event.revision:
            self.profile = event.profile
            self.health.model_s = event.profile.time_ms(0, event.profile.block_count) / 1000

    def problems(self, now_s: float) -> list[Problem]:
        refusal, problems = self.refusal, self.health.problems(now_s)
        if refusal is None:
            return problems
        if not refusal.is_swap:
            fix = "Mend the model's file or its keys in the config, and reload."
            return [Problem(code="model", message=refusal.error, fix=fix), *problems]
        refused = Problem(
            code="swap_refused",
            message=f"{refusal.settings.path} was not swapped in: {refusal.error.rstrip('.')}.",
            fix="The earlier model goes on answering. Mend the new one, and reload again.",
        )
        return [refused, *problems]


class Succession:
    """Keeps a new worker to the last one's models, and from files that killed it. Thread-safe."""

    def __init__(self) -> None:
        self._lock = threading.Lock()
        self._names: set[str] = set()
        self._revisions: dict[str, Revision] = {}
        self._refusals: dict[str, ModelRefused] = {}
        self._loading: ModelLoading | None = None
        self._first_frames: set[Trying] = set()  # Under way, on models that are in service.
        self._strikes: Counter[tuple[str, int]] = Counter()

    def brief(self, settings: WorkerSettings) -> WorkerSettings:
        with self._lock:
            return replace(settings, revisions=dict(self._revisions), refusals=dict(self._refusals))

    def note_names(self, names: Collection[str]) -> bool:
        """Forget the models that have been removed. True if there were any."""
        with self._lock:
            removed, self._names = self._names - set(names), set(names)
            for name in removed:
                self._revisions.pop(name, None)
                self._refusals.pop(name, None)
            return bool(removed)

    def note(self, event: object) -> ModelRefused | None:
        """Takes a worker's event or exit status. Returns a refusal that the worker cannot give."""
        with self._lock:
            match event:
                case ModelLoading():
                    self._loading = event
                case ModelInService() if event.name in self._names:
                    self._loading, self._revisions[event.name] = None, event.revision
                case ModelRefused() if event.name in self._names:
                    self._loading = None
                    if event.is_swap:
                        self._refusals[event.name] = event
                case Trying(frame_crc=int()):
                    if any(each.model_id == event.model_id for each in self._revisions.values()):
                        self._first_frames.add(event)
                case Survived():
                    self._first_frames.discard(event.trial)
                case RunStuck():
                    self._loading = None  # The worker has said why it will exit.
                case int():
                    return self._blame(event)
            return None

    def _blame(self, status: int) -> ModelRefused | None:
        loading, self._loading = self._loading, None
        first_frames, self._first_frames = self._first_frames, set()
        if loading is None or loading.name not in self._names:
            return None
        name, is_swap = loading.name, loading.name in self._revisions
        attempt = (name, loading.settings.reloads)
        self._strikes[attempt] += STRIKES_BESIDE_A_FRAME if first_frames else STRIKES_FOR_A_DEATH
        # A node's only model is tried for ever: memory may come free, and nothing else is at stake.
        harms_others = is_swap or len(self._names) > 1
        if not harms_others or self._strikes[attempt] < STRIKES_TO_REFUSE:
            return None
        error = f"loading it keeps ending the worker; the last time, {ending(status)}"
        self._refusals[name] = ModelRefused(name, loading.settings, error, is_swap)
        return self._refusals[name]
