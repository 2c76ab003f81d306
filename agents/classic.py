"""Policies that learn nothing: plan search alone, and the simple rules that it has to beat."""

import random

from placerd.core.cost.routes import usable_codecs, worthwhile_cuts
from placerd.core.observation import Observation
from placerd.core.pins import apply_pin
from placerd.core.plan import Plan, Route
from placerd.core.planner import Planner
from placerd.core.validation import routes_can_run


class PlannerPolicy:
    """The plan that the cost model likes best."""

    def decide(self, observation: Observation, planner: Planner) -> Plan:
        return planner.shortlist()[0].plan


class RandomPolicy:
    """Any plan on the shortlist."""

    def __init__(self, seed: int = 0) -> None:
        self._random = random.Random(seed)

    def decide(self, observation: Observation, planner: Planner) -> Plan:
        return self._random.choice(planner.shortlist()).plan


class LocalPolicy:
    """The whole model on the head."""

    def decide(self, observation: Observation, planner: Planner) -> Plan:
        route = Route.whole(observation.head, observation.profile.block_count)
        return _as_found((route,), observation, planner)


class FixedPolicy:
    """One split with one peer, and the best codec for the link as it is.

    Without `split`, it keeps the one that looked best when a peer first appeared.
    """

    def __init__(self, split: int | None = None) -> None:
        self._split = split

    def decide(self, observation: Observation, planner: Planner) -> Plan:
        head, profile = observation.head, observation.profile
        splits = worthwhile_cuts(profile) if self._split is None else [self._split]
        routes = {
            Route.cut(head, peer, split, profile.block_count, codec): None
            for peer in _peers(observation)
            for split in splits
            if split <= profile.block_count
            for codec in usable_codecs(observation, split)
        }
        route = _best([r for r in routes if routes_can_run((r,), observation)], planner)
        if route is None:
            return LocalPolicy().decide(observation, planner)
        self._split = route.split(head)
        return _as_found((route,), observation, planner)


class DealPolicy:
    """Whole frames dealt out to every node, to each as many as it and its link can take."""

    def decide(self, observation: Observation, planner: Planner) -> Plan:
        head, block_count = observation.head, observation.profile.block_count
        routes = [Route.whole(head, block_count)] + [
            Route.cut(head, peer, 0, block_count, codec)
            for peer in _peers(observation)
            for codec in usable_codecs(observation, 0)
        ]
        return _as_found(planner.share_out(routes), observation, planner)


def _peers(observation: Observation) -> list[str]:
    return [node for node in observation.nodes if node != observation.head]


def _best(routes: list[Route], planner: Planner) -> Route | None:
    def reward(route: Route) -> float:
        candidate = planner.assess(Plan((route,)))
        return candidate.score + candidate.switch_cost

    return max(routes, key=reward, default=None)


def _as_found(routes: tuple[Route, ...], observation: Observation, planner: Planner) -> Plan:
    """The clocks are left to the governor and the guard. Routes that cannot run now give way."""
    if not routes or not routes_can_run(routes, observation):
        routes = planner.shortlist()[0].plan.routes
    return apply_pin(Plan(routes), observation)
