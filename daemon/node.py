"""One step of the agent's loop: hear, decide, then instruct the worker, the peers and the guard."""

import os

from msgspec.structs import replace

from placerd.core.board import BoardState, ClockRequest
from placerd.core.pins import pinned_clocks
from placerd.core.search.sharing import joint_claim
from placerd.daemon.children.sources import Sources
from placerd.daemon.children.worker_handle import WorkerHandle
from placerd.daemon.cluster.cluster import Cluster, Survey
from placerd.daemon.cluster.lease import Lease
from placerd.daemon.cluster.lender import Lender
from placerd.daemon.cluster.recruiting import PeerFailures
from placerd.daemon.commands.settings import Settings
from placerd.daemon.guard_loop import GuardLoop
from placerd.daemon.mqtt.protocol import Following, Terms
from placerd.daemon.own_models import OwnModels
from placerd.pipeline.protocol.engine_setup import EngineReport
from placerd.pipeline.protocol.messages import Orders

DEMAND_STEP = 1 / 16


class Node:
    """Ties the worker, the own models and the cluster together. Each of them is optional."""

    def __init__(
        self,
        settings: Settings,
        guard: GuardLoop,
        *,
        worker: WorkerHandle | None,
        models: OwnModels,
        cluster: Cluster | None,
        sources: Sources,
        dry_run: bool,
    ) -> None:
        self.name = settings.config.node.id
        self.settings = settings
        self.guard = guard
        self.worker = worker
        self.models = models
        self.cluster = cluster
        self.sources = sources
        self.dry_run = dry_run
        self.stage_frames, self.stage_compute_s = 0, 0.0
        """Computed on this board since the start, for any head."""
        self.survey = Survey()
        self.followings: list[Following] = []
        """One for each head that this node works for."""
        self.cluster_keys: tuple[bytes, ...] = ()
        self._lender = Lender()
        self._reserved_bytes = 0
        self._peer_failures = PeerFailures()

    def step(self, now_s: float) -> None:
        board = self.guard.state
        self.settings.expire_pins(now_s)
        if self.worker:
            self._hear(self.worker, now_s)
            if self.cluster:
                self._lend(self.cluster, self.worker, board, now_s)
            self.models.decide(self.worker, board, self.survey, now_s)
            self.worker.order(self._orders(self.worker, board, now_s))
            self._speak(self.worker, board, now_s)
        self.guard.post(self._own_clocks(board, now_s), self.settings.temperature_limit_c, now_s)

    def _hear(self, worker: WorkerHandle, now_s: float) -> None:
        for report in worker.poll(now_s):
            self.stage_frames += report.stage_frames
            self.stage_compute_s += report.stage_compute_s
            self.models.add_report(report, now_s)
        for model, frames in self.sources.take_dropped().items():
            self.models.add_dropped(model, frames, now_s)
        self.models.catch_up(worker, now_s)
        self.sources.note_turns(self.models.turns_s)

    def _lend(
        self, cluster: Cluster, worker: WorkerHandle, board: BoardState, now_s: float
    ) -> None:
        """Catch up with the cluster, and divide the board between the heads that it works for."""
        self._reserved_bytes, is_short = self.models.memory_need(worker.report, board, now_s)
        may_lend = self.settings.config.cluster.lend
        self.survey = cluster.survey(
            now_s,
            linked=worker.linked,
            head_heard_s=worker.head_heard_s,
            lends=may_lend and self._lender.has_memory_to_lend(now_s, is_short=is_short),
            busy=self.models.peer_need(now_s) == "busy",
        )
        leases = self.survey.leases
        self._lender.divide(
            self.models.claims(self.name, board, now_s),
            {head: lease.terms.claim for head, lease in leases.items()},
            reserved_bytes=self._reserved_bytes,
        )
        self.followings = [self._following(*each, worker, now_s) for each in sorted(leases.items())]

    def _orders(self, worker: WorkerHandle, board: BoardState, now_s: float) -> Orders:
        guests = [lease.terms for lease in self.survey.leases.values()]
        onward = {name: at for terms in guests for name, at in terms.addresses.items()}
        return Orders(
            models=self.models.orders(shedding=board.verdict.shedding),
            single_model=self.models.single,
            leased=tuple(sorted(self.survey.followers)),
            services=tuple(service for terms in guests for service in terms.services),
            addresses=onward | self.survey.follower_addresses,
            has_spare_time=all(following.grant.share for following in self.followings),
            reserved_bytes=self._reserved_bytes if self.models.by_name else None,
            cluster_keys=self.cluster_keys,
            shedding=board.verdict.shedding,
            allowed_cores=_allowed_cores(board),
            clock_ratio=round(board.spec.clock_ratio(board.reading.actual_khz), 2),
            banned=worker.banned(now_s),
        )

    def _speak(self, worker: WorkerHandle, board: BoardState, now_s: float) -> None:
        if self.cluster is None:
            return
        is_taken = self.survey.leases and not self.survey.lends
        self._note_peer_failures(worker, now_s)
        self.cluster.announce(
            now_s,
            board,
            "none" if is_taken else self.models.peer_need(now_s),
            self.followings,
            survey=self.survey,
            allowed_peers=self.settings.config.cluster.peers,
            unusable_peers=self._peer_failures.unusable,
        )
        peers = self.cluster.wanted_peers(self.survey, in_use=self.models.nodes_in_use)
        terms_by_peer = {peer: self._terms(peer, now_s) for peer in peers if self.models.single}
        self.cluster.offer(now_s, self.survey, terms_by_peer)

    def _note_peer_failures(self, worker: WorkerHandle, now_s: float) -> None:
        failing = {
            name
            for name, following in self.survey.followers.items()
            if name in worker.report.link_errors
            or (following.models and all(model.error for model in following.models))
        }
        nonces = {name: each.stamp.nonce for name, each in self.survey.announcements.items()}
        working = self.models.usable_nodes
        self._peer_failures.note(now_s, nonces, failing=failing, working=working)

    def _following(self, head: str, lease: Lease, worker: WorkerHandle, now_s: float) -> Following:
        terms = lease.terms
        banned, served = worker.banned(now_s), worker.report.served.get(head, ())
        # The race is of no use to the head, and would double each heartbeat.
        statuses = [replace(status, engine=EngineReport()) for status in served]
        main = next((s for s in statuses if s.revision == terms.service.revision), None)
        return Following(
            head=head,
            head_nonce=lease.head_nonce,
            grant=self._lender.grants[head],
            model=main,
            banned_spans=banned.get(terms.service.model_id, ()),
            other_models=tuple(
                replace(status, failed_spans=status.failed_spans + banned.get(status.model_id, ()))
                for status in statuses
                if status is not main
            ),
        )

    def _terms(self, peer: str, now_s: float) -> Terms:
        hands_off = self.settings.paused or self.dry_run
        addresses = self.survey.follower_addresses
        service, *other_services = self.models.services(peer)
        heard = self.survey.members[peer].announcement
        claim = joint_claim(self.models.claims(peer, heard.board, now_s), heard.board.spec)
        return Terms(
            service=service,
            other_services=tuple(other_services),
            clocks=None if hands_off else claim.clocks,
            shared=heard.lends,
            # Each change of the terms is sent at once.
            demand=round(claim.demand / DEMAND_STEP) * DEMAND_STEP,
            active=claim.active,
            thrifty=claim.thrifty,
            addresses={name: address for name, address in addresses.items() if name != peer},
        )

    def _own_clocks(self, board: BoardState, now_s: float) -> ClockRequest | None:
        if self.settings.paused:
            return None
        claims = [lease.terms.claim for lease in self.survey.leases.values()]
        if self.survey.lends or not claims:
            claims += self.models.claims(self.name, board, now_s)
        request = joint_claim(claims, board.spec).clocks
        if pinned := pinned_clocks({}, self.settings.pin(None), self.name, board.spec):
            clocks = (request.clocks if request else {}) | pinned
            return ClockRequest(clocks=clocks, busy=request.busy if request else False)
        return request


def _allowed_cores(board: BoardState) -> float | None:
    cpu_count = sum(domain.cpu_count for domain in board.spec.domains) or os.cpu_count() or 1
    return board.verdict.duty_ratio * cpu_count if board.verdict.duty_ratio < 1 else None
