"""One decision: turns the searches' proposals into a ranked shortlist."""

import math
from collections.abc import Iterable, Sequence

from msgspec.structs import replace

from placerd.core.cost.cost import CostModel, Load
from placerd.core.cost.node import Level
from placerd.core.objectives import blocked_ratio
from placerd.core.pins import apply_pin
from placerd.core.plan import Plan, Route
from placerd.core.prediction import Candidate
from placerd.core.search.proposals import SHORT_HORIZON_S, Proposal, Proposer
from placerd.core.search.readiness import ready_proposals
from placerd.core.search.scoring import Scorer
from placerd.core.search.search import Conditions, Mix, RouteSearch
from placerd.core.tuning import Tuning
from placerd.core.validation import plan_can_run, routes_can_run

MAX_CANDIDATES = 15
# The relative gain that makes each kind of change worthwhile. Even a free one must gain something,
# or noise would send the peers a new plan every period.
RECLOCK_COST = 0.002
RESHARE_COST = 0.012
REROUTE_COST = 0.006
# Enough that a plan gives way to its twin with a standby route at home.
UNHEDGED_COST = RESHARE_COST + REROUTE_COST + 0.005
# A route over several peers has many sessions to build, and counts on links that are only guessed.
CHAIN_COST = 0.05
# A clock that is too hot, and held down only by the guard, overshoots each time the guard lets go.
LEANING_COST = 0.01
# For any change to a plan that has settled. More than noise gains, and less than a miss costs.
UNSETTLING_COST = 0.1
# A load that is this near the target rate puts a plan to the test.
FULL_RATE_RATIO = 0.97


class Decision:
    def __init__(
        self, model: CostModel, search: RouteSearch, tuning: Tuning, *, switch_cost: float
    ) -> None:
        self._model = model
        self._search = search
        self._switch_cost = switch_cost
        self._scorer = Scorer(model, tuning)
        self.proposer = Proposer(model, search, tuning)
        observation = model.observation
        self._incumbent = observation.pending or observation.plan
        self._incumbent_mix = search.mix_of(self._incumbent.routes)
        self._settable_nodes = sum(bool(node.levels[0].clocks) for node in model.nodes)
        self._heat_now = [node.allowed_heat(SHORT_HORIZON_S, 0.0) for node in model.nodes]
        self._heat_sustained = [node.allowed_heat(math.inf, 0.0) for node in model.nodes]
        self._proposals: dict[object, tuple[Candidate, Proposal]] = {}
        self.settled_bonus = 0.0

    def settle(self, current: Candidate, firmness: float) -> None:
        """Rank the plan in force above all but much better ones."""
        expected, scorer = current.prediction, self._scorer
        self.settled_bonus = firmness * UNSETTLING_COST * max(1.0, scorer.gain_unit(expected))
        if self._model.observation.goal.objective == "energy":
            # Shares that have drifted from the boards' speeds lose no frames, because frames spill.
            capacity_fps = math.inf if self._is_keeping_up() else current.burst_fps
            proven = replace(expected, capacity_fps=capacity_fps)
            self.settled_bonus += scorer.reward(proven) - scorer.reward(expected)

    def _is_keeping_up(self) -> bool:
        """Frames that come at the full rate and do not wait say more than a forecast does."""
        observation, demand = self._model.observation, self._model.demand
        is_full_rate = demand.mean_fps >= FULL_RATE_RATIO * (observation.goal.target_fps or 0)
        traffic = observation.traffic
        is_flowing = bool(traffic.delivered_frames) and not traffic.backlog_frames
        return is_full_rate and is_flowing and not blocked_ratio(traffic)

    def shortlist(self) -> tuple[Candidate, ...]:
        observation = self._model.observation
        for origin, plan in (("pending", observation.pending), ("current", observation.plan)):
            if plan and plan_can_run(plan, observation) and apply_pin(plan, observation) == plan:
                self._consider(self._proposal(plan, origin), plan)
        pinned = observation.pin.routes
        if pinned and routes_can_run(pinned, observation):
            self._consider_all(
                [self.proposer.clocked("pinned", self._search.mix_of(pinned))], pinned
            )
        else:
            pinned = None
            self._consider_all(self.proposer.searched(self._incumbent_mix))
        if not self._proposals:
            self._consider(self.proposer.clocked("no_route", {}))
        _, best = max(self._proposals.values(), key=lambda pair: pair[0].score)
        self._consider_all(self.proposer.reclocked(best, reshare=pinned is None), pinned)
        ready = () if pinned else ready_proposals(self._model, self._search, self.proposer, best)
        kept = {id(candidate) for candidate in self._consider_all(ready)}
        candidates = [candidate for candidate, _ in self._proposals.values()]
        candidates.sort(key=lambda c: -c.score - self.settled_bonus * (c.plan == self._incumbent))
        surplus = [
            each
            for each in candidates[1:]
            if each.origin not in ("current", "pending") and id(each) not in kept
        ]
        for _ in range(len(candidates) - MAX_CANDIDATES):
            candidates.remove(surplus.pop())
        return tuple(candidates)

    def assess(self, plan: Plan, origin: str) -> Candidate:
        proposal = self._proposal(plan, origin)
        return self._candidate(plan, origin, proposal.mix, proposal.levels)

    def share_out(self, routes: Sequence[Route]) -> tuple[Route, ...]:
        nodes = self._model.nodes
        flat_out = Conditions(
            [node.levels[-1] for node in nodes], [math.inf] * len(nodes), math.inf, any_latency=True
        )
        among = self._search.only(self._search.mix_of(routes))
        return self._routes(self._search.best_mix(flat_out, among))

    def _routes(self, mix: Mix) -> tuple[Route, ...]:
        return tuple(Route(self._search.routes[number], share) for number, share in mix.items())

    def _proposal(self, plan: Plan, origin: str) -> Proposal:
        levels = [node.level_of(plan.clocks.get(node.name, {})) for node in self._model.nodes]
        return Proposal(origin, self._search.mix_of(plan.routes), levels, plan.low_floor)

    def _consider_all(
        self, proposals: Iterable[Proposal], routes: tuple[Route, ...] | None = None
    ) -> list[Candidate]:
        return [
            self._consider(proposal, self._plan(proposal, routes))
            if routes
            else self._consider(proposal._replace(mix=self.proposer.hedged(proposal.mix)))
            for proposal in proposals
            if proposal.mix
        ]

    def _consider(self, proposal: Proposal, plan: Plan | None = None) -> Candidate:
        """Add a candidate, unless an earlier one is the same."""
        origin, mix, levels, low_floor = proposal
        clocks = (tuple(level.clocks.values()) for level in levels)
        key = (frozenset(mix.items()), low_floor and self._settable_nodes > 0, *clocks)
        if key not in self._proposals:
            plan = plan or self._plan(proposal, self._routes(mix))
            self._proposals[key] = (self._candidate(plan, origin, mix, levels), proposal)
        return self._proposals[key][0]

    def _plan(self, proposal: Proposal, routes: tuple[Route, ...]) -> Plan:
        clocks = self._clocks(proposal.levels)
        return Plan(routes, clocks, proposal.low_floor and bool(clocks))

    def _clocks(self, levels: Sequence[Level]) -> dict[str, dict[str, int]]:
        pairs = zip(self._model.names, levels, strict=True)
        return {name: dict(level.clocks) for name, level in pairs if level.clocks}

    def _candidate(self, plan: Plan, origin: str, mix: Mix, levels: Sequence[Level]) -> Candidate:
        load = self._search.load(mix)
        prediction = self._model.predict(load, levels, self._model.allowed_heat)
        reward = self._scorer.reward(prediction)
        gain_unit = self._scorer.gain_unit(prediction)
        switch_cost = self._change(plan, mix) * gain_unit
        burst_fps = self._search.burst_fps(mix, levels) if len(mix) > 1 else 0.0
        leaning = self._model.leans_on_guard(load, levels, prediction.fps)
        return Candidate(
            plan=plan,
            prediction=prediction,
            score=reward - switch_cost - leaning * LEANING_COST * gain_unit,
            origin=origin,
            switch_cost=switch_cost,
            reward_now=self._reward_within(self._heat_now, load, levels, reward),
            reward_sustained=self._reward_within(self._heat_sustained, load, levels, reward),
            burst_fps=max(burst_fps, prediction.capacity_fps),
        )

    def _reward_within(
        self, allowed_heat: Sequence[float], load: Load, levels: Sequence[Level], planned: float
    ) -> float:
        for level, allowed, usual in zip(
            levels, allowed_heat, self._model.allowed_heat, strict=True
        ):
            if level.heat > allowed or level.heat > usual:
                return self._scorer.reward(self._model.predict(load, levels, allowed_heat))
        return planned

    def _change(self, plan: Plan, mix: Mix) -> float:
        """The relative gain that would make changing to this plan worthwhile."""
        incumbent = self._incumbent
        # A plan that leaves clocks as found gives way to its twin that sets them.
        cost = 0.0 if len(plan.clocks) >= self._settable_nodes else 2 * RECLOCK_COST
        if self.proposer.low_floor and plan.clocks and not plan.low_floor:
            cost += 2 * RECLOCK_COST
        if self.proposer.hedged(mix) != mix:
            cost += UNHEDGED_COST
        if (plan.clocks, plan.low_floor) != (incumbent.clocks, incumbent.low_floor):
            cost += RECLOCK_COST
        if mix != self._incumbent_mix:
            cost += RESHARE_COST
        added = mix.keys() - self._incumbent_mix.keys()
        if any(map(self._search.is_chain, added)):
            cost += CHAIN_COST
        if any(self._search.new_sessions[number] for number in mix):
            return cost + self._switch_cost
        return cost + (REROUTE_COST if added else 0.0)
