"""This node's part in the cluster: its heartbeat, the lease it is under, the offers it makes."""

import contextlib
import threading
import time
from collections.abc import Callable, Container, Mapping
from dataclasses import dataclass, field

import msgspec

from placerd.core.board import BoardState
from placerd.core.names import is_node_name
from placerd.core.problem import Problem
from placerd.core.signing import MessageError, Signer
from placerd.daemon.cluster.lease import Lease
from placerd.daemon.cluster.recruiting import choose_peers
from placerd.daemon.cluster.roster import Member, Roster
from placerd.daemon.mqtt.broker import Broker, MqttMessage
from placerd.daemon.mqtt.protocol import (
    HEARTBEAT_S,
    Announcement,
    Following,
    LeaseOffer,
    PeerNeed,
    Stamper,
    Terms,
    Topics,
)
from placerd.support.addresses import Address
from placerd.support.periodic import Cadence


@dataclass(frozen=True)
class Survey:
    """The cluster at one moment. The default is a node on its own."""

    members: dict[str, Member] = field(default_factory=dict)
    followers: dict[str, Following] = field(default_factory=dict)
    """The members that have accepted this node's offer."""
    lease: LeaseOffer | None = None
    """The offer that this node has accepted."""
    problems: tuple[Problem, ...] = ()

    @property
    def terms(self) -> Terms | None:
        return self.lease.terms if self.lease else None

    @property
    def follower_addresses(self) -> dict[str, Address]:
        return {name: self.members[name].announcement.address for name in self.followers}

    @property
    def announcements(self) -> dict[str, Announcement]:
        return {name: member.announcement for name, member in self.members.items()}


class Cluster:
    """Messages arrive on the broker's thread; the agent's loop calls everything else."""

    def __init__(
        self,
        node: str,
        *,
        broker: Broker,
        topics: Topics,
        signer: Signer,
        stamper: Stamper,
        address: Callable[[], Address],
        wake: Callable[[], None],
    ) -> None:
        self._node = node
        self._broker = broker
        self._topics = topics
        self._signer = signer
        self._stamper = stamper
        self._address = address
        self._wake = wake
        self._lock = threading.Lock()
        self._roster = Roster(node, stamper.nonce)
        self._lease = Lease(stamper)
        self._announced: Announcement | None = None
        self._offered: dict[str, Terms] = {}
        self._heartbeat = Cadence()
        self._renewal = Cadence()
        broker.subscribe(topics.of("+", "announce"), self._on_announcement)
        broker.subscribe(topics.of(node, "plan"), self._on_offer)

    def survey(
        self, now_s: float, *, linked: Container[str], head_heard_s: float | None, busy: bool
    ) -> Survey:
        """Let go of what has timed out, and return what is left."""
        with self._lock:
            self._roster.expire(now_s, linked=linked)
            self._lease.expire(now_s, heard_on_link_s=head_heard_s)
            self._lease.set_busy(busy)
            members = dict(self._roster.members)
            followers = {
                name: following
                for name, member in members.items()
                if (following := member.announcement.following)
                and following.head_nonce == self._stamper.nonce
                and name in self._offered
            }
            return Survey(members, followers, self._lease.offer, self._roster.problems)

    def announce(
        self,
        now_s: float,
        board: BoardState,
        appetite: PeerNeed,
        following: Following | None,
        *,
        allowed_peers: tuple[str, ...] | None,
        unusable_peers: tuple[str, ...],
    ) -> None:
        last = self._announced
        changed = last is None or _intent(last) != (appetite, following)
        if self._heartbeat.is_due(now_s, HEARTBEAT_S) or changed:
            self._announced = Announcement(
                stamp=self._stamper.issue(now_s),
                board=board,
                address=self._address(),
                appetite=appetite,
                allowed_peers=allowed_peers,
                unusable_peers=unusable_peers,
                following=following,
            )
            self._send(self._node, "announce", self._announced)

    def wanted_peers(self, survey: Survey, *, in_use: Container[str]) -> list[str]:
        if self._announced is None:
            return []
        return choose_peers(self._node, self._announced, survey.announcements, in_use=in_use)

    def offer(self, now_s: float, survey: Survey, terms_by_peer: Mapping[str, Terms]) -> None:
        """Send each peer its terms, and release those that have none any more."""
        renewing = self._renewal.is_due(now_s, HEARTBEAT_S)
        for peer in (terms_by_peer.keys() | self._offered.keys()) & survey.members.keys():
            terms = terms_by_peer.get(peer)
            if renewing or terms != self._offered.get(peer):
                offer = LeaseOffer(
                    head=self._node,
                    stamp=self._stamper.issue(now_s),
                    answers=survey.members[peer].announcement.stamp,
                    terms=terms,
                )
                self._send(peer, "plan", offer)
        self._offered = dict(terms_by_peer)

    def leave(self, now_s: float) -> None:
        """Spare the others the wait for a timeout."""
        self.offer(now_s, self.survey(now_s, linked=(), head_heard_s=None, busy=True), {})
        if self._announced:
            stamp = self._stamper.issue(now_s)
            farewell = msgspec.structs.replace(self._announced, stamp=stamp, leaving=True)
            self._send(self._node, "announce", farewell)

    def _send(self, node: str, leaf: str, message: Announcement | LeaseOffer) -> None:
        topic = self._topics.of(node, leaf)
        self._broker.publish(topic, self._signer.seal(topic, message))

    def _on_announcement(self, message: MqttMessage) -> None:
        node = self._topics.node_in(message.topic)
        if message.replayed or not is_node_name(node):
            return
        with self._lock:
            before = self._roster.members.get(node)
            try:
                announcement = self._signer.open(message.topic, message.payload, Announcement)
            except MessageError as error:
                self._roster.refuse(node, error, time.monotonic())
            else:
                self._roster.hear(node, announcement, time.monotonic())
            after = self._roster.members.get(node)
        if (before and _intent(before.announcement)) != (after and _intent(after.announcement)):
            self._wake()

    def _on_offer(self, message: MqttMessage) -> None:
        # A head with another key or version is named by its announcements.
        with contextlib.suppress(MessageError), self._lock:
            before = self._lease.terms
            offer = self._signer.open(message.topic, message.payload, LeaseOffer)
            self._lease.consider(offer, time.monotonic())
            if self._lease.terms != before:
                self._wake()


def _intent(announcement: Announcement) -> tuple[PeerNeed, Following | None]:
    """The part that others should hear of at once."""
    return (announcement.appetite, announcement.following)
