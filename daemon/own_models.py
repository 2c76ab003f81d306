"""The node's own models, each with its own planner, its own decisions and its own counts."""

import math
from collections.abc import Mapping
from dataclasses import dataclass, field
from typing import NamedTuple

from msgspec.structs import replace

from placerd.core.backlog import waiting_places
from placerd.core.board import BoardState
from placerd.core.names import main_model
from placerd.core.observation import NodeView, Traffic
from placerd.core.search.sharing import Claim, asked_clocks
from placerd.daemon.children.model_records import ModelRecord
from placerd.daemon.children.worker_handle import WorkerHandle
from placerd.daemon.cluster.cluster import Survey
from placerd.daemon.commands.settings import Settings
from placerd.daemon.config.config import AgentConfig, Config
from placerd.daemon.config.models import models_of
from placerd.daemon.mqtt.protocol import PeerNeed
from placerd.daemon.planning import views
from placerd.daemon.planning.head import HeadPlanner
from placerd.daemon.planning.policy_host import PolicySlot
from placerd.daemon.planning.tenancy import Tenancy
from placerd.daemon.status.frame_meter import FrameMeter
from placerd.pipeline.protocol.messages import (
    ModelOrders,
    ModelSettings,
    Service,
    WorkerReport,
)


@dataclass
class OwnModel:
    name: str
    planner: HeadPlanner
    tenancy: Tenancy
    settings: ModelSettings
    meter: FrameMeter = field(default_factory=FrameMeter)
    record: ModelRecord = field(default_factory=ModelRecord)
    revision: str | None = None
    """The one that the planner is planning for."""
    swaps: int = 0


class MemoryNeed(NamedTuple):
    """What it would take to run every own model whole on this board."""

    missing_bytes: int
    """Beyond the stages that are built."""
    is_short: bool
    """A model that has frames cannot have it."""


class PlanningTotals(NamedTuple):
    decisions: int = 0
    decision_s: float = 0.0
    resplits: int = 0

    def plus(self, planner: HeadPlanner) -> "PlanningTotals":
        return PlanningTotals(
            self.decisions + planner.decisions,
            self.decision_s + planner.decision_s,
            self.resplits + planner.rollout.resplits,
        )


class OwnModels:
    def __init__(self, settings: Settings) -> None:
        self.by_name: dict[str, OwnModel] = {}
        self.meter = FrameMeter()
        """Of all the models, also those that have been removed."""
        self._settings = settings
        self._node = settings.config.node.id
        self._removed = PlanningTotals()
        self._configure(settings.config, reloads=0)

    def configure(self, config: Config) -> None:
        """Follow a config that a reload is about to adopt. Raises if a policy cannot be made."""
        self._configure(config, reloads=self._settings.reloads + 1)

    def use_policies(self, policies: Mapping[str, str], config: Config) -> None:
        for name, policy in policies.items():
            self.by_name[name].planner.policy.use(policy, _agent(name, config))

    def close(self) -> None:
        for model in self.by_name.values():
            model.planner.policy.close()

    @property
    def single(self) -> str | None:
        """The model that a peer of 0.1.0 works on. None until one is in service."""
        return main_model([name for name, model in self.by_name.items() if model.revision])

    @property
    def usable_nodes(self) -> set[str]:
        return {node for planner in self._planners for node in planner.nodes}

    @property
    def nodes_in_use(self) -> set[str]:
        return {node for planner in self._planners for node in planner.rollout.nodes}

    @property
    def planning_totals(self) -> PlanningTotals:
        totals = self._removed
        for planner in self._planners:
            totals = totals.plus(planner)
        return totals

    @property
    def turns_s(self) -> dict[str, float]:
        """By name, the time of one run here, or the longer one that `max_fps` allows each frame."""
        return {
            name: max(model.record.health.model_s, 1 / (self._settings.max_fps(name) or math.inf))
            for name, model in self.by_name.items()
        }

    def add_report(self, report: WorkerReport, now_s: float) -> None:
        for name, counts in report.models.items():
            self.meter.add_report(counts)
            if model := self.by_name.get(name):
                model.meter.add_report(counts)
            self._add_traffic(name, counts.traffic, now_s)

    def add_dropped(self, name: str, frames: int, now_s: float) -> None:
        """What a live source had to drop is load that the worker never saw."""
        self.meter.dropped += frames
        if model := self.by_name.get(name):
            model.meter.dropped += frames
        self._add_traffic(name, Traffic(offered_frames=frames), now_s)

    def catch_up(self, worker: WorkerHandle, now_s: float) -> None:
        """Call after the worker's reports have been added."""
        self.meter.expire(now_s)
        for name, model in self.by_name.items():
            model.meter.expire(now_s)
            model.record = worker.models.get(name, model.record)
            revision = model.record.revision.id if model.record.revision else None
            if model.revision not in (None, revision):
                model.planner.start_over()
                model.swaps += revision is not None
            model.revision = revision

    def decide(self, worker: WorkerHandle, board: BoardState, survey: Survey, now_s: float) -> None:
        for model in self.by_name.values():
            profile, nodes = model.record.profile, self._views(model, worker, board, survey, now_s)
            if profile and nodes:
                model.planner.step(now_s, self._settings, profile, nodes, worker.report.links)

    def orders(self, *, shedding: bool) -> dict[str, ModelOrders]:
        return {name: self._orders(model, shedding) for name, model in self.by_name.items()}

    def services(self, peer: str) -> list[Service]:
        """A peer's part in each model, with `single` first."""
        single = self.single
        return [
            Service(
                head=self._node,
                model_id=revision.model_id,
                revision=revision.id,
                spans=model.planner.rollout.spans_on(peer),
            )
            for model in sorted(self.by_name.values(), key=lambda model: model.name != single)
            if (revision := model.record.revision)
        ]

    def claims(self, node: str, board: BoardState, now_s: float) -> list[Claim]:
        return [model.tenancy.claim(node, board, now_s) for model in self.by_name.values()]

    def memory_need(self, report: WorkerReport, board: BoardState, now_s: float) -> MemoryNeed:
        missing_bytes, is_short = 0, False
        for name, model in self.by_name.items():
            profile, counts = model.record.profile, report.models.get(name)
            if profile and counts and counts.status:
                view, whole = views.own_view(board, counts.status, ()), (0, profile.block_count)
                if whole not in view.ready_spans:
                    whole_bytes = profile.memory_bytes(*whole)
                    missing_bytes += max(0, whole_bytes - counts.status.session_bytes)
                    is_busy = model.planner.peer_need(now_s) == "busy"
                    is_short |= is_busy and whole_bytes > view.memory_budget_bytes
        return MemoryNeed(missing_bytes, is_short)

    def peer_need(self, now_s: float) -> PeerNeed:
        needs = {m.planner.peer_need(now_s) for m in self.by_name.values() if m.revision}
        return "busy" if "busy" in needs else "idle" if needs else "none"

    @property
    def _planners(self) -> list[HeadPlanner]:
        return [model.planner for model in self.by_name.values()]

    def _configure(self, config: Config, *, reloads: int) -> None:
        wanted = {name: m.for_worker(reloads=reloads) for name, m in models_of(config).items()}
        policies = {name: self._settings.policy(name, config) for name in wanted}
        self.use_policies({n: policies[n] for n in wanted if n in self.by_name}, config)
        before, self.by_name = (
            self.by_name,
            {
                name: self.by_name.get(name) or self._make(name, settings, policies[name], config)
                for name, settings in wanted.items()
            },
        )
        for name, model in before.items():
            if name in wanted:
                model.settings = wanted[name]
            else:
                self._removed = self._removed.plus(model.planner)
                model.planner.policy.close()

    def _make(self, name: str, settings: ModelSettings, policy: str, config: Config) -> OwnModel:
        control = replace(config.control, policy=policy)
        slot = PolicySlot(replace(config, control=control, agent=_agent(name, config)))
        planner = HeadPlanner(self._node, slot, name)
        return OwnModel(name, planner, Tenancy(self._node, planner), settings)

    def _add_traffic(self, name: str, traffic: Traffic, now_s: float) -> None:
        self.meter.add_traffic(traffic, now_s)
        if model := self.by_name.get(name):
            model.meter.add_traffic(traffic, now_s)
            here = (stage.frames for stage in traffic.stages if stage.node == self._node)
            model.meter.computed_here += sum(here)
            model.tenancy.add_traffic(traffic)
            model.planner.add_traffic(traffic, now_s)

    def _views(
        self, model: OwnModel, worker: WorkerHandle, board: BoardState, survey: Survey, now_s: float
    ) -> dict[str, NodeView]:
        """Empty while the worker does not have the revision that is being planned for."""
        profile, report = model.record.profile, worker.report.models.get(model.name)
        status = report.status if report else None
        if profile is None or status is None or status.revision != model.revision:
            return {}
        banned = worker.banned(now_s).get(profile.model_id, ())
        # A peer of 0.1.0 names no revision.
        revisions = {status.revision, ""} if model.name == self.single else {status.revision}
        guests = asked_clocks([lease.terms.claim for lease in survey.leases.values()])
        home = replace(views.own_view(board, status, banned), others_clocks=guests)
        nodes = {self._node: home} | views.peer_views(
            survey, worker.report, profile, self._node, now_s, revisions=revisions
        )
        siblings = [other for other in self.by_name.values() if other is not model]
        nodes = model.tenancy.narrow(nodes, [other.tenancy for other in siblings], now_s)
        others = [other.planner for other in siblings]
        return {
            node: views.with_less_memory(view, sum(other.unbuilt_bytes(node) for other in others))
            for node, view in nodes.items()
        }

    def _orders(self, model: OwnModel, shedding: bool) -> ModelOrders:
        goal, rollout = self._settings.goal(model.name), model.planner.rollout
        max_fps, seen = self._settings.max_fps(model.name), model.planner.observation
        is_capped = max_fps or self._settings.caps.max_power_w  # Frames would then wait long.
        return ModelOrders(
            settings=model.settings,
            revision=model.revision,
            # Heat passes, so frames wait for it where they would fail for memory.
            routes=None if shedding and not rollout.routes else rollout.routes,
            hold=bool(rollout.cramped),
            prepare=rollout.spans_on(self._node),
            transfer_precision=goal.transfer_precision,
            keep_input_local=goal.keep_input_local,
            max_fps=max_fps,
            may_batch=goal.objective == "throughput" and goal.max_latency_ms is None,
            waiting_places=waiting_places(goal, seen.profile) if seen and not is_capped else 1,
        )


def _agent(name: str, config: Config) -> AgentConfig:
    """Only one model learns: a learner is a large process, and has the board's one file."""
    learns = config.agent.learn and name == main_model(models_of(config))
    return replace(config.agent, learn=learns)
