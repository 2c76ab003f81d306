"""What one model claims of each board, from how its frames have fared."""

import math
from collections import defaultdict

from placerd.core.board import BoardState, ClockRequest
from placerd.core.objectives import blocked_ratio
from placerd.core.observation import Objective, Traffic
from placerd.core.plan import Plan
from placerd.core.search.sharing import Claim

# Long enough to span the gaps between a camera's frames; short enough that, when a burst has
# ended, more than half of the board is on offer again after two seconds.
MEMORY_S = 1.5
# A model that is held back for this much of a window claims all at once.
OVERLOADED_RATIO = 0.5
# With this many frames under way on average, a client sends each as the last one returns. No frame
# of its ever waits for room, yet every wait for a guest would cost it frames.
BACK_TO_BACK_FRAMES = (0.85, 1.05)


class ClaimMeter:
    def __init__(self, head: str) -> None:
        self._head = head
        self._used: dict[str, float] = {}
        """By node, the part of its time that the frames took or would have liked to."""
        self._overloaded: frozenset[str] = frozenset()

    def observe(self, traffic: Traffic, plan: Plan | None) -> None:
        if not traffic.window_s:
            return
        used: defaultdict[str, float] = defaultdict(float)
        for stage in traffic.stages:
            used[stage.node] += stage.compute_s / traffic.window_s
        nodes = plan.nodes if plan else frozenset([self._head])
        blocked = blocked_ratio(traffic)
        for node in nodes:
            used[node] += blocked * max(0.0, 1 - used[node])
        fewest, most = BACK_TO_BACK_FRAMES
        if fewest < traffic.latency_s / traffic.window_s < most and set(used) == {self._head}:
            used[self._head] = max(1.0, used[self._head])
        self._overloaded = nodes if blocked > OVERLOADED_RATIO else frozenset()
        kept = math.exp(-traffic.window_s / MEMORY_S)
        smoothed = {
            node: kept * self._used.get(node, 0.0) + (1 - kept) * used[node]
            for node in used.keys() | self._used.keys()
        }
        self._used = {node: ratio for node, ratio in smoothed.items() if ratio > 1e-3}
        self._used |= dict.fromkeys(self._overloaded, 1.0)

    def claim(
        self,
        node: str,
        board: BoardState,
        clocks: ClockRequest | None,
        objective: Objective,
        *,
        active: bool,
    ) -> Claim:
        demand, thrifty = self._used.get(node, 0.0), objective == "energy"
        if thrifty and node not in self._overloaded:
            # It fills the time by choice, and would leave more at the clock that a guest asks for.
            top_ratio = board.spec.clock_ratio(board.verdict.allowed_clocks(board.spec))
            demand *= min(1.0, board.working_clock_ratio / top_ratio)
        return Claim(
            demand=round(min(demand, 1.0), 2), clocks=clocks, active=active, thrifty=thrifty
        )
