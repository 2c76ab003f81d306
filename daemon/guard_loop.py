"""The loop that looks after the board. It is the only writer of clocks, and waits for nobody."""

import threading
from collections.abc import Callable
from typing import NamedTuple

from placerd.controllers.board import Board
from placerd.controllers.clocks.clock import DWELL_S
from placerd.core.board import NO_CAPS, BoardState, Caps, ClockRequest
from placerd.daemon.mqtt.protocol import LEASE_S
from placerd.support.periodic import Periodic


class _Posted(NamedTuple):
    request: ClockRequest | None
    limit_c: float
    expires_s: float


class GuardLoop:
    def __init__(
        self,
        board: Board,
        *,
        period_s: float,
        limit_c: float,
        now_s: float,
        on_tick: Callable[[float], None],
        caps: Callable[[], Caps] = lambda: NO_CAPS,
        on_duty_change: Callable[[], None] = lambda: None,
    ) -> None:
        """`caps` is called from this loop's thread."""
        self.board = board
        self.sleeper = Periodic("guard", period_s, self._tick)
        self.energy_j: dict[str, float] = {}
        self.interventions = 0
        self._on_tick = on_tick
        self._caps = caps
        self._on_duty_change = on_duty_change
        self._posted = _Posted(None, limit_c, now_s)
        self._counted_s = self._changed_s = now_s
        self.state = self._govern(now_s)

    def post(self, request: ClockRequest | None, limit_c: float, now_s: float) -> None:
        """Ask for clocks. Unless this is repeated, they soon go back to as found."""
        before, self._posted = self._posted, _Posted(request, limit_c, now_s + LEASE_S)
        if (request, limit_c, self._caps()) != (before.request, before.limit_c, self.state.caps):
            self.sleeper.wake()
            if now_s - self._changed_s < 2 * DWELL_S:
                # It may be too soon for another write, and a burst cannot wait for the next tick.
                again = threading.Timer(DWELL_S, self.sleeper.wake)
                again.daemon = True
                again.start()
            self._changed_s = now_s

    def _tick(self, now_s: float) -> None:
        state = self._govern(now_s)
        self._count(state, now_s)
        before, self.state = self.state, state
        if state.verdict.duty_ratio != before.verdict.duty_ratio:
            self._on_duty_change()
        self._on_tick(now_s)

    def _govern(self, now_s: float) -> BoardState:
        request, limit_c, expires_s = self._posted
        reading, caps = self.board.sense(now_s), self._caps()
        verdict = self.board.guard(now_s, reading, limit_c, caps)
        self.board.apply(now_s, request if now_s < expires_s else None, verdict)
        return BoardState(
            spec=self.board.spec,
            reading=reading,
            verdict=verdict,
            temperature_limit_c=limit_c,
            caps=caps,
        )

    def _count(self, state: BoardState, now_s: float) -> None:
        source, used_j = (
            state.reading.power_source,
            state.reading.power_w * (now_s - self._counted_s),
        )
        # Replaced, not changed in place, because other threads read it.
        self.energy_j = self.energy_j | {source: self.energy_j.get(source, 0.0) + used_j}
        self._counted_s = now_s
        if state.verdict.reason and not self.state.verdict.reason:
            self.interventions += 1
