"""What a source has in view: whether it moves, what is counted, and which frames need the model."""

import math
import threading
import time
from collections.abc import Callable
from typing import Any, NamedTuple

from placerd.pipeline.protocol.description import Description
from placerd.pipeline.protocol.source_messages import SourceScene, SourceSettings
from placerd.pipeline.source.counts import GONE_AFTER_S, SteadyCount, labels_in, unknown_labels
from placerd.pipeline.source.frames import FramePicture
from placerd.pipeline.source.motion import GREY_SIZE, MotionDetector

# The model sees a still scene this often, and more often while a count is in doubt.
STILL_PERIOD_S = 10.0
DOUBT_PERIOD_S = 1.0
# It goes on looking after a movement, so that the last result shows how things came to rest.
AFTER_MOTION_S = 1.0
# The time between two pictures of a folder, if they are read faster than this.
PICTURE_STEP_S = 0.2

_NOT_FINDINGS = "the task's results are not lists of objects with a `label`"


class SceneTime(NamedTuple):
    """When a frame was taken, in the scene's time."""

    time_s: float
    stands_alone: bool
    """The frame before it came long ago or never, so the next may not come soon either."""


class Scene:
    """Any thread may call. Its time is the clock's, except that files may be read ahead of that."""

    def __init__(
        self,
        settings: SourceSettings,
        send: Callable[[SourceScene], None],
        clock: Callable[[], float] = time.monotonic,
    ) -> None:
        self._settings, self._send, self._clock = settings, send, clock
        self._lock = threading.Lock()
        self._ahead_s = self._position_s = 0.0
        self._frame_s = self._looked_s = self._moved_s = -math.inf
        self._had_moved = False
        self._detector = MotionDetector()
        self._description: Description | None = None
        self._counts: dict[str, SteadyCount] = {}
        self._has_counted = False
        self._label_fault: str | None = None
        self._result_fault: str | None = None
        self._sent = SourceScene()

    def begin(self, description: Description) -> None:
        """Frames are about to come, for the first time or after trouble."""
        with self._lock:
            self._detector, self._looked_s = MotionDetector(), -math.inf
            self._follow(description)
            self._tell()

    def advance(self, position_s: float | None) -> SceneTime:
        """Call for each frame, with its place in its video."""
        with self._lock:
            if not self._settings.is_live:
                step_s = PICTURE_STEP_S if position_s is None else position_s - self._position_s
                self._position_s = position_s or 0.0
                self._ahead_s += max(0, self._frame_s + step_s - self._now_s())
            before_s, self._frame_s = self._frame_s, self._now_s()
            return SceneTime(self._frame_s, self._frame_s - before_s > GONE_AFTER_S)

    def is_worth_a_look(self, picture: FramePicture, moment: SceneTime) -> bool:
        if not self._settings.motion or (grey := picture.grey(GREY_SIZE)) is None:
            return True
        now_s = moment.time_s
        with self._lock:
            had_moved, self._had_moved = self._had_moved, self._detector.has_moved(grey, now_s)
            if self._had_moved:
                self._moved_s = now_s
                self._tell()
            is_in_doubt = any(count.is_in_doubt for count in self._counts.values())
            is_due = now_s - self._looked_s >= (DOUBT_PERIOD_S if is_in_doubt else STILL_PERIOD_S)
            if had_moved or is_due or now_s - self._moved_s <= AFTER_MOTION_S:
                self._looked_s = now_s
                return True
            return False

    def note_result(self, result: Any, moment: SceneTime, description: Description) -> None:
        if not self._settings.count:
            return
        labels = labels_in(result, description)
        with self._lock:
            self._follow(description)
            self._result_fault = _NOT_FINDINGS if labels is None else None
            if labels is not None:
                at_once = moment.stands_alone or not self._has_counted
                for label, count in self._counts.items():
                    count.note(labels.count(label), moment.time_s, at_once=at_once)
                self._has_counted = True
            self._tell()

    def tick(self) -> None:
        """Lets motion and counts run out while no frame comes."""
        with self._lock:
            for count in self._counts.values():
                count.expire(self._now_s())
            self._tell()

    def _now_s(self) -> float:
        return self._clock() + self._ahead_s

    def _follow(self, description: Description) -> None:
        """A model that has been swapped in may have other labels."""
        if description is self._description:
            return
        self._description = description
        unknown = unknown_labels(self._settings.count, description)
        self._counts = {
            label: self._counts.get(label) or SteadyCount()
            for label in self._settings.count
            if label not in unknown
        }
        faults = (f"the model has no label {label!r} ({hint})" for label, hint in unknown.items())
        self._label_fault = "; ".join(faults) or None

    def _tell(self) -> None:
        is_moving = self._now_s() - self._moved_s < self._settings.motion_hold_s
        counts = self._counts if self._has_counted else {}
        scene = SourceScene(
            motion=is_moving if self._settings.motion else None,
            counts={label: count.value for label, count in counts.items()},
            count_fault=self._label_fault or self._result_fault,
        )
        if scene != self._sent:
            self._sent = scene
            self._send(scene)
