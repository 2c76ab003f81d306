"""A peer's side of its leases: it follows each head for as long as that head keeps in touch.

A node that lends takes several **shared** leases. A head of 0.1.0 asks for an **exclusive** one,
of which a node takes only one. A node that does not lend takes nothing else, and not even that
while it has frames of its own.
"""

import logging
from collections.abc import Callable
from typing import NamedTuple

from placerd.daemon.mqtt.protocol import LEASE_S, MAX_GUESTS, LeaseOffer, Stamper, Terms

log = logging.getLogger(__name__)


class Lease(NamedTuple):
    head_nonce: str
    terms: Terms
    renewed_s: float


class Leases:
    def __init__(self, stamper: Stamper) -> None:
        self._stamper = stamper
        self._lends = self._busy = False
        # Kept for as long as an older offer from the same head could still pass as fresh.
        self._latest_by_nonce: dict[str, LeaseOffer] = {}
        self.by_head: dict[str, Lease] = {}

    @property
    def terms(self) -> dict[str, Terms]:
        return {head: lease.terms for head, lease in self.by_head.items()}

    def restrict(self, *, lends: bool, busy: bool) -> None:
        self._lends, self._busy = lends, busy
        for head, terms in self.terms.items():
            if obstacle := self._obstacle(terms):
                self._end(head, obstacle)

    def consider(self, offer: LeaseOffer, now_s: float) -> None:
        if not self._is_news(offer, now_s):
            return
        held, terms = self.by_head.get(offer.head), offer.terms
        # A twin has to wait. So has a head that restarted, but no link renews its old lease for it.
        if held and held.head_nonce != offer.stamp.nonce and now_s - held.renewed_s <= LEASE_S:
            return
        if terms is None:
            self._end(offer.head, "it let this node go")
        elif not self._obstacle(terms) and self._has_place(offer.head, terms):
            if held is None:
                log.info("serving %s", offer.head)
            self.by_head[offer.head] = Lease(offer.stamp.nonce, terms, now_s)

    def expire(self, now_s: float, *, heard_on_link_s: Callable[[str], float | None]) -> None:
        for head, lease in list(self.by_head.items()):
            if now_s - max(lease.renewed_s, heard_on_link_s(head) or 0.0) > LEASE_S:
                self._end(head, "its lease ran out")

    def _obstacle(self, terms: Terms) -> str | None:
        if self._lends:
            return None
        if self._busy:
            return "this node has frames of its own"
        return "this node has stopped lending" if terms.shared else None

    def _has_place(self, head: str, terms: Terms) -> bool:
        alike = [h for h, held in self.terms.items() if h != head and held.shared == terms.shared]
        return len(alike) < (MAX_GUESTS if terms.shared else 1)

    def _end(self, head: str, reason: str) -> None:
        if self.by_head.pop(head, None):
            log.info("no longer serving %s: %s", head, reason)

    def _is_news(self, offer: LeaseOffer, now_s: float) -> bool:
        self._latest_by_nonce = {
            nonce: latest
            for nonce, latest in self._latest_by_nonce.items()
            if self._stamper.is_fresh(latest.answers, now_s)
        }
        latest = self._latest_by_nonce.get(offer.stamp.nonce)
        if latest and offer.stamp.uptime_ms <= latest.stamp.uptime_ms:
            return False
        if not self._stamper.is_fresh(offer.answers, now_s):
            return False
        self._latest_by_nonce[offer.stamp.nonce] = offer
        return True
