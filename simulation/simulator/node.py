"""One simulated node: its board, its sessions, its link, and what the head hears of them."""

import random
from collections.abc import Iterable

from placerd.core.board import ClockRequest, Clocks
from placerd.core.observation import NodeView
from placerd.core.plan import Span
from placerd.core.probing import PROBE_PERIOD_S, ProbeTimer
from placerd.simulation.boards import PI5, BoardKind
from placerd.simulation.simulator.flow import RouteFlow
from placerd.simulation.simulator.ondemand import MIN_NOTICED_S
from placerd.simulation.simulator.pace import Pace
from placerd.simulation.simulator.physics import SimulatedBoard, settle
from placerd.simulation.world import NodeSetup, Scenario

BYTES_PER_MBIT = 125_000
# A link that carries nothing at all would be dropped by the daemon; here it crawls.
SLOWEST_MBPS = 0.01

# Building a session on a Pi 5, fitted to Manu Nicholas Jacob's times with the file in memory.
BUILD_S = 0.023
BUILD_S_PER_FILE_BYTE = 1.9e-9
# The profiles of ResNet-18 and ResNet-50 count 2.2 and 2.3 times the size of their files.
MEMORY_PER_FILE_BYTE = 2.25
# Assumed: the share of the CPUs that building takes from inference.
BUILD_LOAD_RATIO = 0.3
SPARE_SESSION_BYTES = 512 << 20
# Assumed: how much of the time that they are granted other models use.
OTHER_MODELS_USE_RATIO = 0.8
MIN_SHARE = 1e-3

# A link's rate is averaged over the frames it carries; an idle one is only probed now and then.
ESTIMATE_LAG_S = 1.0
ESTIMATE_NOISE = 0.05
PROBE_NOISE = 0.15

# A peer's report sometimes just misses the head's decision.
LATE_REPORT_CHANCE = 0.1
STALE_AFTER_REPORTS = 3
SPEED_NOISE = 0.02


def build_s(kind: BoardKind, memory_bytes: float) -> float:
    """The time to build a stage's session at the top clock."""
    on_pi5_s = BUILD_S + BUILD_S_PER_FILE_BYTE * memory_bytes / MEMORY_PER_FILE_BYTE
    return on_pi5_s * PI5.cpu_speed / kind.cpu_speed


class SimulatedNode:
    """Draws the same random numbers whatever the plan, so that runs of one seed are paired."""

    def __init__(
        self,
        setup: NodeSetup,
        scenario: Scenario,
        seed: str,
        *,
        board: SimulatedBoard | None = None,
    ) -> None:
        """Give `board` for a guest on a board that is another head's."""
        self.setup = setup
        self._workload = scenario.workload
        self._is_head = setup is scenario.nodes[0]
        self._noise = random.Random(seed)
        self._is_guest = board is not None
        self.board = board or SimulatedBoard(setup, scenario.temperature_limit_c, self._noise)

        slowness = scenario.nodes[0].kind.speed / setup.kind.speed
        self._slowness = 1.0 if self._is_head else slowness * self._noise.lognormvariate(0, 0.1)
        self._luck = 1.0
        self._exponent = self._workload.exponent_on(setup.kind)
        self._slot_gain = self._workload.slot_gain_on(setup.kind)
        self._frame_s = self._workload.alone_ms(setup.kind) / 1000
        """How long the latest frames kept the node busy, each."""
        self._busy_ratio = 0.0
        self._reported = self.board.state
        self._late_reports = 0

        self._sessions: dict[Span, int] = {}
        """Bytes by span, the least recently used first."""
        self._building_s: dict[Span, float] = {}

        self.estimated_bytes_per_s = self.bytes_per_s(0.0, scenario.period_s)
        self._measured_s, self._probe_wait_s = 0.0, PROBE_PERIOD_S
        self._probe_timer = ProbeTimer()

    def bytes_per_s(self, now_s: float, duration_s: float) -> float:
        return BYTES_PER_MBIT * max(SLOWEST_MBPS, self.setup.link_mbps.mean(now_s, duration_s))

    def other_load_ratio(self, now_s: float) -> float:
        others = self.setup.other_load_ratio.at(now_s)
        return others + (1 - others) * BUILD_LOAD_RATIO if self._building_s else others

    def set_clock(self, now_s: float, request: ClockRequest | None) -> None:
        """The board runs at the highest level that any of its models asks for."""
        if request and (others := self._others_clocks(now_s)):
            clocks = {name: max(khz, others[name]) for name, khz in request.clocks.items()}
            request = ClockRequest(clocks=clocks, busy=request.busy)
        self.board.apply(now_s, request)

    def pace(self, now_s: float, duration_s: float) -> Pace:
        """The mean over the coming `duration_s`, in which the governor may have yet to rise."""
        kind, board = self.setup.kind, self.board
        free_ratio = (1 - self.other_load_ratio(now_s)) * self._luck
        work_s = min(self._frame_s, duration_s)
        if work_s > MIN_NOTICED_S:
            # The first frame raises the clock for those that follow.
            work_s = max(work_s, self._busy_ratio * duration_s)
        lone_ratio = board.speed_ratio(self._exponent, work_s)
        return Pace(
            inference=kind.speed * lone_ratio * free_ratio,
            cpu=kind.cpu_speed * board.speed_ratio(1.0, work_s) * free_ratio,
            slots=kind.slots,
            full_gain=self._slot_gain * board.speed_ratio(self._exponent, duration_s) / lone_ratio,
            duty_ratio=board.state.verdict.duty_ratio,
            share=max(self.setup.share.at(now_s), MIN_SHARE),
        )

    def run(
        self, now_s: float, duration_s: float, demand: float, fps: float, air_rise_c: float
    ) -> None:
        """Compute `fps` frames a second, at a `demand` as `Pace` defines it."""
        load_ratio, unbroken_s = self._load(now_s, demand, fps)
        self.board.run(now_s, duration_s, load_ratio, air_rise_c, unbroken_s)

    def note_flows(
        self, now_s: float, duration_s: float, flows: Iterable[RouteFlow]
    ) -> tuple[float, float]:
        """For a board that the caller runs: the load on it, and the longest unbroken work."""
        name = self.setup.name
        here = [flow for flow in flows if name in flow.cost.busy_s]
        demand = sum(flow.fps * flow.cost.busy_s[name] for flow in here)
        load = self._load(now_s, demand, sum(flow.fps for flow in here))
        self.build(duration_s)
        return load

    def _load(self, now_s: float, demand: float, fps: float) -> tuple[float, float]:
        self._busy_ratio = min(1.0, demand)
        if fps:
            self._frame_s = demand / fps
        others_ratio = self.other_load_ratio(now_s)
        other_models = OTHER_MODELS_USE_RATIO * (1 - self.setup.share.at(now_s))
        # They run in the same worker, and so rest with it.
        other_models *= self.board.state.verdict.duty_ratio
        load_ratio = others_ratio + (1 - others_ratio) * min(1.0, self._busy_ratio + other_models)
        unbroken_s = max(self._frame_s if fps else 0.0, sum(self._building_s.values()))
        return load_ratio, unbroken_s

    def prepare(self, spans: Iterable[Span]) -> float:
        """Build the missing sessions, and give up on any others. Returns the seconds left."""
        self._building_s = {
            span: self._building_s.get(span) or self._build_s(span)
            for span in spans
            if span not in self._sessions
        }
        return sum(self._building_s.values())

    def build(self, elapsed_s: float) -> None:
        for span, left_s in list(self._building_s.items()):
            if left_s > elapsed_s + 1e-9:
                self._building_s[span] = left_s - elapsed_s
                return
            elapsed_s -= left_s
            del self._building_s[span]
            self._sessions[span] = self._workload.costs.memory_bytes(*span)

    def use(self, spans: Iterable[Span]) -> None:
        """Keep these sessions, and as many of the most recent others as there is room for."""
        in_use = {span: self._sessions.pop(span) for span in spans}
        room_bytes = min(SPARE_SESSION_BYTES, self.setup.kind.memory_bytes - sum(in_use.values()))
        while self._sessions and sum(self._sessions.values()) > room_bytes:
            del self._sessions[next(iter(self._sessions))]
        self._sessions |= in_use

    def finish_period(self, now_s: float, period_s: float, *, carried_frames: bool) -> None:
        if not self._is_guest:
            self.board.review(now_s)
        self._luck = self._noise.lognormvariate(0, SPEED_NOISE)
        if self._is_head:
            self._reported = self.board.state
            return
        self._measure_link(now_s, period_s, carried_frames)
        if self._noise.random() < LATE_REPORT_CHANCE:
            self._late_reports += 1
        else:
            self._reported, self._late_reports = self.board.state, 0

    def view(self, now_s: float) -> NodeView:
        return NodeView(
            board=self._reported,
            memory_budget_bytes=self.setup.kind.memory_bytes,
            slowness=self._slowness,
            slots=self.setup.kind.slots,
            ready_spans=tuple(self._sessions),
            stale=self._late_reports >= STALE_AFTER_REPORTS,
            share=self.setup.share.at(now_s),
            others_clocks=self._others_clocks(now_s),
        )

    def _others_clocks(self, now_s: float) -> Clocks | None:
        clock_ratio = self.setup.others_clock_ratio.at(now_s)
        return self.board.spec.clocks_at(clock_ratio) if clock_ratio else None

    def _build_s(self, span: Span) -> float:
        memory_bytes = self._workload.costs.memory_bytes(*span)
        return build_s(self.setup.kind, memory_bytes) / self.board.clock_ratio

    def _measure_link(self, now_s: float, period_s: float, carried_frames: bool) -> None:
        error = self._noise.gauss()
        unmeasured_s = now_s - self._measured_s
        if not carried_frames and unmeasured_s < self._probe_wait_s:
            return
        noise = ESTIMATE_NOISE if carried_frames else PROBE_NOISE
        sample = self.bytes_per_s(max(0.0, now_s - period_s), period_s) * (1 + noise) ** error
        self.estimated_bytes_per_s = settle(
            self.estimated_bytes_per_s, sample, unmeasured_s, ESTIMATE_LAG_S
        )
        self._measured_s = now_s
        self._probe_wait_s = self._probe_timer.wait_s(now_s, self.estimated_bytes_per_s)
