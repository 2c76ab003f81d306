"""This node's part in the cluster: its heartbeat, the leases it is under, the offers it makes."""

import contextlib
import threading
import time
from collections.abc import Callable, Collection, Container, Iterable, Mapping
from dataclasses import dataclass, field

from msgspec.structs import replace

from placerd.core.board import BoardState
from placerd.core.names import is_node_name
from placerd.core.problem import Problem
from placerd.core.signing import MessageError, Signer
from placerd.daemon.cluster.lease import Lease, Leases
from placerd.daemon.cluster.recruiting import choose_peers
from placerd.daemon.cluster.roster import Member, Roster
from placerd.daemon.mqtt.broker import Broker, MqttMessage
from placerd.daemon.mqtt.protocol import (
    HEARTBEAT_S,
    LENDING,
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
    leases: dict[str, Lease] = field(default_factory=dict)
    """By head, the offers that this node has accepted."""
    lends: bool = False
    """Whether this node takes shared leases now."""
    problems: tuple[Problem, ...] = ()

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
        self._leases = Leases(stamper)
        self._announced: Announcement | None = None
        self._offered: dict[str, Terms] = {}
        self._heartbeat = Cadence()
        self._renewal = Cadence()
        broker.subscribe(topics.of("+", "announce"), self._on_announcement)
        broker.subscribe(topics.of(node, "plan"), self._on_offer)

    def survey(
        self,
        now_s: float,
        *,
        linked: Container[str],
        head_heard_s: Callable[[str], float | None],
        lends: bool,
        busy: bool,
    ) -> Survey:
        """Let go of what has timed out, and return what is left."""
        with self._lock:
            self._roster.expire(now_s, linked=linked)
            self._leases.expire(now_s, heard_on_link_s=head_heard_s)
            self._leases.restrict(lends=lends, busy=busy)
            members = dict(self._roster.members)
            followers = {
                name: following
                for name, member in members.items()
                if (following := member.announcement.following_of(self._stamper.nonce))
                and name in self._offered
            }
            leases = dict(self._leases.by_head)
            return Survey(members, followers, leases, lends, self._roster.problems)

    def announce(
        self,
        now_s: float,
        board: BoardState,
        appetite: PeerNeed,
        followings: Collection[Following],
        *,
        survey: Survey,
        allowed_peers: tuple[str, ...] | None,
        unusable_peers: tuple[str, ...],
    ) -> None:
        shared = tuple(each for each in followings if survey.leases[each.head].terms.shared)
        exclusive = next((each for each in followings if each not in shared), None)
        intent = _intent(appetite, survey.lends, (exclusive, *shared) if exclusive else shared)
        changed = _intent_of(self._announced) != intent
        if self._heartbeat.is_due(now_s, HEARTBEAT_S) or changed:
            self._announced = Announcement(
                stamp=self._stamper.issue(now_s),
                board=board,
                address=self._address(),
                appetite=appetite,
                allowed_peers=allowed_peers,
                unusable_peers=unusable_peers,
                following=exclusive,
                features=(LENDING,) if survey.lends else (),
                guests=shared,
            )
            self._send(self._node, "announce", self._announced)

    def wanted_peers(self, survey: Survey, *, in_use: Container[str]) -> list[str]:
        if self._announced is None:
            return []
        return choose_peers(self._node, self._announced, survey.announcements, in_use=in_use)

    def offer(self, now_s: float, survey: Survey, terms_by_peer: Mapping[str, Terms]) -> None:
        """Send each peer its terms, and release those that have none any more."""
        renewing = self._renewal.is_due(now_s, HEARTBEAT_S)
        # A peer that missed its release may have a link to this node that keeps the lease alive.
        nonce = self._stamper.nonce
        bound = {name for name, each in survey.announcements.items() if each.following_of(nonce)}
        for peer in (terms_by_peer.keys() | self._offered.keys() | bound) & survey.members.keys():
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
        survey = self.survey(now_s, linked=(), head_heard_s=lambda _: None, lends=True, busy=False)
        self.offer(now_s, survey, {})
        if self._announced:
            stamp = self._stamper.issue(now_s)
            farewell = replace(self._announced, stamp=stamp, leaving=True)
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
        if self._news_in(before) != self._news_in(after):
            self._wake()

    def _news_in(self, member: Member | None) -> object:
        """What a node tells its other heads can wait for this node's next period."""
        if member is None:
            return None
        heard = member.announcement
        own = heard.following_of(self._stamper.nonce)
        heads = [following.head for following in heard.followings]
        return heads, _intent(heard.appetite, heard.lends, [own] if own else [])

    def _on_offer(self, message: MqttMessage) -> None:
        # A head with another key or version is named by its announcements.
        with contextlib.suppress(MessageError), self._lock:
            before = self._leases.terms
            offer = self._signer.open(message.topic, message.payload, LeaseOffer)
            self._leases.consider(offer, time.monotonic())
            if self._leases.terms != before:
                self._wake()


def _intent(appetite: PeerNeed, lends: bool, followings: Iterable[Following]) -> object:
    """The part of an announcement that others should hear of at once."""
    return appetite, lends, [replace(f, grant=replace(f.grant, demand=0.0)) for f in followings]


def _intent_of(announcement: Announcement | None) -> object:
    if announcement is None:
        return None
    return _intent(announcement.appetite, announcement.lends, announcement.followings)
