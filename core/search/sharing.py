"""How one board's time and clock are divided between its tenants.

A **tenant** is one of the board's own models, or a guest: another head that it works for. A
tenant's **demand** is the part of the board's time that it wants, and its **share** is the part
that it would get if it wanted all. So shares overlap: idle time is in everybody's share.
"""

import math
from collections.abc import Collection, Hashable, Mapping
from typing import Annotated, TypeVar

from msgspec import Meta, Struct

from placerd.core.board import BoardSpec, ClockRequest, Clocks

K = TypeVar("K", bound=Hashable)

# With less than this to spare, a guest's frames would mostly wait.
MIN_LENT_SHARE = 0.1
# A share follows its demands only in steps of this size, so that noise moves no plan.
SHARE_STEP = 0.08
# The part of its time that a board's tenants may fill together before its clock has to rise.
FULL_RATIO = 0.85


class Claim(Struct, frozen=True, kw_only=True):
    """What one tenant asks of a board."""

    demand: Annotated[float, Meta(ge=0, le=1)] = 0.0
    clocks: ClockRequest | None = None
    """None: as found."""
    active: bool = False
    """It has had frames lately, and its plan uses this board."""
    thrifty: bool = False
    """It asks for the lowest clock that will do. Its demand is then that at the top clock."""


def max_min(demands: Mapping[K, float], room: float = 1.0) -> dict[K, float]:
    """Meet the small demands in full, and divide the rest evenly between the others."""
    granted: dict[K, float] = {}
    for tenant in sorted(demands, key=demands.__getitem__):
        granted[tenant] = min(demands[tenant], room / (len(demands) - len(granted)))
        room -= granted[tenant]
    return granted


def shares(demands: Mapping[K, float], room: float = 1.0) -> dict[K, float]:
    """The shares of tenants of equal rank."""
    return {tenant: max_min({**demands, tenant: math.inf}, room)[tenant] for tenant in demands}


def guest_shares(own: Collection[float], guests: Mapping[K, float]) -> dict[K, float]:
    """Guests divide what the demands of the board's own models leave."""
    spare = 1 - sum(own)
    return shares(guests, spare if spare >= MIN_LENT_SHARE else 0.0)


def steadied(before: Mapping[K, float], now: Mapping[K, float]) -> dict[K, float]:
    """Keep each share until it is a whole step off, or has become nothing or everything."""

    def steady(old: float | None, new: float) -> float:
        if old is None or not 0 < new < 1 or abs(new - old) >= SHARE_STEP:
            return round(new, 2)
        return old

    return {tenant: steady(before.get(tenant), share) for tenant, share in now.items()}


def joint_claim(claims: Collection[Claim], spec: BoardSpec) -> Claim:
    """The claim of several tenants together.

    The clock is the highest that an active one asks for, or with none active, that any asks for.
    """
    active = [claim for claim in claims if claim.active]
    demand = min(1.0, sum(claim.demand for claim in claims))
    thrifty = bool(active) and all(claim.thrifty for claim in active)
    requests = [claim.clocks for claim in active or claims if claim.clocks]
    if len(requests) < len(active):
        requests = []  # The clocks as found are higher than any level.
    elif thrifty and len(active) > 1:
        # Each has asked for enough for itself, and none for enough for all.
        requests.append(ClockRequest(clocks=_enough_for(demand, spec), busy=False))
    return Claim(demand=demand, clocks=_highest(requests), active=bool(active), thrifty=thrifty)


def asked_clocks(claims: Collection[Claim]) -> Clocks | None:
    """The highest levels that the active tenants among these ask for."""
    request = _highest([claim.clocks for claim in claims if claim.active and claim.clocks])
    return request.clocks if request else None


def imposed_clocks(own: Claim, others: Collection[Clocks | None], spec: BoardSpec) -> Clocks | None:
    """The highest of the others' levels, if it is above the tenant's own.

    A planner gains nothing by asking for less than the others do. So if two that ask for the same
    level each heard of the other's, they would hold it for ever. The highest hears of none.
    """
    highest = max(filter(None, others), key=spec.clock_ratio, default=None)
    own_ratio = spec.clock_ratio(own.clocks.clocks) if own.clocks else 1.0
    return highest if highest and spec.clock_ratio(highest) > own_ratio else None


def _enough_for(demand: float, spec: BoardSpec) -> Clocks:
    enough = (ratio for ratio in spec.ceiling_ratios if FULL_RATIO * ratio >= demand)
    return spec.clocks_at(next(enough, 1.0))


def _highest(requests: Collection[ClockRequest]) -> ClockRequest | None:
    if not requests:
        return None
    # A domain that a request leaves out is at its top level.
    domains = set.intersection(*(set(request.clocks) for request in requests))
    return ClockRequest(
        clocks={name: max(each.clocks[name] for each in requests) for name in sorted(domains)},
        busy=any(request.busy for request in requests),
    )
