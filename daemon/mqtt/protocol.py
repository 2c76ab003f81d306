"""The topics and the signed messages with which nodes find each other and agree on plans.

Both messages state a whole situation and are repeated every second, so one that is lost, late
or doubled does no harm. No wall clock is involved: a message is fresh if it quotes a recent
stamp of its receiver's.
"""

import secrets
from typing import Annotated, Literal

from msgspec import Meta, Struct

from placerd.core.board import BoardState, ClockRequest
from placerd.core.names import NAME_PATTERN
from placerd.core.plan import Span
from placerd.pipeline.protocol.messages import ModelStatus, Service
from placerd.support.addresses import Address

HEARTBEAT_S = 1.0
# Three heartbeats in a row may be lost.
SILENT_AFTER_S = 4.0
LEASE_S = 5.0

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


class Following(Struct, frozen=True, kw_only=True):
    """A peer's acknowledgement of a lease, and how far it is with the work."""

    head: Name
    head_nonce: str
    model: ModelStatus | None
    banned_spans: tuple[Span, ...] = ()
    other_models: tuple[ModelStatus, ...] = ()
    """For `Terms.other_services`. Their banned stages are among their `failed_spans`."""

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
    leaving: bool = False


class Terms(Struct, frozen=True, kw_only=True):
    """One peer's part in a plan."""

    service: Service
    clocks: ClockRequest | None = None
    """None: as found."""
    addresses: dict[Name, Address] = {}
    """Of the head's other peers, which frames may be passed on to."""
    other_services: tuple[Service, ...] = ()
    """For the head's further models. A peer of 0.1.0 ignores them."""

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
