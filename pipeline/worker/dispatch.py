"""A model's frames: each is sent down a route, kept until it is back, and answered once."""

import itertools
import logging
import secrets
import time
from collections import deque
from collections.abc import Callable
from dataclasses import dataclass
from functools import partial

from placerd.core.errors import PlacerdError
from placerd.core.profile import ModelProfile
from placerd.pipeline.link.link import PeerLink
from placerd.pipeline.protocol.link_messages import (
    PICTURES_2,
    Failed,
    FrameTimings,
    Refused,
    Work,
    WorkResult,
)
from placerd.pipeline.protocol.messages import ModelOrders
from placerd.pipeline.runtime import frame_tensors
from placerd.pipeline.runtime.batching import BatchSize
from placerd.pipeline.runtime.context import WorkerContext, reason_for
from placerd.pipeline.runtime.frame_tensors import FrameTensors, Packed
from placerd.pipeline.runtime.loaded_model import LoadedModel, Step
from placerd.pipeline.runtime.memory_budget import NoRoomError
from placerd.pipeline.runtime.tally import Tally
from placerd.pipeline.worker import lanes
from placerd.pipeline.worker.callers import ClientListener, Job
from placerd.pipeline.worker.lanes import Lane
from placerd.pipeline.worker.offers import Offers
from placerd.pipeline.worker.rate_cap import RateCap
from placerd.pipeline.worker.read_ahead import ReadAhead
from placerd.pipeline.worker.router import NO_ROUTE, Router

log = logging.getLogger(__name__)

REST_AFTER_REFUSAL_S = 1.0
# How long frames may stay on a route that the plan has left, and on one that is alive but
# returns nothing: at least these seconds, and at least this many runs of the model at home.
RETIRED_PATIENCE = (1.0, 3)
STUCK_PATIENCE = (30.0, 30)
# A frame that was on such a route this often may be what hangs it, so it goes to no peer again.
MAX_OVERSTAYS = 2
OVERSTAYED = "no peer returned it in time; if its run is so long, raise pipeline.max_run_s"


class _AbandonedError(PlacerdError):
    """A frame's caller hung up while it waited for a thread."""


@dataclass(eq=False, slots=True)
class _Flight:
    """One attempt at a job."""

    ticket: int
    job: Job
    lane: Lane
    started_s: float
    wait_s: float = 0.0


class Dispatcher:
    def __init__(
        self,
        context: WorkerContext,
        model: LoadedModel,
        profile: ModelProfile,
        *,
        name: str,
        revision: str,
        orders: ModelOrders,
        tally: Tally,
        listener: ClientListener,
        offers: Offers,
        on_delivered: Callable[[Job, FrameTimings], None],
    ) -> None:
        self.router = Router(context, model, profile, orders)
        self.waiting: deque[Job] = deque()
        self.rate_cap = RateCap(lambda: self.router.orders.max_fps, on_due=self.pump)
        self.is_retired = False
        """Another revision has the name, and what is measured here would mislead its planner."""
        self._name, self._revision = name, revision
        self._on_delivered = on_delivered
        self._context = context
        self._model = model
        self._tally = tally
        self._listener = listener
        self._offers = offers
        self._oversized: deque[Job] = deque()  # Each waits until all other frames have gone.
        self._whole_s = profile.time_ms(0, profile.block_count) / 1000
        # From a random start, so that a late result for an earlier worker matches nothing.
        self._tickets = itertools.count(secrets.randbits(52))
        self._flights: dict[int, _Flight] = {}
        self._home_backlog = 0
        self._home_batch = BatchSize()
        self._read_ahead = ReadAhead()

    @property
    def frames_under_way(self) -> int:
        return len(self._flights) + len(self._oversized)

    def pump(self) -> None:
        """Start as many waiting frames as there is room for."""
        if self in self._listener.paused_by:
            self._give_oversized_a_turn()
        while self.waiting and not self.router.orders.hold and self._place(self.waiting[0]):
            self.waiting.popleft()
        if self.waiting:
            self._read_ahead.note_backlog()
        if not self.is_retired:
            waiting = self.waiting or self._listener.waiting_for(self._name)
            self._tally.note_blocked(bool(waiting) and not self.rate_cap.is_holding)

    def tick(self, now_s: float) -> None:
        for flight in self._flights.values():
            if flight.lane.retired_s is None and self._has_overstayed(flight.lane, now_s):
                flight.job.overstays += 1
                if flight.job.overstays >= MAX_OVERSTAYS:
                    flight.job.failure = OVERSTAYED
        self._recall(lambda lane: self._has_overstayed(lane, now_s), rest=True)

    def awaits(self, ticket: int) -> bool:
        return ticket in self._flights

    def admits_result(self, link: PeerLink, result: WorkResult, body_bytes: int) -> bool:
        """Whether a peer's result is still wanted, and there is memory to receive it."""
        flight = self._flights.get(result.ticket)
        if flight is None or link.peer not in flight.lane.peers:
            return False
        try:
            self._context.memory.require(body_bytes)
        except NoRoomError as error:
            self._land(flight)
            self._fail(flight.job, f"the outputs cannot be returned: {error}")
            self.pump()
            return False
        return True

    def on_link_changed(self, link: PeerLink) -> None:
        if not link.responsive:
            self._recall(lambda lane: link.peer in lane.peers)
        self.pump()

    def on_hop_broken(self, sender: str, receiver: str) -> None:
        self._recall(lambda lane: (sender, receiver) in itertools.pairwise(lane.peers), rest=True)

    def on_answer(
        self, link: PeerLink, answer: WorkResult | Refused | Failed, body: memoryview
    ) -> None:
        flight = self._flights.get(answer.ticket)
        if flight is None or link.peer not in flight.lane.peers:
            return
        if isinstance(answer, Refused):
            log.debug("a frame was refused: %s", answer.reason)
            self._recall_one(flight, rest=True)
        elif isinstance(answer, Failed):
            flight.lane.progress_s = time.monotonic()
            self._retry_at_home(flight, f"on {link.peer}: {answer.reason}")
        else:
            try:
                self._deliver(flight, frame_tensors.unpack(body, answer.trail))
            except PlacerdError as error:
                self._retry_at_home(flight, f"from {link.peer}: {error}")
        self.pump()

    def _give_oversized_a_turn(self) -> None:
        """New frames stay out until those that need all the memory have had it, one by one."""
        if self.waiting or self._flights or self._listener.is_receiving:
            return
        if not self._oversized:
            self._listener.paused_by.discard(self)
        elif not self._listener.unsent_bytes and self._context.compute.is_idle:
            self.waiting.append(self._oversized.popleft())

    def _place(self, job: Job) -> bool:
        """Start a job or answer it with an error. False if it has to wait."""
        if job.abandoned:
            job.drop()
            return True
        if reason := self._reason_to_fail(job):
            self._fail(job, reason)
            return True
        if not self._listener.has_room_for_results():
            return False
        if not job.has_started and self.rate_cap.holds_back():
            return False
        candidates = self.router.home_lanes() if job.failure else self.router.open_lanes()
        places = lanes.home_places(self._model.setup.parallel_frames, self._home_batch.frames)
        lane = lanes.choose(candidates, is_home_full=self._home_backlog >= places)
        if lane:
            self._launch(job, lane)
        return lane is not None

    def _reason_to_fail(self, job: Job) -> str | None:
        if self.router.orders.routes == ():
            return NO_ROUTE
        if job.failure and self.router.home_obstacle():
            return job.failure
        return None

    def _launch(self, job: Job, lane: Lane) -> None:
        flight = _Flight(next(self._tickets), job, lane, time.monotonic())
        self._flights[flight.ticket] = flight
        if not lane.frames:
            lane.progress_s = flight.started_s
        lane.frames += 1
        if not job.has_started:
            job.held_s = self.rate_cap.note_start(flight.started_s, job.arrived_s)
        orders = self.router.orders
        job.start(frames_ahead=self._read_ahead.on_start(orders, self._caller_count()))
        lane.batch.note_start(may_batch=orders.may_batch)
        pool, step = self._context.coder, None
        if lane.home_span:
            self._home_backlog += 1
            self._home_batch.note_start(may_batch=orders.may_batch)
            self._model.account.is_batched = self._home_batch.frames > 1
            pool, step = self._context.compute, self._model.reserve(lane.stages[0])
        elif PICTURES_2 not in self._context.links.dialled[lane.peers[0]].features:
            step = self._model.prepare_for_old_peer
        work, then = partial(self._do_home_part, flight, step), partial(self._go_on, flight)
        if step is None and lane.stages[0].codec == "raw":
            pool.run_here(work, then)  # Nothing is computed or copied.
        else:
            pool.run(work, then, self._model.account if lane.home_span else None)

    def _caller_count(self) -> int:
        jobs = itertools.chain(self.waiting, (flight.job for flight in self._flights.values()))
        return len({job.caller for job in jobs})

    def _do_home_part(self, flight: _Flight, step: Step | None) -> FrameTensors | Packed:
        """For a thread."""
        if flight.job.abandoned:
            raise _AbandonedError
        flight.wait_s = time.monotonic() - flight.started_s
        frame, stages = FrameTensors(flight.job.inputs, FrameTimings()), flight.lane.stages
        if step:
            frame = step(frame)
        if flight.lane.home_span:
            stages = stages[1:]
        if not stages:
            return frame
        sender, stage = self._context.settings.node, stages[0]
        return frame_tensors.pack(
            frame,
            self._context.memory,
            sender=sender,
            receiver=stage.node,
            split=stage.start,
            codec=stage.codec,
        )

    def _go_on(self, flight: _Flight, outcome: FrameTensors | Packed | Exception) -> None:
        if flight.lane.home_span:
            self._home_backlog -= 1
            if not isinstance(outcome, Exception):
                self._context.tally.note_computed(outcome.timings)
        if flight.ticket in self._flights:
            if isinstance(outcome, _AbandonedError):
                self._land(flight)
                flight.job.drop()
            elif isinstance(outcome, Packed):
                self._send(flight, outcome)
            elif isinstance(outcome, FrameTensors):
                self._deliver(flight, outcome)
            elif isinstance(outcome, NoRoomError) and self._may_fit_alone(flight.job, outcome):
                self._land(flight)
                flight.job.runs_alone = True
                self._listener.paused_by.add(self)
                self._oversized.append(flight.job)
            elif flight.lane.peers:
                self._retry_at_home(flight, reason_for(outcome))
            else:
                self._land(flight)
                self._fail(flight.job, reason_for(outcome))
        self.pump()

    def _may_fit_alone(self, job: Job, error: NoRoomError) -> bool:
        others_bytes = error.held_bytes - job.held_bytes + self._listener.unsent_bytes
        return not job.runs_alone and error.missing_bytes <= others_bytes

    def _send(self, flight: _Flight, packed: Packed) -> None:
        lane = flight.lane
        link = self._context.links.dialled.get(lane.peers[0])
        if link is None or not link.responsive:
            self._recall_one(flight, rest=False)
            return
        if not self._offers.is_understood(link, self._revision):
            self._recall_one(flight, rest=True)
            return
        work = Work(
            ticket=flight.ticket,
            head=self._context.settings.node,
            model_id=self._model.graph.model_id,
            stages=lane.stages,
            position=len(lane.stages) - len(lane.peers),
            trail=packed.timings_over(link),
            revision=self._revision,
            is_batched=lane.batch.frames > 1,
        )
        link.send(work, packed.buffers, key=flight.ticket)

    def _deliver(self, flight: _Flight, outputs: FrameTensors) -> None:
        self._land(flight)
        now_s = flight.lane.progress_s = time.monotonic()
        try:
            flight.job.succeed(outputs.tensors, self._revision)
        except PlacerdError as error:
            self._fail(flight.job, f"the outputs cannot be returned: {error}")
            return
        if flight.lane.peers:
            flight.lane.learn(outputs.timings, wait_s=flight.wait_s)
        timings = FrameTimings() if self.is_retired else outputs.timings
        self._tally.note_delivered(
            timings,
            now_s - flight.started_s,
            waiting_s=flight.started_s - flight.job.arrived_s,
            held_s=flight.job.held_s,
        )
        self._on_delivered(flight.job, outputs.timings)

    def _fail(self, job: Job, reason: str) -> None:
        self._tally.note_failed(reason)
        job.fail(reason)

    def _retry_at_home(self, flight: _Flight, reason: str) -> None:
        """Either the frame is bad or the route is. Running it here tells which."""
        flight.job.failure = reason
        self._recall_one(flight, rest=False)

    def _has_overstayed(self, lane: Lane, now_s: float) -> bool:
        def over(since_s: float, patience: tuple[float, int]) -> bool:
            return now_s - since_s > max(patience[0], patience[1] * self._whole_s)

        if not lane.peers:
            return False
        if lane.retired_s is not None:
            return over(lane.retired_s, RETIRED_PATIENCE)
        # A peer gets the time to end a run itself.
        return over(lane.progress_s + (self._model.settings.max_run_s or 0.0), STUCK_PATIENCE)

    def _recall(self, affected: Callable[[Lane], bool], *, rest: bool = False) -> None:
        # The newest first, because each goes to the front of the queue.
        for flight in reversed([f for f in self._flights.values() if affected(f.lane)]):
            self._recall_one(flight, rest=rest)
        self.pump()

    def _recall_one(self, flight: _Flight, *, rest: bool) -> None:
        self._land(flight)
        if link := self._context.links.dialled.get(flight.lane.peers[0]):
            link.withdraw(flight.ticket)
        if rest:
            flight.lane.resting_until_s = time.monotonic() + REST_AFTER_REFUSAL_S
        self._tally.rerun_frames += 1
        self.waiting.appendleft(flight.job)

    def _land(self, flight: _Flight) -> None:
        del self._flights[flight.ticket]
        flight.lane.frames -= 1
