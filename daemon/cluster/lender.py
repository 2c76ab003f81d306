"""Divides what a board's own models leave of its time and memory between its guests."""

import logging
import math
from collections.abc import Collection, Mapping

from placerd.core.search.sharing import Claim, asked_clocks, guest_shares, steadied
from placerd.daemon.mqtt.protocol import Grant

log = logging.getLogger(__name__)

# Guests that were sent away for memory stay away this long, as each return loads their models.
SHORT_OF_MEMORY_FOR_S = 60.0


class Lender:
    def __init__(self) -> None:
        self.grants: dict[str, Grant] = {}
        """By head."""
        self._short_s = -math.inf

    def has_memory_to_lend(self, now_s: float, *, is_short: bool) -> bool:
        """`is_short`: one of the board's own models has frames, and lacks the memory to run."""
        had = now_s - self._short_s > SHORT_OF_MEMORY_FOR_S
        if is_short:
            self._short_s = now_s
            if had:
                log.info("lending nothing while this node's own models need all its memory")
        return had and not is_short

    def divide(
        self, own: Collection[Claim], guests: Mapping[str, Claim], *, reserved_bytes: int
    ) -> None:
        shares = steadied(
            {head: grant.share for head, grant in self.grants.items()},
            guest_shares(
                [claim.demand for claim in own], {head: c.demand for head, c in guests.items()}
            ),
        )
        self.grants = {}
        for head, claim in guests.items():
            others = [other for name, other in guests.items() if name != head]
            self.grants[head] = Grant(
                share=shares[head],
                demand=claim.demand,
                others_clocks=asked_clocks([*own, *others]),
                reserved_bytes=reserved_bytes,
                memory_ratio=1 / (1 + sum(other.active for other in others)),
            )
