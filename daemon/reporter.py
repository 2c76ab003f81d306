"""Shows what a node is doing: in its status, on MQTT, to systemd and in the log."""

import importlib.metadata
from collections.abc import Iterator

import msgspec

from placerd.core.objectives import target_met
from placerd.core.problem import Problem
from placerd.daemon.mqtt.broker import Broker
from placerd.daemon.mqtt.protocol import Topics
from placerd.daemon.node import Node
from placerd.daemon.status import parts
from placerd.daemon.status.notify import Notifier
from placerd.daemon.status.problem_log import ProblemLog
from placerd.daemon.status.readiness import reasons_not_ready
from placerd.daemon.status.status import ModelSummary, Role, SourceStatus, Status, Totals
from placerd.support.periodic import Cadence

# Every state lists every peer, so a large cluster publishes less often to spare the broker.
PEERS_PER_STATE_S = 8


class Reporter:
    def __init__(
        self,
        node: Node,
        *,
        broker: Broker | None,
        notifier: Notifier,
        now_s: float,
    ) -> None:
        self._node = node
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
        if status.target_met is False:
            self._target_missed_s += now_s - self._reported_s
        self._reported_s = now_s
        self.totals = self._totals()

        self._problem_log.note(status.problems, now_s)
        due = self._cadence.is_due(now_s, max(1.0, len(status.peers) / PEERS_PER_STATE_S))
        if due or (status.paused, status.overrides) != (before.paused, before.overrides):
            self._notifier.status(parts.one_line(status))
            if self._broker:
                self._broker.publish(self._topic, msgspec.json.encode(status), retain=True)

    def _status(self) -> Status:
        node, settings = self._node, self._node.settings
        goal, lease, worker = settings.goal, node.survey.lease, node.worker
        met = target_met(goal, node.meter.recent)
        links = worker.report.links if worker else ()
        status = Status(
            **parts.board_fields(node.name, node.guard.state, lease.head if lease else None),
            **parts.plan_fields(node.name, node.head),
            cluster=settings.config.cluster.name,
            role=self._role(),
            software=self._software,
            policy=node.head.policy.host.active if node.head else settings.policy,
            objective=goal.objective,
            target_fps=goal.target_fps,
            max_latency_ms=goal.max_latency_ms,
            target_met=met,
            paused=settings.paused,
            dry_run=node.dry_run,
            overrides=settings.overrides,
            broker_connected=self._broker.connected if self._broker else None,
            worker_pid=worker.child.pid if worker else None,
            model=self._model(),
            frames=node.meter.status,
            peers=tuple(parts.peer_statuses(node.name, node.survey, links, node.head)),
            problems=tuple(self._problems(target_missed=met is False)),
            sources=self._sources(),
        )
        return msgspec.structs.replace(status, ready=not reasons_not_ready(status))

    def _sources(self) -> dict[str, SourceStatus]:
        if (source := self._node.source) is None:
            return {}
        return {"default": SourceStatus(up=source.up, frames=dict(source.frame_counts))}

    def _role(self) -> Role:
        if self._node.head:
            return "head"
        return "peer" if self._node.cluster else "governor"

    def _model(self) -> ModelSummary | None:
        path, worker = self._node.settings.config.pipeline.model, self._node.worker
        if path is None or worker is None:
            return None
        if worker.profile is None:
            return ModelSummary(name=path.stem, id=None, blocks=None)
        profile = worker.profile
        return ModelSummary(name=path.stem, id=profile.model_id, blocks=profile.block_count)

    def _problems(self, *, target_missed: bool) -> Iterator[Problem]:
        node = self._node
        for part in (node.guard.board, node.worker, node.head, node.survey, node.source):
            if part:
                yield from part.problems
        if self._broker and (problem := self._broker.problem):
            yield problem
        if target_missed:
            yield Problem(
                code="target_missed",
                message="The target is not being met; the plan comes as close as it can.",
                fix="`placerd status` shows what holds it back.",
            )

    def _totals(self) -> Totals:
        node, meter = self._node, self._node.meter
        totals = Totals(
            energy_j=node.guard.energy_j,
            guard_interventions=node.guard.interventions,
            latency_counts=meter.latency_counts,
            latency_s=meter.total.latency_s,
            stage_compute_s=meter.stage_compute_s,
            target_missed_s=self._target_missed_s,
        )
        if worker := node.worker:
            totals.queue_depths = worker.report.queue_depths
            totals.worker_restarts = worker.restarts
        if head := node.head:
            totals.decisions, totals.decision_s = head.decisions, head.decision_s
            totals.resplits = head.rollout.resplits
            totals.reward, totals.loss = head.reward, head.policy.loss
        return totals
