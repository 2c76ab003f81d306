"""Plans that bet on the load to come. Most stand ready for more frames than are coming now.

A **warm** route has its stages built and a token share, so it carries next to nothing until the
other routes are full. A high ceiling over a low floor costs little until there is work.
"""

import math
from collections.abc import Iterator

from placerd.core.cost.cost import CostModel
from placerd.core.search.proposals import ROOMY, Proposal, Proposer
from placerd.core.search.search import RouteSearch

# The opposite bet: a load that has been steady needs hardly any headroom.
LEAN = 1.02


def ready_proposals(
    model: CostModel, search: RouteSearch, proposer: Proposer, best: Proposal
) -> Iterator[Proposal]:
    """Variants of the best plan for the present load. None while that plan is flat out already."""
    demand = model.demand
    if not best.mix or (math.isinf(demand.offered_fps) and math.isinf(demand.required_fps)):
        return
    flat_out = proposer.conditions._replace(rate_fps=math.inf, thrifty=False)
    # Only a route without a stage on the head can take frames while the head is full.
    uncut = search.only(n for n, stages in enumerate(search.routes) if len(stages) == 1)
    dealt = search.best_mix(flat_out, uncut)
    warm = search.with_warm(best.mix, dealt)
    at_hand = uncut | (search.new_sessions == 0)
    wide = search.best_mix(flat_out, at_hand) or best.mix
    yield Proposal("warm", warm, best.levels, best.low_floor)
    # A burst may be over before its heat counts, so this one leaves the heat to the guard.
    yield Proposal("dealt", dealt, [node.levels[-1] for node in model.nodes], best.low_floor)
    if model.observation.goal.objective != "energy":
        yield proposer.clocked("wide", wide)
        if demand.peak_fps:
            for_peak = flat_out._replace(rate_fps=ROOMY * demand.peak_fps)
            yield proposer.clocked("peak", search.best_mix(for_peak, at_hand))
        return
    for_peak_levels = proposer.thrifty_levels(wide, proposer.peak_rate_fps)
    yield Proposal("warm_peak", warm, for_peak_levels, low_floor=True)
    yield Proposal("warm_high", warm, flat_out.levels, low_floor=True)
    yield Proposal("wide_peak", wide, for_peak_levels, low_floor=True)
    yield Proposal("wide_high", wide, flat_out.levels, low_floor=True)
    yield Proposal("wide_low", wide, [node.levels[0] for node in model.nodes], low_floor=True)
    if math.isfinite(lean_fps := LEAN * demand.required_fps):
        slow = flat_out._replace(
            levels=proposer.thrifty_levels(wide, lean_fps), rate_fps=lean_fps, thrifty=True
        )
        lean = search.best_mix(slow, at_hand)
        yield Proposal("lean", lean, proposer.thrifty_levels(lean, lean_fps), best.low_floor)
