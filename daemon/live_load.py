"""Presents a board that runs any program as a one-node cluster that runs a model.

The planner and the DQN then serve unchanged. A "frame" is a fixed number of CPU cycles, and a
program whose threads never rest is a client that is blocked.
"""

from placerd.core.board import BoardState
from placerd.core.observation import Goal, NodeView, Observation, StageSample, Traffic
from placerd.core.plan import CODECS_BY_PRECISION, Plan, Route
from placerd.core.profile import Block, CodecCost, ModelProfile

NODE = "board"
# At the top clock. Even a period of 10 ms then holds enough frames to count.
FRAME_S = 1e-4
SATURATED_ABOVE_RATIO = 0.9

_NOTHING_TO_SEND = dict.fromkeys(
    CODECS_BY_PRECISION["int8"], CodecCost(wire_bytes=1, encode_ms=0.0, decode_ms=0.0)
)
_CYCLES = ModelProfile(
    model_id="cycles",
    name="cycles",
    blocks=(Block(time_ms=1000 * FRAME_S, output_bytes=1, memory_bytes=0),),
    transfers=(_NOTHING_TO_SEND, _NOTHING_TO_SEND),
)
AS_FOUND = Plan((Route.whole(NODE, 1),))


class LiveLoad:
    def __init__(self, goal: Goal) -> None:
        self._goal = goal
        self._threads = 1
        """The most CPUs that the program has kept busy."""

    def observe(self, board: BoardState, plan: Plan, now_s: float, window_s: float) -> Observation:
        view = NodeView(
            board=board,
            memory_budget_bytes=board.reading.memory_available_bytes,
            ready_spans=AS_FOUND.spans_on(NODE),
        )
        return Observation(
            time_s=now_s,
            head=NODE,
            goal=self._goal,
            profile=_CYCLES,
            nodes={NODE: view},
            links=(),
            plan=plan,
            traffic=self._traffic(board, window_s),
        )

    def _traffic(self, board: BoardState, window_s: float) -> Traffic:
        cpu_count = sum(domain.cpu_count for domain in board.spec.domains)
        busy_cpus = board.reading.load_ratio * cpu_count
        self._threads = max(self._threads, round(busy_cpus))
        busy_s = window_s * min(1.0, busy_cpus / self._threads)
        saturated = busy_s > SATURATED_ABOVE_RATIO * window_s
        # Only a Pi says when it throttles, but under a thread that never rests the clock shows it.
        actual_ratio = board.spec.clock_ratio(board.reading.actual_khz)
        clock_ratio = actual_ratio if saturated else board.working_clock_ratio
        frames = round(busy_s * clock_ratio / FRAME_S)
        return Traffic(
            window_s=window_s,
            offered_frames=frames,
            delivered_frames=frames,
            blocked_s=window_s if saturated else 0.0,
            latency_s=busy_s,
            stages=(StageSample(node=NODE, start=0, end=1, frames=frames, compute_s=busy_s),),
        )
