"""Chooses routes and their shares for given clocks.

The best mix of routes is a linear programme: the most frames that the CPUs and the interfaces can
carry, up to what is required, and of equal mixes the cheapest. Every route with one peer is a
column from the start. Longer ones are added when the programme's prices show that they would pay.
"""

import itertools
import math
from collections.abc import Iterable, Sequence
from typing import NamedTuple

import numpy as np

from placerd.core.cost.calibration import CODECS
from placerd.core.cost.cost import CostModel, Load
from placerd.core.cost.estimators import Floats
from placerd.core.cost.node import Level
from placerd.core.cost.routes import Flags, Numbers, RouteSet, Stages
from placerd.core.plan import CODECS_BY_PRECISION, MAX_NODES, MAX_ROUTES, Route, Span
from placerd.core.search.chains import ChainFinder
from placerd.core.search.simplex import Solution, maximise
from placerd.core.validation import fitting_route

# Cost only ranks mixes that carry as much: a route at twice the cost counts 0.2% less.
COST_WEIGHT = 0.002
NEW_SESSION_WEIGHT = 0.002
# A smaller share is not worth a session, and its rare slow frames hold back the others' results.
MIN_SHARE = 0.02
MIN_GAIN_PER_ROUTE = 0.015
SIMPLIFYING_TRIES = 2
SHARE_STEPS = 1000
STANDBY_SHARE = 1 / SHARE_STEPS

Mix = dict[int, float]
"""Shares by route number."""


class Conditions(NamedTuple):
    """What one search assumes and wants."""

    levels: Sequence[Level]
    allowed_heat: Sequence[float]
    rate_fps: float
    """Carrying more than this is worth nothing."""
    thrifty: bool = False
    """Cost is energy, not latency."""
    link_slowdown: float = 1.0
    any_latency: bool = False
    """Keep the routes that break the latency limit."""


class RouteSearch:
    """The routes that could run now, priced, for one decision."""

    def __init__(
        self, model: CostModel, short: RouteSet, cuts: Sequence[int], split: int | None
    ) -> None:
        self._model = model
        self._cuts = cuts
        self._split = split
        observation = model.observation
        self._views = [observation.nodes[name] for name in model.names]
        blocks = observation.profile.blocks
        self._memory_bytes = np.array([0, *itertools.accumulate(b.memory_bytes for b in blocks)])
        self._budgets = np.array(
            [-1 if v.board.verdict.shedding else v.memory_budget_bytes for v in self._views]
        )
        self._whole_bytes = int(self._memory_bytes[-1])
        self._least_budget_bytes = int(self._budgets.min())
        self._ready = observation.ready_sessions
        for plan in filter(None, (observation.plan, observation.pending)):
            self._ready |= plan.sessions
        self.routes = list(short.routes)
        self.short_count = len(short)
        """The routes with at most one peer come first."""
        self._sets = [short]
        self._tables: dict[object, Floats] = {}
        self._loads: dict[object, Load] = {}
        self._prices = model.price(short)
        self.possible, self.new_sessions = self._judge(short)

    def add(self, routes: Iterable[Stages]) -> None:
        """Consider these routes too, but for any that name a node which has left."""
        nodes, block_count = self._model.observation.nodes, self._cuts[-1]
        unknown = [
            stages
            for stages in routes
            if self.number(stages) is None
            and stages[-1].end == block_count
            and all(stage.node in nodes for stage in stages)
        ]
        if unknown:
            added = RouteSet(unknown, self._model.names, block_count)
            possible, new_sessions = self._judge(added)
            self.routes += added.routes
            self._sets.append(added)
            self._tables.clear()
            self._prices = np.hstack((self._prices, self._model.price(added)))
            self.possible = np.concatenate((self.possible, possible))
            self.new_sessions = np.concatenate((self.new_sessions, new_sessions))

    def number(self, stages: Stages) -> int | None:
        offset = 0
        for routes in self._sets:
            if (number := routes.index.get(stages)) is not None:
                return offset + number
            offset += len(routes)
        return None

    def mix_of(self, routes: Sequence[Route]) -> Mix:
        self.add(route.stages for route in routes)
        mix: Mix = {}
        for route in routes:
            if (number := self.number(route.stages)) is not None:
                mix[number] = mix.get(number, 0.0) + route.share
        return mix

    def load(self, mix: Mix) -> Load:
        key = tuple(mix.items())
        if key not in self._loads:
            column = self._prices.take(list(mix), axis=1) @ list(mix.values())
            self._loads[key] = self._model.load(column)
        return self._loads[key]

    def is_chain(self, number: int) -> bool:
        """Whether the route crosses more than one peer."""
        stages = self.routes[number]
        return len(stages) - (stages[0].node == self._model.observation.head) > 1

    def only(self, numbers: Iterable[int]) -> Flags:
        chosen = np.zeros(len(self.routes), dtype=bool)
        chosen[list(numbers)] = True
        return chosen

    def add_chains(self, conditions: Conditions, rounds: int, turn: int) -> None:
        """Look for routes over several peers. Each `turn` starts from another order of them."""
        peers = list(range(1, min(len(self._views), MAX_NODES)))
        if len(peers) > 1:
            finder = ChainFinder(self._model, self._cuts, self._split)
            rotations = [peers[first:] + peers[:first] for first in range(len(peers))]
            orders = [order for rotation in rotations for order in (rotation, rotation[::-1])]
            ahead = itertools.islice(itertools.cycle(orders), turn % len(orders), None)
            occupancy = self._occupancy(conditions)
            lone = finder.cheapest(occupancy.max(axis=0), next(ahead), slowest_part=True)
            self.add(lone)
            for order in itertools.islice(ahead, rounds):
                weights = self._dual_weights(conditions, occupancy)
                self.add(finder.cheapest(weights, order, slowest_part=False))
        if not self.possible.any():
            route = fitting_route(self._model.observation, split=self._split)
            self.add([route.stages] if route else [])

    def best_mix(self, conditions: Conditions, among: Flags | None = None) -> Mix:
        """The best shares, using only routes whose sessions fit in memory together."""
        among = self._quick_enough(conditions, among)
        while (numbers := among.nonzero()[0]).size > 1:
            mix = _shares(self._simplified(conditions, self._rates(conditions, numbers)))
            crowded = self._crowding(mix)
            if crowded is None:
                return mix or {int(numbers[0]): 1.0}
            among = among & ~crowded
        return {int(number): 1.0 for number in numbers}

    def best_route(self, conditions: Conditions) -> Mix:
        """The best route on its own."""
        numbers = self._quick_enough(conditions, None).nonzero()[0]
        if not numbers.size:
            return {}
        values, usage = self._programme(conditions, numbers)
        return {int(numbers[(values / usage.max(axis=0)).argmax()]): 1.0}

    def with_standby(self, mix: Mix) -> Mix:
        """The mix with a token share for the head alone, if that needs nothing built."""
        if 0 in mix or not self.possible[0] or self.new_sessions[0]:
            return mix
        return self._with_token_share(mix, 0)

    def with_warm(self, mix: Mix, uncut: Iterable[int]) -> Mix:
        """The mix with a token share for each of these routes whose node it leaves unused."""
        ends = {self.routes[number][-1].node for number in mix}
        for number in uncut:
            if self.routes[number][-1].node not in ends and len(mix) < MAX_ROUTES:
                ends.add(self.routes[number][-1].node)
                mix = self._with_token_share(mix, number)
        return mix

    def burst_fps(self, mix: Mix, levels: Sequence[Level]) -> float:
        """Routes that begin on the head fill up together, and frames spill onto the others."""
        head = self._model.observation.head
        at_home = {n: share for n, share in mix.items() if self.routes[n][0].node == head}
        bundles = [{number: 1.0} for number in mix if number not in at_home]
        if len(at_home) > 1 or (at_home and 0 not in at_home):
            total = sum(at_home.values())
            bundles.append({number: share / total for number, share in at_home.items()})
        if 0 in at_home:
            bundles.append({0: 1.0})
        return self._model.spill_fps(map(self.load, bundles), levels)

    def _with_token_share(self, mix: Mix, number: int) -> Mix:
        largest = max(mix, key=mix.__getitem__)
        wider = mix | {largest: round(mix[largest] - STANDBY_SHARE, 3), number: STANDBY_SHARE}
        return wider if self._crowding(wider) is None else mix

    def _judge(self, routes: RouteSet) -> tuple[Flags, Floats]:
        """Which routes could run, and how many sessions each would have to build."""
        observation = self._model.observation
        needed = self._memory_bytes[routes.end] - self._memory_bytes[routes.start]
        runs = routes.end > routes.start
        faults = routes.total(runs & (needed > self._budgets[routes.node]))
        banned = [(n, span) for n, view in observation.nodes.items() for span in view.banned_spans]
        allowed = CODECS_BY_PRECISION[observation.goal.transfer_precision]
        if routes.codecs.difference(allowed):
            lossy = np.array([codec not in allowed for codec in CODECS])[routes.codec]
            faults += np.bincount(routes.hop_route, lossy, len(routes))
        if banned:
            faults += routes.count_stages(banned)
        if observation.goal.keep_input_local or self._split is not None:
            splits = routes.total(np.where(runs & (routes.node == 0), routes.end, 0.0))
            faults += splits < observation.least_split
            if self._split is not None:
                faults += splits != self._split
        return faults == 0, routes.total(runs) - routes.count_stages(self._ready)

    def _quick_enough(self, conditions: Conditions, among: Flags | None) -> Flags:
        """Leave out routes that break the latency limit, or all but the quickest if all do."""
        among = self.possible if among is None else among & self.possible
        limit_ms = self._model.observation.goal.max_latency_ms
        if limit_ms is None or conditions.any_latency or not among.any():
            return among
        weights = self._model.latency_weights(conditions.levels, conditions.link_slowdown)
        latency_s = weights @ self._prices
        quick: Flags = latency_s <= max(limit_ms / 1000, latency_s[among].min())
        return among & quick

    def _occupancy(self, conditions: Conditions) -> Floats:
        return self._model.occupancy(
            conditions.levels, conditions.allowed_heat, conditions.link_slowdown
        )

    def _cost_weights(self, conditions: Conditions) -> Floats:
        weigh = self._model.energy_weights if conditions.thrifty else self._model.latency_weights
        return weigh(conditions.levels, conditions.link_slowdown)

    def _programme(self, conditions: Conditions, numbers: Numbers) -> tuple[Floats, Floats]:
        table = self._table(conditions).take(numbers, axis=1)
        usage, costs = table[:-1], table[-1]
        new_sessions = self.new_sessions[numbers]
        values = 1 / (1 + costs * (COST_WEIGHT / max(costs.min(), 1e-12)))
        if math.isinf(conditions.rate_fps):
            return values - NEW_SESSION_WEIGHT * new_sessions, usage
        values -= COST_WEIGHT * NEW_SESSION_WEIGHT * new_sessions
        table[-1] = 1 / conditions.rate_fps
        return values, table

    def _table(self, conditions: Conditions) -> Floats:
        """By route, its use of each CPU and interface and then its cost."""
        levels = tuple(level.slowdown for level in conditions.levels)
        key = (levels, *conditions.allowed_heat, conditions.thrifty, conditions.link_slowdown)
        if key not in self._tables:
            weights = np.concatenate(
                (self._occupancy(conditions), [self._cost_weights(conditions)])
            )
            self._tables[key] = weights @ self._prices
        return self._tables[key]

    def _rates(self, conditions: Conditions, numbers: Numbers) -> dict[int, float]:
        amounts = self._solve(conditions, numbers).amounts
        return {int(numbers[column]): amount for column, amount in amounts.items()}

    def _simplified(self, conditions: Conditions, rates: dict[int, float]) -> dict[int, float]:
        """Without a route that adds next to nothing, if there are more routes than nodes."""
        if len(rates) <= len(self._views):
            return rates
        least = sorted(rates, key=rates.__getitem__)[:SIMPLIFYING_TRIES]
        for dropped in least:
            fewer = self._rates(conditions, np.array([n for n in rates if n != dropped]))
            if sum(fewer.values()) >= (1 - MIN_GAIN_PER_ROUTE) * sum(rates.values()):
                return fewer
        return rates

    def _solve(self, conditions: Conditions, numbers: Numbers) -> Solution:
        return maximise(*self._programme(conditions, numbers))

    def _dual_weights(self, conditions: Conditions, occupancy: Floats) -> Floats:
        """What each part of a `Load` costs, at the prices of the best mix so far."""
        numbers = self.possible.nonzero()[0]
        cost_weights = self._cost_weights(conditions)
        if not numbers.size:
            return cost_weights
        prices = self._solve(conditions, numbers).prices[: len(occupancy)]
        cheapest = float((cost_weights @ self._prices)[numbers].min()) + 1e-12
        weights: Floats = np.maximum(prices, 0) @ occupancy + cost_weights * COST_WEIGHT / cheapest
        return weights

    def _crowding(self, mix: Mix) -> Flags | None:
        """If the mix overfills a node: the routes that need more there than its main ones do."""
        if len(mix) * self._whole_bytes <= self._least_budget_bytes:
            return None
        held: dict[str, dict[Span, int]] = {}
        nodes = self._model.observation.nodes
        for number in sorted(mix, key=mix.__getitem__, reverse=True):
            for stage in self.routes[number]:
                spans = held.setdefault(stage.node, {})
                if stage.span in spans:
                    continue
                size = int(self._memory_bytes[stage.end] - self._memory_bytes[stage.start])
                spare = nodes[stage.node].memory_budget_bytes - sum(spans.values())
                if size > spare:
                    return self._needing_more(stage.node, spans, spare)
                spans[stage.span] = size
        return None

    def _needing_more(self, name: str, kept: Iterable[Span], spare_bytes: int) -> Flags:
        node = self._model.names.index(name)
        flags = []
        for routes in self._sets:
            needed = self._memory_bytes[routes.end] - self._memory_bytes[routes.start]
            large = routes.total((routes.node == node) & (needed > spare_bytes)) > 0
            flags.append(large & (routes.count_stages((name, span) for span in kept) == 0))
        return np.concatenate(flags)


def _shares(rates: dict[int, float]) -> Mix:
    """Rates as round shares that add up to 1, largest first, without the negligible ones."""
    least = MIN_SHARE * sum(rates.values())
    ranked = sorted(rates, key=rates.__getitem__, reverse=True)[:MAX_ROUTES]
    kept = [number for number in ranked if rates[number] >= least]
    total = sum(rates[number] for number in kept)
    steps = [round(SHARE_STEPS * rates[number] / total) for number in kept]
    if steps:
        steps[0] += SHARE_STEPS - sum(steps)
    return {number: step / SHARE_STEPS for number, step in zip(kept, steps, strict=True)}
