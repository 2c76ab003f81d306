"""The loop that looks after the board. It is the only writer of clocks, and waits for nobody."""

from collections.abc import Callable
from typing import NamedTuple

from placerd.controllers.board import Board
from placerd.core.board import BoardState, ClockRequest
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
    ) -> None:
        self.board = board
        self.sleeper = Periodic("guard", period_s, self._tick)
        self.energy_j: dict[str, float] = {}
        self.interventions = 0
        self._on_tick = on_tick
        self._posted = _Posted(None, limit_c, now_s)
        self._counted_s = now_s
        self.state = self._govern(now_s)

    def post(self, request: ClockRequest | None, limit_c: float, now_s: float) -> None:
        """Ask for clocks. Unless this is repeated, they soon go back to as found."""
        before, self._posted = self._posted, _Posted(request, limit_c, now_s + LEASE_S)
        if (request, limit_c) != (before.request, before.limit_c):
            self.sleeper.wake()

    def _tick(self, now_s: float) -> None:
        state = self._govern(now_s)
        self._count(state, now_s)
        self.state = state
        self._on_tick(now_s)

    def _govern(self, now_s: float) -> BoardState:
        request, limit_c, expires_s = self._posted
        reading = self.board.sense(now_s)
        verdict = self.board.guard(now_s, reading, limit_c)
        self.board.apply(now_s, request if now_s < expires_s else None, verdict)
        return BoardState(
            spec=self.board.spec, reading=reading, verdict=verdict, temperature_limit_c=limit_c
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
