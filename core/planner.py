"""The planner: learns from observations, predicts plans, and shortlists the best of them."""

import math
from collections.abc import Iterable, Sequence

from msgspec.structs import replace

from placerd.core.cost.calibration import Calibration, LinkEstimate
from placerd.core.cost.cost import CostModel
from placerd.core.cost.demand import Demand, DemandTracker
from placerd.core.cost.load_shape import LoadShape
from placerd.core.cost.routes import RouteSet, Stages, short_routes, worthwhile_cuts
from placerd.core.observation import Link, Observation
from placerd.core.plan import Plan, Route, Span
from placerd.core.prediction import Candidate, Prediction
from placerd.core.search.decision import Decision
from placerd.core.search.search import RouteSearch
from placerd.core.search.settling import Settling
from placerd.core.tuning import DEFAULT_TUNING, Tuning
from placerd.core.validation import check_shape, fitting_route

# Routes over several peers are kept from one decision to the next, so a few rounds each will do.
CHAIN_ROUNDS = 3
# Just after new sessions were built, building more takes a larger gain. Once a plan has stood
# for a while, a small gain has time to pay.
SETTLING_S = 15.0
UNSETTLED_COST, SETTLED_COST = 2.0, 0.5
# With no frames coming, only a large change in the cluster is worth getting ready for.
IDLE_COST = 10.0


class Planner:
    """Call `observe` once a period. The other methods then answer for that moment."""

    def __init__(self, tuning: Tuning = DEFAULT_TUNING) -> None:
        self.tuning = tuning
        self._observation: Observation | None = None
        self._forget()

    def _forget(self) -> None:
        self._calibration: Calibration | None = None
        self._demand = DemandTracker()
        self._short: tuple[object, RouteSet, list[int]] | None = None
        self._chains: list[Stages] = []
        self._switched_s = -math.inf
        self._settling = Settling()
        self._turn = 0
        self.foresee()

    def observe(self, observation: Observation) -> None:
        """Correct the cost model from what was measured."""
        previous, self._observation = self._observation, observation
        if previous and _model_of(previous) != _model_of(observation):
            self._forget()
        if self._calibration is None:
            self._calibration = Calibration(observation.profile, self.tuning)
        elif previous and _sessions(observation) - _sessions(previous):
            self._switched_s = observation.time_s
        self._calibration.observe(observation)
        self._demand.observe(observation.traffic)
        self._turn += 1
        self.foresee()

    def foresee(self, *, links: Iterable[Link] = (), offered_fps: float | None = None) -> None:
        """Plan this period for links and a load that are known, not estimated."""
        self._foreseen_links = tuple(links)
        self._foreseen_fps = offered_fps
        self._decision: Decision | None = None
        self._shortlist: tuple[Candidate, ...] | None = None

    def shortlist(self) -> tuple[Candidate, ...]:
        """Distinct valid plans that honour the pin, best first. It is never empty."""
        if self._shortlist is None:
            self._shortlist = self._decide().shortlist()
            routes = (route.stages for each in self._shortlist for route in each.plan.routes)
            self._chains = [stages for stages in dict.fromkeys(routes) if len(stages) > 1]
        return self._shortlist

    @property
    def demand(self) -> Demand:
        """What clients are taken to want now."""
        return self._demand.demand(self._seen()[0].goal)

    @property
    def load_shape(self) -> LoadShape:
        return self._demand.shape

    @property
    def settled_bonus(self) -> float:
        """While nothing changes, the plan in force ranks as if its score were this much higher."""
        return self._decide().settled_bonus

    def predict(self, plan: Plan) -> Prediction:
        return self.assess(plan).prediction

    def assess(self, plan: Plan, origin: str = "policy") -> Candidate:
        """Predict and score any well-formed plan on the present nodes, whether it fits or not."""
        check_shape(plan.routes, self._seen()[0])
        return self._decide().assess(plan, origin)

    def share_out(self, routes: Sequence[Route]) -> tuple[Route, ...]:
        """Those of the routes, with those shares, that carry the most frames at the top clocks."""
        check_shape(routes, self._seen()[0])
        return self._decide().share_out(routes)

    def _seen(self) -> tuple[Observation, Calibration]:
        if self._observation is None or self._calibration is None:
            raise RuntimeError("the planner needs an observation first")
        return self._observation, self._calibration

    def _decide(self) -> Decision:
        if self._decision is None:
            model = self._cost_model()
            observation = model.observation
            split = observation.pin.split
            if split is not None and fitting_route(observation, split=split) is None:
                split = None
            search = RouteSearch(model, *self._short_routes(model), split)
            search.add(self._chains)
            switch_cost = self._switch_cost(model)
            self._decision = Decision(model, search, self.tuning, switch_cost=switch_cost)
            search.add_chains(self._decision.proposer.conditions, CHAIN_ROUNDS, self._turn)
            incumbent = observation.pending or observation.plan
            current = self._decision.assess(incumbent, "current")
            if firmness := self._settling.firmness(model, incumbent, current.prediction):
                self._decision.settle(current, firmness)
        return self._decision

    def _switch_cost(self, model: CostModel) -> float:
        if model.demand.idle:
            return IDLE_COST * self.tuning.switch_cost
        settled = 1 - math.exp((self._switched_s - model.observation.time_s) / SETTLING_S)
        return self.tuning.switch_cost * (
            UNSETTLED_COST + (SETTLED_COST - UNSETTLED_COST) * settled
        )

    def _cost_model(self) -> CostModel:
        observation, calibration = self._seen()
        demand = self._demand.demand(observation.goal)
        if spare_ratio := self._settling.spare_ratio:
            demand = replace(demand, required_fps=(1 + spare_ratio) * demand.required_fps)
        if self._foreseen_fps:
            demand = replace(demand, offered_fps=self._foreseen_fps, peak_fps=self._foreseen_fps)
            if observation.goal.objective != "throughput" and observation.goal.target_fps is None:
                demand = replace(demand, required_fps=self._foreseen_fps)
        foreseen = {(k.sender, k.receiver): LinkEstimate(k) for k in self._foreseen_links}
        cautious = math.isfinite(demand.required_fps) and not foreseen
        caution = self.tuning.link_caution if cautious else 0.0
        links = calibration.links | foreseen
        return CostModel(observation, calibration, demand, self.tuning, links, caution)

    def _short_routes(self, model: CostModel) -> tuple[RouteSet, list[int]]:
        """They take longer to list than to price, and seldom change."""
        observation = model.observation
        profile, split = self._seen()[1].profile, observation.pin.split
        key = (profile, model.names, observation.goal.transfer_precision, split)
        if self._short is None or self._short[0] != key:
            cuts = worthwhile_cuts(profile, split)
            routes = RouteSet(short_routes(observation, cuts), model.names, profile.block_count)
            self._short = (key, routes, cuts)
        return self._short[1:]


def _model_of(observation: Observation) -> tuple[str, str, int]:
    return observation.head, observation.profile.model_id, observation.profile.block_count


def _sessions(observation: Observation) -> set[tuple[str, Span]]:
    return (observation.pending or observation.plan).sessions
