"""One step of the agent's loop: hear, decide, then instruct the worker, the peers and the guard."""

from placerd.core.board import BoardState, ClockRequest
from placerd.core.observation import Traffic
from placerd.core.pins import pinned_clocks
from placerd.daemon.children.source_handle import SourceHandle
from placerd.daemon.children.worker_handle import WorkerHandle
from placerd.daemon.cluster.cluster import Cluster, Survey
from placerd.daemon.cluster.recruiting import PeerFailures
from placerd.daemon.commands.settings import Settings
from placerd.daemon.guard_loop import GuardLoop
from placerd.daemon.mqtt.protocol import Following, PeerNeed, Terms
from placerd.daemon.planning import views
from placerd.daemon.planning.head import HeadPlanner
from placerd.daemon.status.frame_meter import FrameMeter
from placerd.pipeline.protocol.messages import Orders, Service


class Node:
    """Ties the worker, the head's planning and the cluster together. Each of them is optional."""

    def __init__(
        self,
        settings: Settings,
        guard: GuardLoop,
        *,
        worker: WorkerHandle | None,
        head: HeadPlanner | None,
        cluster: Cluster | None,
        source: SourceHandle | None,
        dry_run: bool,
    ) -> None:
        self.name = settings.config.node.id
        self.settings = settings
        self.guard = guard
        self.worker = worker
        self.head = head
        self.cluster = cluster
        self.source = source
        self.dry_run = dry_run
        self.meter = FrameMeter()
        self.survey = Survey()
        self._peer_failures = PeerFailures()

    def step(self, now_s: float) -> None:
        board = self.guard.state
        self.settings.expire_pin(now_s)
        if self.worker:
            self._hear(self.worker, now_s)
            self._decide(self.worker, board, now_s)
            self.worker.order(self._orders(self.worker, board, now_s))
            self._speak(self.worker, board, now_s)
        self.guard.post(self._own_clocks(board, now_s), self.settings.temperature_limit_c, now_s)

    def _hear(self, worker: WorkerHandle, now_s: float) -> None:
        for report in worker.poll(now_s):
            self.meter.add_report(report)
            self._add_traffic(report.traffic, now_s)
        self.meter.expire(now_s)
        if self.source:
            # What a live source had to drop is load that the worker never saw.
            dropped = self.source.take_dropped()
            self.meter.dropped += dropped
            self._add_traffic(Traffic(offered_frames=dropped), now_s)
        if self.cluster:
            self.survey = self.cluster.survey(
                now_s,
                linked=worker.linked,
                head_heard_s=worker.head_heard_s,
                busy=self._peer_need(now_s) == "busy",
            )

    def _add_traffic(self, traffic: Traffic, now_s: float) -> None:
        if self.head:
            self.meter.add_traffic(traffic, now_s)
            self.head.add_traffic(traffic, now_s)

    def _decide(self, worker: WorkerHandle, board: BoardState, now_s: float) -> None:
        profile, report = worker.profile, worker.report
        if self.head is None or profile is None or report.own is None:
            return
        banned = worker.banned(now_s).get(profile.model_id, ())
        nodes = {self.name: views.own_view(board, report.own, banned)}
        nodes |= views.peer_views(self.survey, report, profile, self.name, now_s)
        self.head.step(now_s, self.settings, profile, nodes, report.links)

    def _orders(self, worker: WorkerHandle, board: BoardState, now_s: float) -> Orders:
        goal, terms = self.settings.goal, self.survey.terms
        rollout = self.head.rollout if self.head else None
        routes = rollout.routes if rollout else None
        if not routes and board.verdict.shedding:
            routes = None  # Heat passes, so frames wait for it where they would fail for memory.
        return Orders(
            routes=routes,
            hold=bool(rollout and rollout.cramped),
            prepare=rollout.spans_on(self.name) if rollout else (),
            leased=tuple(sorted(self.survey.followers)),
            service=terms.service if terms else None,
            addresses=terms.addresses if terms else self.survey.follower_addresses,
            transfer_precision=goal.transfer_precision,
            keep_input_local=goal.keep_input_local,
            shedding=board.verdict.shedding,
            clock_ratio=round(board.spec.clock_ratio(board.reading.actual_khz), 2),
            banned=worker.banned(now_s),
        )

    def _speak(self, worker: WorkerHandle, board: BoardState, now_s: float) -> None:
        if self.cluster is None:
            return
        peer_need = "none" if self.survey.lease else self._peer_need(now_s)
        self._note_peer_failures(worker, now_s)
        self.cluster.announce(
            now_s,
            board,
            peer_need,
            self._following(worker, now_s),
            allowed_peers=self.settings.config.cluster.peers,
            unusable_peers=self._peer_failures.unusable,
        )
        terms_by_peer = {}
        if self.head and worker.profile:
            for peer in self.cluster.wanted_peers(self.survey, in_use=self.head.rollout.nodes):
                terms_by_peer[peer] = self._terms(self.head, peer, worker.profile.model_id, now_s)
        self.cluster.offer(now_s, self.survey, terms_by_peer)

    def _note_peer_failures(self, worker: WorkerHandle, now_s: float) -> None:
        failing = {
            name
            for name, following in self.survey.followers.items()
            if name in worker.report.link_errors or (following.model and following.model.error)
        }
        nonces = {name: each.stamp.nonce for name, each in self.survey.announcements.items()}
        working = self.head.nodes if self.head else {}
        self._peer_failures.note(now_s, nonces, failing=failing, working=working)

    def _following(self, worker: WorkerHandle, now_s: float) -> Following | None:
        offer, terms = self.survey.lease, self.survey.terms
        if offer is None or terms is None:
            return None
        return Following(
            head=offer.head,
            head_nonce=offer.stamp.nonce,
            model=worker.report.served,
            banned_spans=worker.banned(now_s).get(terms.service.model_id, ()),
        )

    def _terms(self, head: HeadPlanner, peer: str, model_id: str, now_s: float) -> Terms:
        hands_off = self.settings.paused or self.dry_run
        addresses = self.survey.follower_addresses
        return Terms(
            service=Service(head=self.name, model_id=model_id, spans=head.rollout.spans_on(peer)),
            clocks=None if hands_off else head.clock_request(peer, now_s),
            addresses={name: address for name, address in addresses.items() if name != peer},
        )

    def _own_clocks(self, board: BoardState, now_s: float) -> ClockRequest | None:
        if self.settings.paused:
            return None
        if terms := self.survey.terms:
            request = terms.clocks
        else:
            request = self.head.clock_request(self.name, now_s) if self.head else None
        if pinned := pinned_clocks({}, self.settings.pin, self.name, board.spec):
            clocks = (request.clocks if request else {}) | pinned
            return ClockRequest(clocks=clocks, busy=request.busy if request else False)
        return request

    def _peer_need(self, now_s: float) -> PeerNeed:
        has_model = self.worker is not None and self.worker.profile is not None
        return self.head.peer_need(now_s) if self.head and has_model else "none"
