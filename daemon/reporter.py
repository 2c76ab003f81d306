"""Shows what a node is doing: in its status, on MQTT, to systemd and in the log."""

import importlib.metadata
from collections.abc import Iterable, Iterator, Sequence
from typing import Any

import msgspec

from placerd.core.names import main_model
from placerd.core.problem import Problem
from placerd.daemon.model_states import model_state
from placerd.daemon.mqtt.broker import Broker
from placerd.daemon.mqtt.protocol import Topics
from placerd.daemon.node import Node
from placerd.daemon.serving.handle import ServerHandle
from placerd.daemon.status import parts
from placerd.daemon.status.engines import engine_problems, served_engines
from placerd.daemon.status.notify import Notifier
from placerd.daemon.status.problem_log import ProblemLog
from placerd.daemon.status.readiness import reasons_not_ready
from placerd.daemon.status.status import (
    FrameStatus,
    ModelState,
    ModelSummary,
    Role,
    Status,
    Totals,
)
from placerd.pipeline.protocol.messages import WorkerReport
from placerd.support.periodic import Cadence

# Every state lists every peer, so a large cluster publishes less often to spare the broker.
PEERS_PER_STATE_S = 8

_MAIN_FIELDS = (
    *("policy", "objective", "target_fps", "max_latency_ms", "target_met", "max_fps"),
    *("plan", "pending_plan", "runners_up"),
)
_MAIN_FRAME_FIELDS = (
    *("fps", "latency_ms", "arrival_latency_ms", "latency_p95_ms"),
    *("backlog", "counted_s", "blocked_s"),
)


class Reporter:
    def __init__(
        self,
        node: Node,
        *,
        servers: Sequence[ServerHandle],
        broker: Broker | None,
        notifier: Notifier,
        now_s: float,
    ) -> None:
        self._node = node
        self._servers = servers
        self._broker = broker
        self._notifier = notifier
        self._software = importlib.metadata.version("placerd")
        self._topic = Topics(node.settings.config.cluster.name).of(node.name, "state")
        self._problem_log = ProblemLog()
        self._cadence = Cadence()
        self._target_missed_s = 0.0
        self._reported_s = now_s
        self.status = self._status()
        self.totals = self._totals()

    def report(self, now_s: float) -> None:
        before = self.status
        status = self.status = self._status()
        if any(model.target_met is False for model in status.models.values()):
            self._target_missed_s += now_s - self._reported_s
        self._reported_s = now_s
        self.totals = self._totals()

        for server in self._servers:
            server.update(status, now_s)
        self._problem_log.note(status.problems, now_s)
        due = self._cadence.is_due(now_s, max(1.0, len(status.peers) / PEERS_PER_STATE_S))
        if due or _as_commanded(status) != _as_commanded(before):
            self._notifier.status(parts.one_line(status))
            if self._broker:
                self._broker.publish(self._topic, msgspec.json.encode(status), retain=True)

    def _status(self) -> Status:
        node, settings = self._node, self._node.settings
        worker = node.worker
        report = worker.report if worker else WorkerReport()
        models = {
            name: model_state(model, settings, report.models.get(name))
            for name, model in node.models.by_name.items()
        }
        status = Status(
            **parts.board_fields(node.name, node.guard.state, node.followings),
            **self._main_fields(models.get(main_model(models) or "")),
            cluster=settings.config.cluster.name,
            role=self._role(),
            software=self._software,
            paused=settings.paused,
            dry_run=node.dry_run,
            overrides=settings.overrides,
            persisted=settings.persisted,
            broker_connected=self._broker.connected if self._broker else None,
            worker_pid=worker.child.pid if worker else None,
            peers=tuple(
                parts.peer_statuses(node.name, node.survey, report.links, node.models.usable_nodes)
            ),
            problems=tuple(dict.fromkeys(self._problems(models.values()))),
            models=models,
            sources={
                name: parts.source_status(each) for name, each in node.sources.by_name.items()
            },
            served_engines=served_engines(report, models),
        )
        return msgspec.structs.replace(status, ready=not reasons_not_ready(status))

    def _role(self) -> Role:
        if self._node.settings.models:
            return "head"
        return "peer" if self._node.cluster else "governor"

    def _main_fields(self, main: ModelState | None) -> dict[str, Any]:
        """The fields that name no model. Their counts are sums, and the rest describes `main`."""
        node = self._node
        main_frames = main.frames if main else FrameStatus()
        frames = msgspec.structs.replace(
            node.models.meter.status,
            **{key: getattr(main_frames, key) for key in _MAIN_FRAME_FIELDS},
            computed_here=node.stage_frames,
        )
        if main:
            summary = ModelSummary(name=main.name, id=main.id, blocks=main.blocks)
            return {key: getattr(main, key) for key in _MAIN_FIELDS} | {
                "model": summary,
                "frames": frames,
            }
        goal = node.settings.goal(None)
        return parts.plan_fields(node.name, None) | {
            "model": None,
            "frames": frames,
            "policy": node.settings.policy(None),
            "objective": goal.objective,
            "target_fps": goal.target_fps,
            "max_latency_ms": goal.max_latency_ms,
            "target_met": None,
        }

    def _problems(self, models: Iterable[ModelState]) -> Iterator[Problem]:
        node = self._node
        for part in (
            node.guard.board,
            node.settings,
            node.worker,
            *models,
            node.survey,
            node.sources,
        ):
            if part:
                yield from part.problems
        if node.worker:
            yield from engine_problems(node.worker.report)
        for server in self._servers:
            yield from server.problems
        if self._broker and (problem := self._broker.problem):
            yield problem

    def _totals(self) -> Totals:
        node, meter = self._node, self._node.models.meter
        totals = Totals(
            energy_j=node.guard.energy_j,
            guard_interventions=node.guard.interventions,
            latency_counts=meter.latency_counts,
            latency_s=meter.total.latency_s,
            stage_compute_s=node.stage_compute_s,
            target_missed_s=self._target_missed_s,
        )
        for model in node.models.by_name.values():
            total = model.meter.total
            seconds = total.waiting_s + total.latency_s
            totals.model_latencies[model.name] = (model.meter.arrival_counts, seconds)
        if worker := node.worker:
            depths = [model.queue_depths for model in worker.report.models.values()]
            totals.queue_depths = {
                **{key: sum(d.get(key, 0) for d in depths) for key in ("waiting", "under_way")},
                "serving": worker.report.serving_frames,
            }
            totals.worker_restarts = worker.restarts
        totals.decisions, totals.decision_s, totals.resplits = node.models.planning_totals
        if name := main_model(node.models.by_name):
            planner = node.models.by_name[name].planner
            totals.reward, totals.loss = planner.reward, planner.policy.loss
        return totals


def _as_commanded(status: Status) -> object:
    """What operators change, and wait to see."""
    return status.paused, status.overrides, [source.stopped for source in status.sources.values()]
