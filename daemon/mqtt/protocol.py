"""The topics and the signed messages with which nodes find each other and agree on plans.

Both messages state a whole situation and are repeated every second, so one that is lost, late
or doubled does no harm. No wall clock is involved: a message is fresh if it quotes a recent
stamp of its receiver's.
"""

import secrets
from typing import Annotated, Literal

from msgspec import Meta, Struct

from placerd.core.board import BoardState, ClockRequest, Clocks, Count, Ratio
from placerd.core.names import NAME_PATTERN
from placerd.core.plan import MAX_NODES, Span
from placerd.core.search.sharing import Claim
from placerd.pipeline.protocol.messages import ModelStatus, Service
from placerd.support.addresses import Address

HEARTBEAT_S = 1.0
# Three heartbeats in a row may be lost.
SILENT_AFTER_S = 4.0
LEASE_S = 5.0
# Enough for every head of the largest plan to borrow from all the others.
MAX_GUESTS = MAX_NODES - 1

# The sender takes shared leases.
LENDING = "lending"

Name = Annotated[str, Meta(pattern=NAME_PATTERN)]

PeerNeed = Literal["none", "idle", "busy"]
"""Whether a node wants peers: `busy` if its model has had frames lately."""


class Topics(Struct, frozen=True):
    cluster: str

    def of(self, node: str, leaf: str) -> str:
        return f"placerd/{self.cluster}/{node}/{leaf}"

    @staticmethod
    def node_in(topic: str) -> str:
        return topic.split("/")[2]


class Stamp(Struct, frozen=True):
    """A moment in the life of one daemon process."""

    nonce: Annotated[str, Meta(max_length=64)]
    uptime_ms: Annotated[int, Meta(ge=0, le=2**62)]


class Stamper:
    """Issues this process's stamps, and recognises them when they are quoted back."""

    def __init__(self, started_s: float) -> None:
        self.nonce = secrets.token_hex(12)
        self._started_s = started_s
        self._last_ms = 0

    def issue(self, now_s: float) -> Stamp:
        self._last_ms = max(self._last_ms + 1, round(1000 * (now_s - self._started_s)))
        return Stamp(self.nonce, self._last_ms)

    def is_fresh(self, stamp: Stamp, now_s: float) -> bool:
        age_s = now_s - self._started_s - stamp.uptime_ms / 1000
        return stamp.nonce == self.nonce and age_s < LEASE_S


class Grant(Struct, frozen=True, kw_only=True):
    """What a peer leaves to one head. The default is all that it has."""

    share: Ratio = 1.0
    """Of its time."""
    demand: Ratio = 0.0
    """What it took that head to want, for those who look on."""
    others_clocks: Clocks | None = None
    """The highest levels that its other active tenants ask for."""
    reserved_bytes: Count = 0
    """Free memory that it keeps for its own models."""
    memory_ratio: Ratio = 1.0
    """This head's part of the rest."""


class Following(Struct, frozen=True, kw_only=True):
    """A peer's acknowledgement of a lease, and how far it is with the work."""

    head: Name
    head_nonce: str
    model: ModelStatus | None
    banned_spans: tuple[Span, ...] = ()
    other_models: tuple[ModelStatus, ...] = ()
    """For `Terms.other_services`. Their banned stages are among their `failed_spans`."""
    grant: Grant = Grant()

    @property
    def models(self) -> tuple[ModelStatus, ...]:
        return (self.model, *self.other_models) if self.model else self.other_models


class Announcement(Struct, frozen=True, kw_only=True):
    """Each node's heartbeat, on its `announce` topic."""

    stamp: Stamp
    board: BoardState
    address: Address
    appetite: PeerNeed = "none"
    allowed_peers: tuple[Name, ...] | None = None
    unusable_peers: tuple[Name, ...] = ()
    """Those that this head cannot reach, or that cannot load its model. Rivals should take them."""
    following: Following | None = None
    """The exclusive lease."""
    leaving: bool = False
    features: tuple[str, ...] = ()
    """What the sender offers that 0.1.0 does not. Unknown ones are ignored."""
    guests: tuple[Following, ...] = ()
    """The shared leases. A head of 0.1.0 does not see them, so it still asks for this node."""

    @property
    def lends(self) -> bool:
        return LENDING in self.features

    @property
    def followings(self) -> tuple[Following, ...]:
        return (self.following, *self.guests) if self.following else self.guests

    def following_of(self, head_nonce: str) -> Following | None:
        return next((each for each in self.followings if each.head_nonce == head_nonce), None)


class Terms(Struct, frozen=True, kw_only=True):
    """One peer's part in a plan."""

    service: Service
    clocks: ClockRequest | None = None
    """None: as found."""
    addresses: dict[Name, Address] = {}
    """Of the head's other peers, which frames may be passed on to."""
    other_services: tuple[Service, ...] = ()
    """For the head's further models. A peer of 0.1.0 ignores them."""
    shared: bool = False
    """The head has seen that this peer lends, and will keep to its `Grant`."""
    demand: Ratio | None = None
    """This and the next two are as in `Claim`. None from a head of 0.1.0."""
    active: bool = False
    thrifty: bool = False

    @property
    def claim(self) -> Claim:
        if self.demand is None:
            active = self.clocks.busy if self.clocks else bool(self.service.spans)
            return Claim(demand=float(active), clocks=self.clocks, active=active)
        return Claim(
            demand=self.demand, clocks=self.clocks, active=self.active, thrifty=self.thrifty
        )

    @property
    def services(self) -> tuple[Service, ...]:
        return (self.service, *self.other_services)


class LeaseOffer(Struct, frozen=True, kw_only=True):
    """From a head, on a peer's `plan` topic. It starts, renews, changes or ends a lease."""

    head: Name
    stamp: Stamp
    answers: Stamp
    """From the peer's latest announcement."""
    terms: Terms | None
    """None ends the lease."""
