"""One clock for a board that several models share."""

from collections.abc import Collection

from placerd.core.board import ClockRequest
from placerd.daemon.planning.head import HeadPlanner


def board_request(
    planners: Collection[HeadPlanner], node: str, now_s: float
) -> ClockRequest | None:
    """The highest that a model at work there asks for. With none at work, the highest of all.

    None leaves the clocks as found, which is higher than any level.
    """
    working = [p.clock_request(node, now_s) for p in planners if p.is_working_on(node, now_s)]
    if None in working:
        return None
    requests = working or [planner.clock_request(node, now_s) for planner in planners]
    return highest([request for request in requests if request])


def highest(requests: Collection[ClockRequest]) -> ClockRequest | None:
    if not requests:
        return None
    # A domain that a request leaves out is at its top level.
    domains = set.intersection(*(set(request.clocks) for request in requests))
    return ClockRequest(
        clocks={name: max(each.clocks[name] for each in requests) for name in sorted(domains)},
        busy=any(request.busy for request in requests),
    )
