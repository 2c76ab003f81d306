"""Which peers a head asks for, when several heads share them.

There is no arbiter. A node that lends works for several heads, so each of them just asks it.

Any other node takes one head. Each head leaves such a peer to any rival that needs it more, by a
rule that all apply alike. Every such move evens out the numbers held, so the moves come to an end.
A peer that a head cannot use counts for nothing there, and the head keeps it only while nobody
else would.
"""

import hashlib
from collections import Counter
from collections.abc import Container, Mapping
from typing import NamedTuple

from placerd.core.plan import MAX_NODES
from placerd.daemon.mqtt.protocol import MAX_GUESTS, Announcement, PeerNeed

MAX_PEERS = MAX_NODES - 1
# Longer than a worker's restart or a hiccup of the network.
PATIENCE_S = 15.0
# A firewall may have been opened by then, which only another lease can show.
FORGET_AFTER_S = 1800.0


def choose_peers(
    head: str, own: Announcement, others: Mapping[str, Announcement], *, in_use: Container[str]
) -> list[str]:
    """The peers to keep or ask for. Those in use are the last to be given up."""
    if own.appetite == "none":
        return []

    def preference(peer: str) -> tuple[object, ...]:
        other = others[peer]
        is_new = other.following_of(own.stamp.nonce) is None
        crowd = len(other.guests) if is_new else 0
        is_head = other.appetite != "none"
        unusable = peer in own.unusable_peers
        return (unusable, peer not in in_use, is_head, is_new, crowd, _shuffled(head, peer))

    lenders = [name for name in others if _has_place(own, name, others)]
    exclusive = _choose_exclusive(head, own, others, in_use)
    return sorted(exclusive + lenders, key=preference)[:MAX_PEERS]


def _has_place(own: Announcement, name: str, others: Mapping[str, Announcement]) -> bool:
    """Whether a node lends, and to few enough. An idle head leaves its place to a busy one."""
    lender = others[name]
    if not (lender.lends and _is_allowed(own, name)):
        return False
    ahead = {guest.head for guest in lender.guests if guest.head_nonce != own.stamp.nonce}
    if own.appetite == "idle":
        ahead |= {
            rival
            for rival, other in others.items()
            if other.appetite == "busy" and rival != name and _is_allowed(other, name)
        }
    return len(ahead) < MAX_GUESTS


def _shuffled(head: str, peer: str) -> bytes:
    """Gives each head its own order, so that they seldom ask for the same peer."""
    return hashlib.sha256(f"{head}/{peer}".encode()).digest()


def _choose_exclusive(
    head: str, own: Announcement, others: Mapping[str, Announcement], in_use: Container[str]
) -> list[str]:
    rivals = {name: other for name, other in others.items() if other.appetite != "none"}
    held = Counter(
        holder
        for peer, other in others.items()
        if other.following
        and (holder := other.following.head) in rivals
        and peer not in rivals[holder].unusable_peers
    )

    def preference(peer: str) -> tuple[bool, bool, bool, bytes]:
        is_free = others[peer].following is None
        return (peer in own.unusable_peers, is_free, peer not in in_use, _shuffled(head, peer))

    chosen: list[str] = []
    for peer in sorted((name for name in others if _may_ask(own, name, others)), key=preference):
        claimants = (
            name
            for name, rival in rivals.items()
            if _may_use(rival, peer, others[peer])
            and peer not in rival.unusable_peers
            and held[name] < MAX_PEERS
            and (
                peer in own.unusable_peers
                or _needs_more(rival.appetite, held[name], own.appetite, len(chosen))
            )
        )
        if claimant := min(claimants, key=held.__getitem__, default=None):
            held[claimant] += 1
        elif len(chosen) < MAX_PEERS:
            chosen.append(peer)
    return chosen


def _may_ask(own: Announcement, name: str, others: Mapping[str, Announcement]) -> bool:
    following = others[name].following
    is_free = following is None or following.head_nonce == own.stamp.nonce
    return is_free and not others[name].lends and _may_use(own, name, others[name])


def _is_allowed(head: Announcement, name: str) -> bool:
    return head.allowed_peers is None or name in head.allowed_peers


def _may_use(head: Announcement, name: str, peer: Announcement) -> bool:
    if not _is_allowed(head, name):
        return False
    return peer.appetite == "none" or (peer.appetite == "idle" and head.appetite == "busy")


def _needs_more(rival: PeerNeed, rival_holds: int, own: PeerNeed, own_holds: int) -> bool:
    return rival_holds < own_holds if rival == own else rival == "busy"


class _Failure(NamedTuple):
    first_s: float
    latest_s: float


class PeerFailures:
    """Remembers the peers that a head has leased and could not use."""

    def __init__(self) -> None:
        self.unusable: tuple[str, ...] = ()
        """The peers that have failed for long."""
        # By name and nonce, so that a restart clears a peer's record.
        self._failures: dict[tuple[str, str], _Failure] = {}

    def note(
        self,
        now_s: float,
        nonces: Mapping[str, str],
        *,
        failing: Container[str],
        working: Container[str],
    ) -> None:
        """`nonces` holds every member. One that is neither failing nor working keeps its record."""
        before, self._failures = self._failures, {}
        for peer, nonce in nonces.items():
            failure = before.get((peer, nonce))
            if peer in failing:
                failure = _Failure(failure.first_s if failure else now_s, now_s)
            if failure and peer not in working and now_s - failure.latest_s < FORGET_AFTER_S:
                self._failures[peer, nonce] = failure
        self.unusable = tuple(
            peer
            for (peer, _), failure in self._failures.items()
            if failure.latest_s - failure.first_s > PATIENCE_S
        )
