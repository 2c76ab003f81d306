"""A peer's side of a lease: it follows one head, for as long as that head keeps in touch."""

import logging

from placerd.daemon.mqtt.protocol import LEASE_S, LeaseOffer, Stamper, Terms

log = logging.getLogger(__name__)


class Lease:
    def __init__(self, stamper: Stamper) -> None:
        self._stamper = stamper
        self._renewed_s = 0.0
        self._busy = False
        # Kept for as long as an older offer from the same head could still pass as fresh.
        self._latest_by_nonce: dict[str, LeaseOffer] = {}
        self.offer: LeaseOffer | None = None

    @property
    def terms(self) -> Terms | None:
        return self.offer.terms if self.offer else None

    def set_busy(self, busy: bool) -> None:
        """A node that has frames of its own serves nobody else."""
        self._busy = busy
        if busy:
            self._end("this node has frames of its own")

    def consider(self, offer: LeaseOffer, now_s: float) -> None:
        if not self._is_news(offer, now_s) or self._busy:
            return
        if self.offer and self.offer.stamp.nonce != offer.stamp.nonce:
            return
        if offer.terms is None:
            self._end("it let this node go")
            return
        if self.offer is None:
            log.info("serving %s", offer.head)
        self.offer, self._renewed_s = offer, now_s

    def expire(self, now_s: float, *, heard_on_link_s: float | None) -> None:
        if now_s - max(self._renewed_s, heard_on_link_s or 0.0) > LEASE_S:
            self._end("its lease ran out")

    def _end(self, reason: str) -> None:
        if self.offer:
            log.info("no longer serving %s: %s", self.offer.head, reason)
        self.offer = None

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
