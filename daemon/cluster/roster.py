"""Who else is on the broker."""

from collections.abc import Container
from dataclasses import dataclass
from typing import TypeVar

from placerd.core.problem import Problem
from placerd.core.signing import MessageError, WrongKeyError, WrongVersionError
from placerd.daemon.mqtt.protocol import SILENT_AFTER_S, Announcement

K = TypeVar("K")

MAX_MEMBERS = 256
MAX_REMEMBERED_RUNS = 4 * MAX_MEMBERS
MAX_COMPLAINTS = 16
COMPLAINT_LIFE_S = 10.0


@dataclass(frozen=True)
class Member:
    announcement: Announcement
    heard_s: float

    def is_silent(self, now_s: float) -> bool:
        return now_s - self.heard_s > SILENT_AFTER_S


class Roster:
    """The latest announcement of each node, and complaints about those that cannot join."""

    def __init__(self, node: str, nonce: str) -> None:
        self._node = node
        self._nonce = nonce
        self.members: dict[str, Member] = {}
        self._uptime_ms_by_nonce: dict[str, int] = {}
        self._contested_s: dict[str, float] = {}
        self._complaints: dict[Problem, float] = {}

    @property
    def problems(self) -> tuple[Problem, ...]:
        return tuple(self._complaints)

    def hear(self, node: str, announcement: Announcement, now_s: float) -> None:
        nonce = announcement.stamp.nonce
        if nonce == self._nonce or not self._is_news(announcement):
            return
        known = self.members.get(node)
        if node == self._node:
            self._complain(_duplicate_id(node), now_s)
        elif known and known.announcement.stamp.nonce != nonce and not known.is_silent(now_s):
            # A twin, or the same node after a crash. It is a twin if the first speaks again.
            self._contested_s[node] = now_s
        elif announcement.leaving:
            self.members.pop(node, None)
        elif known or len(self.members) < MAX_MEMBERS:
            was_contested = self._contested_s.pop(node, None) is not None
            if was_contested and known and known.announcement.stamp.nonce == nonce:
                self._complain(_duplicate_id(node), now_s)
            self.members[node] = Member(announcement, now_s)

    def refuse(self, node: str, error: MessageError, now_s: float) -> None:
        self._complain(refusal_of(node, error), now_s)

    def expire(self, now_s: float, *, linked: Container[str]) -> None:
        """Forget the silent, unless the tensor link shows that only the broker is at fault."""
        self.members = {
            node: member
            for node, member in self.members.items()
            if node in linked or not member.is_silent(now_s)
        }
        self._contested_s = _younger(self._contested_s, now_s - SILENT_AFTER_S)
        self._complaints = _younger(self._complaints, now_s - COMPLAINT_LIFE_S)

    def _is_news(self, announcement: Announcement) -> bool:
        stamp, seen = announcement.stamp, self._uptime_ms_by_nonce
        if stamp.uptime_ms <= seen.get(stamp.nonce, -1):
            return False
        seen.pop(stamp.nonce, None)
        seen[stamp.nonce] = stamp.uptime_ms
        if len(seen) > MAX_REMEMBERED_RUNS:
            del seen[next(iter(seen))]
        return True

    def _complain(self, problem: Problem, now_s: float) -> None:
        if problem in self._complaints or len(self._complaints) < MAX_COMPLAINTS:
            self._complaints[problem] = now_s


def _younger(times_s: dict[K, float], oldest_s: float) -> dict[K, float]:
    return {key: time_s for key, time_s in times_s.items() if time_s > oldest_s}


def _duplicate_id(node: str) -> Problem:
    return Problem(
        code="duplicate_id",
        message=f"Two nodes call themselves {node}.",
        fix="Give each its own node.id or hostname; a cloned SD card keeps the old one.",
    )


def refusal_of(node: str, error: MessageError) -> Problem:
    if isinstance(error, WrongKeyError):
        return Problem(
            code="wrong_key",
            message=f"Node {node} has another cluster key.",
            fix="Copy one cluster.key_file to every node, or give them different cluster.names.",
        )
    if isinstance(error, WrongVersionError):
        return Problem(
            code="wrong_protocol",
            message=f"Node {node} speaks {error}.",
            fix="Upgrade the older of the two.",
        )
    return Problem(
        code="bad_announcement",
        message=f"Node {node} sent an unreadable announcement.",
        fix="Run the same version on every node.",
    )
