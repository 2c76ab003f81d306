"""Counts of labels that do not flicker when a model misses an object, or imagines one."""

import collections
import difflib
from collections.abc import Collection
from dataclasses import dataclass
from typing import Any

from placerd.pipeline.protocol.description import Description
from placerd.pipeline.tasks import BUILT_IN_TASKS

# As in Frigate, an object is counted from its second frame, and until it has been unseen for 5 s.
GONE_AFTER_S = 5.0
GONE_AFTER_FRAMES = 2


@dataclass
class _Misses:
    """The frames in a row that have lacked one of the counted objects."""

    frames: int = 0
    since_s: float = 0.0


class SteadyCount:
    """Of one label. Objects are not told apart: the second is missed when a frame has only one."""

    def __init__(self) -> None:
        self._objects: list[_Misses] = []
        self._recent: collections.deque[int] = collections.deque([0, 0, 0], maxlen=3)

    @property
    def value(self) -> int:
        return len(self._objects)

    @property
    def is_in_doubt(self) -> bool:
        return self._recent[-1] != self.value

    def note(self, found: int, now_s: float, *, at_once: bool = False) -> None:
        """With `at_once`, new objects need no second frame."""
        self._recent.append(found)
        believed = found if at_once else min(found, sorted(self._recent)[1])
        self._objects += [_Misses() for _ in range(believed - self.value)]
        for misses in self._objects[:found]:
            misses.frames = 0
        for misses in self._objects[found:]:
            misses.since_s = misses.since_s if misses.frames else now_s
            misses.frames += 1
        self.expire(now_s)

    def expire(self, now_s: float) -> None:
        self._objects = [
            misses
            for misses in self._objects
            if misses.frames < GONE_AFTER_FRAMES or now_s - misses.since_s < GONE_AFTER_S
        ]


def labels_in(result: Any, description: Description) -> list[str] | None:
    """One for each thing that a result says is there. None if it is no list of findings."""
    if description.task == "classify":
        # The classes after the first are only runners-up.
        best = result[0]
        return [best["label"]] if best["score"] >= description.settings.min_score else []
    if isinstance(result, list) and all(isinstance(f, dict) and "label" in f for f in result):
        return [str(finding["label"]) for finding in result]
    return None


def unknown_labels(wanted: Collection[str], description: Description) -> dict[str, str]:
    """Those that the model can never report, each with a hint. A user's task may report any."""
    if description.task not in BUILT_IN_TASKS:
        return {}
    names = description.labels
    class_count = description.output_format.class_count or max(names, default=-1) + 1

    def is_unnamed_class(label: str) -> bool:
        if not (label.isdecimal() and label == str(int(label[:9]))):
            return False
        return int(label) not in names and (not class_count or int(label) < class_count)

    return {
        label: _hint(label, names)
        for label in wanted
        if label not in names.values() and not is_unnamed_class(label)
    }


def _hint(label: str, names: dict[int, str]) -> str:
    if not names:
        return "its classes have only numbers, until `labels` names them"
    by_folded = {name.casefold(): name for name in names.values()}
    if close := difflib.get_close_matches(label.casefold(), by_folded, n=1):
        return f"did you mean {by_folded[close[0]]!r}?"
    return "it has " + ", ".join(list(names.values())[:5]) + (", …" if len(names) > 5 else "")
