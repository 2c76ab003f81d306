"""The planning that a node does for one of its own models."""

import logging
import math
import time

from msgspec.structs import replace

from placerd.core.backlog import BacklogAlarm
from placerd.core.board import ClockRequest
from placerd.core.errors import PlanError
from placerd.core.names import DEFAULT_NAME
from placerd.core.objectives import reward
from placerd.core.observation import Link, NodeView, Observation, Traffic
from placerd.core.pins import apply_pin, with_pinned_governor
from placerd.core.plan import WORKING_FOR_S, Plan, Route
from placerd.core.planner import Planner
from placerd.core.prediction import Candidate, Prediction
from placerd.core.problem import Problem
from placerd.core.profile import ModelProfile
from placerd.core.validation import check_pin, fitting_route, routes_can_run
from placerd.daemon.commands.settings import Settings
from placerd.daemon.mqtt.protocol import PeerNeed
from placerd.daemon.planning.policy_host import PROBLEM_CLEARS_AFTER_DECISIONS, PolicySlot
from placerd.daemon.planning.rollout import Rollout, unprepared_nodes
from placerd.support.periodic import Cadence

log = logging.getLogger(__name__)

# Peers are kept from other heads for this long, so that bursts do not pass them back and forth.
BUSY_FOR_S = 60.0
# A decision from fewer frames than this period holds would mostly be noise.
MIN_PERIOD_S = 0.1


class HeadPlanner:
    def __init__(self, node: str, policy: PolicySlot, model: str = DEFAULT_NAME) -> None:
        self.policy = policy
        self.planner = Planner()
        self.rollout = Rollout()
        self.observation: Observation | None = None
        self.nodes: dict[str, NodeView] = {}
        self.shortlist: tuple[Candidate, ...] = ()
        """Empty while the planner is failing."""
        self.decisions = 0
        self.decision_s = 0.0
        self.reward: float | None = None
        self._node = node
        self._model = model
        self._traffic = Traffic()
        self._worked_s = -math.inf
        self._alarm = BacklogAlarm()
        self._alarmed = False
        self._cadence = Cadence()
        self._premises: object = None
        self._failure: Problem | None = None
        self._successes = 0

    def add_traffic(self, traffic: Traffic, now_s: float) -> None:
        self._traffic += traffic
        if traffic.offered_frames or traffic.delivered_frames or traffic.blocked_s:
            self._worked_s = now_s
        if traffic.backlog_frames and self._alarm.rings(now_s):
            self._alarmed = True

    def start_over(self) -> None:
        """The model has been swapped, so plans and timings no longer hold. The load still does."""
        self.planner, self.rollout = Planner(), Rollout(resplits=self.rollout.resplits)
        self.observation, self.nodes, self.shortlist, self._premises = None, {}, (), None
        self._traffic = replace(self._traffic, stages=(), hops=())

    def is_working_on(self, node: str, now_s: float) -> bool:
        """Whether the model has had frames lately, and runs on that node."""
        nodes = self.rollout.active.nodes if self.rollout.active else {self._node}
        return node in nodes and now_s - self._worked_s < WORKING_FOR_S

    def unbuilt_bytes(self, node: str) -> int:
        """The memory that its plans are about to take there, which still shows as free."""
        if self.observation is None or node not in self.nodes:
            return 0
        spans = set(self.rollout.spans_on(node)) - set(self.nodes[node].ready_spans)
        return self.observation.profile.stages_bytes(spans)

    def peer_need(self, now_s: float) -> PeerNeed:
        return "busy" if now_s - self._worked_s < BUSY_FOR_S else "idle"

    def step(
        self,
        now_s: float,
        settings: Settings,
        profile: ModelProfile,
        nodes: dict[str, NodeView],
        links: tuple[Link, ...],
    ) -> None:
        """Decide once per period, and at once on a sudden backlog or a change in the premises."""
        self.nodes = self.rollout.with_promised_room(self._without_idle_stale(nodes), profile)
        self.rollout.advance(self.nodes, profile)

        period_s = max(settings.config.control.period_s, MIN_PERIOD_S)
        premises = (
            [(name, view.board.verdict.shedding) for name, view in self.nodes.items()],
            settings.goal(self._model),
            settings.pin(self._model),
            settings.paused,
            self.policy.host,
        )
        if self._cadence.is_due(now_s, period_s) or premises != self._premises or self._alarmed:
            self._premises, self._alarmed = premises, False
            self._decide(self._observe(now_s, settings, profile, links), paused=settings.paused)
            self.rollout.advance(self.nodes, profile)

    def clock_request(self, node: str, now_s: float) -> ClockRequest | None:
        plan, pending = self.rollout.active, self.rollout.pending
        return plan.clock_request(node, now_s - self._worked_s, pending) if plan else None

    def predict(self, plan: Plan) -> Prediction | None:
        """None if one of the plan's nodes has left, or the planner cannot say."""
        if not (self.shortlist and self.observation and plan.nodes <= set(self.observation.nodes)):
            return None
        try:
            return self.planner.predict(plan)
        except Exception as error:
            self._note_failure(error)
            return None

    @property
    def problems(self) -> list[Problem]:
        problems = [*self.policy.host.problems, *filter(None, [self._failure])]
        if self.observation is None:
            return problems
        if self.rollout.is_stranded:
            message = "No route can run the model: the nodes lack the memory, or are too hot."
            fix = "Cool the boards, free some memory, or add a node."
            problems.append(Problem(code="no_route", message=message, fix=fix))
        try:
            check_pin(self.observation.pin, self.observation)
        except PlanError as error:
            message = f"The pin must wait: {error}."
            fix = "Wait for that node, or run `placerd ctl unpin`."
            problems.append(Problem(code="pin_suspended", message=message, fix=fix))
        return problems

    def _without_idle_stale(self, nodes: dict[str, NodeView]) -> dict[str, NodeView]:
        """Without the broker a peer can carry on, but cannot be given anything new."""
        working = self.rollout.active.nodes if self.rollout.active else ()
        return {name: view for name, view in nodes.items() if name in working or not view.stale}

    def _observe(
        self, now_s: float, settings: Settings, profile: ModelProfile, links: tuple[Link, ...]
    ) -> Observation:
        traffic, self._traffic = self._traffic.within(settings.max_fps(self._model)), Traffic()
        self.observation = Observation(
            time_s=now_s,
            head=self._node,
            goal=settings.goal(self._model),
            profile=profile,
            nodes=self.nodes,
            links=tuple(link for link in links if {link.sender, link.receiver} <= set(self.nodes)),
            plan=self.rollout.active or Plan((Route.whole(self._node, profile.block_count),)),
            pending=self.rollout.pending,
            traffic=traffic,
            pin=settings.pin(self._model),
        )
        if traffic.window_s:
            self.reward = reward(self.observation)
        return self.observation

    def _decide(self, observation: Observation, *, paused: bool) -> None:
        started_s = time.perf_counter()
        self.policy.pace_learning(observation)
        self._consult_planner(observation)
        # A plan without a route is not worth freezing: it would fail frames until the resume.
        if paused and not self.rollout.is_stranded:
            self.rollout.pending = None
            return
        if self.shortlist:
            plan = self._agreeable(self.policy.host.decide(observation, self.planner))
        else:
            plan = _unplanned(observation)
        self.rollout.propose(with_pinned_governor(plan, observation.pin))
        self.decisions += 1
        self.decision_s += time.perf_counter() - started_s

    def _consult_planner(self, observation: Observation) -> None:
        try:
            self.planner.observe(observation)
            self.shortlist = self.planner.shortlist()
        except Exception as error:
            # What it had learned may be the cause.
            self.planner, self.shortlist = Planner(), ()
            self._note_failure(error)
        else:
            self._successes += 1
            if self._successes >= PROBLEM_CLEARS_AFTER_DECISIONS:
                self._failure = None

    def _note_failure(self, error: Exception) -> None:
        self._successes = 0
        if self._failure is None:
            log.error("the planner raised an exception", exc_info=error)
            self._failure = Problem(
                code="planner_failed",
                message=f"The planner failed with {type(error).__name__}: {error}.",
                fix="Frames are still served. Please report this, with the traceback in the log.",
            )

    def _agreeable(self, plan: Plan) -> Plan:
        """The plan, or the next best if a peer that cannot be told would have to prepare it."""
        stale = {name for name, view in self.nodes.items() if view.stale}
        if not stale:
            return plan
        options = (plan, *(candidate.plan for candidate in self.shortlist))
        return next((o for o in options if not unprepared_nodes(o, self.nodes) & stale), plan)


def _unplanned(observation: Observation) -> Plan:
    """The routes that are on their way or in force, or else any that fits, at clocks as found."""
    for plan in (observation.pending, observation.plan):
        if plan and plan.routes and routes_can_run(plan.routes, observation):
            return apply_pin(Plan(plan.routes), observation)
    route = fitting_route(observation)
    return apply_pin(Plan((route,) if route else ()), observation)
