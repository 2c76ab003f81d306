"""Bends a plan to an operator's pin.

Pinned routes that cannot run for now, because a peer left or is too hot, give way until they can:
frames matter more than the pin.
"""

from msgspec.structs import replace

from placerd.core.board import BoardSpec, Clocks
from placerd.core.observation import Observation
from placerd.core.plan import Pin, Plan, Route
from placerd.core.validation import fitting_route, routes_can_run


def apply_pin(plan: Plan, observation: Observation) -> Plan:
    """The plan with the pinned parts replaced. A valid plan stays valid."""
    pin = observation.pin
    if pin == Pin():
        return plan
    clocks = {
        name: pinned_clocks(plan.clocks.get(name, {}), pin, name, node.board.spec)
        for name, node in observation.nodes.items()
    }
    return Plan(
        _pinned_routes(plan.routes, observation),
        {name: levels for name, levels in clocks.items() if levels or name in plan.clocks},
        plan.low_floor,
    )


def with_pinned_governor(plan: Plan, pin: Pin) -> Plan:
    if pin.governor is None:
        return plan
    if pin.governor == "as-found":
        return Plan(plan.routes)
    return replace(plan, low_floor=pin.governor == "under-ceiling")


def pinned_clocks(clocks: Clocks, pin: Pin, node: str, spec: BoardSpec) -> Clocks:
    """A domain's own pin wins over the one for all domains. Both round down to a level."""
    own = (pin.clocks or {}).get(node, {})
    return clocks | {
        domain.name: domain.level_at_most(frequency_khz)
        for domain in spec.domains
        if (frequency_khz := own.get(domain.name, pin.frequency_khz)) is not None
    }


def _pinned_routes(routes: tuple[Route, ...], observation: Observation) -> tuple[Route, ...]:
    pin = observation.pin
    if pin.routes and routes_can_run(pin.routes, observation):
        return pin.routes
    if pin.split is None or not 0 <= pin.split <= observation.profile.block_count:
        return routes
    matching = [route for route in routes if route.split(observation.head) == pin.split]
    if not matching:
        route = fitting_route(observation, split=pin.split)
        return (route,) if route else routes
    if len(matching) == len(routes):
        return routes
    total = sum(route.share for route in matching)
    return tuple(replace(route, share=route.share / total) for route in matching)
