"""The plans that the DQN chooses between."""

from placerd.core.board import BoardSpec, Clocks
from placerd.core.observation import Observation
from placerd.core.pins import apply_pin
from placerd.core.plan import Plan
from placerd.core.planner import Planner
from placerd.core.prediction import Candidate
from placerd.core.search.decision import MAX_CANDIDATES

MAX_ACTIONS = MAX_CANDIDATES + 1


def firmware_throttles(observation: Observation) -> bool:
    return any(node.board.reading.throttled for node in observation.nodes.values())


def actions(observation: Observation, planner: Planner) -> tuple[Candidate, ...]:
    """The shortlist by score, and while firmware holds a clock down, its best one level lower.

    To the cost model all levels above the firmware's are alike, so it offers only one. But asking
    for less may be what ends the throttling.
    """
    shortlist = tuple(sorted(planner.shortlist(), key=lambda candidate: -candidate.score))
    if not firmware_throttles(observation):
        return shortlist
    eased = with_lower_clocks(shortlist[0].plan, observation)
    if any(candidate.plan == eased for candidate in shortlist):
        return shortlist
    return (*shortlist, planner.assess(eased, "eased"))


def with_lower_clocks(plan: Plan, observation: Observation) -> Plan:
    """The plan with every clock that it sets one level lower, unless that clock is pinned."""
    clocks = {
        name: _one_level_lower(observation.nodes[name].board.spec, levels)
        for name, levels in plan.clocks.items()
    }
    return apply_pin(Plan(plan.routes, clocks, plan.low_floor), observation)


def _one_level_lower(spec: BoardSpec, clocks: Clocks) -> Clocks:
    domains = (domain for domain in spec.domains if domain.name in clocks)
    return {domain.name: domain.level_at_most(clocks[domain.name] - 1) for domain in domains}
