"""A running cluster, driven like a simulated one through its head's control socket.

Plans reach it as pins that expire, so every node's guard still has the last word, and the daemon's
own policy takes over again if this process dies.
"""

import math
import socket
import time
from collections.abc import Callable
from pathlib import Path
from typing import Self

import msgspec
from msgspec import Struct
from msgspec.structs import replace

from placerd.core.errors import PlacerdError
from placerd.core.objectives import blocked_ratio, target_met
from placerd.core.observation import Observation, Traffic
from placerd.core.plan import Pin, Plan
from placerd.simulation.simulator.cluster import Outcome

POLL_S = 0.05
# Longer than the longest period that a daemon allows.
PATIENCE_S = 30.0

Decide = Callable[[Observation], Plan]


class _Reply(Struct):
    ok: bool
    result: msgspec.Raw = msgspec.Raw()
    error: str = ""


class LiveCluster:
    """Someone else must offer the frames. Leaving the `with` block removes the pin."""

    def __init__(
        self, control_socket: Path | str, *, period_s: float = 1.0, model: str | None = None
    ) -> None:
        self._model = {} if model is None else {"model": model}
        self._path = control_socket
        self._period_s = period_s
        self._pinned = False
        self._observation = self._latest()
        if self._observation.pin != Pin():
            raise PlacerdError("the cluster is pinned; run `placerd ctl unpin` first")
        status = msgspec.json.decode(self._ask("status"))
        if status["paused"]:
            raise PlacerdError("the cluster is paused; run `placerd ctl resume` first")
        self.own_policy: str = (status["models"][model] if model else status)["policy"]

    def __enter__(self) -> Self:
        return self

    def __exit__(self, *_: object) -> None:
        self.release()

    def release(self) -> None:
        """Hand the cluster back to its own policy."""
        if self._pinned:
            self._pinned = False
            self._ask("unpin", **self._model)

    def observe(self) -> Observation:
        return replace(self._observation, pin=Pin())

    def step(self, plan: Plan, decide_again: Decide | None = None) -> Outcome:
        """Hold the plan for a period. A sudden backlog asks `decide_again` for another."""
        self._pin(plan)
        return self.count_period(decide_again)

    def count_period(self, decide_again: Decide | None = None) -> Outcome:
        """Wait until a period's traffic has been counted."""
        started_s, period, unseen = time.monotonic(), Traffic(), Traffic()
        # The daemon is on this machine, and so shares its monotonic clock.
        ends_s = (
            max(self._observation.time_s, started_s - 0.2 * self._period_s) + 0.9 * self._period_s
        )
        while self._observation.time_s < ends_s or not period.window_s:
            if time.monotonic() - started_s > PATIENCE_S + self._period_s:
                raise PlacerdError("the daemon has stopped counting frames; see `placerd status`")
            before, latest = self._observation, self._latest()
            if latest.time_s <= before.time_s:
                time.sleep(POLL_S)
                continue
            period, unseen = period + latest.traffic, unseen + latest.traffic
            self._observation = replace(latest, traffic=unseen)
            is_sudden = unseen.backlog_frames and not before.traffic.backlog_frames
            if decide_again and is_sudden and latest.time_s < ends_s:
                self._pin(decide_again(self.observe()))
                unseen = Traffic()
        return _as_measured(replace(self._observation, traffic=period))

    def _pin(self, plan: Plan) -> None:
        """What a pin leaves out the daemon's policy would choose, so clocks default to the top."""
        clocks_mhz = {}
        for name, node in self._observation.nodes.items() if plan.clocks else ():
            clocks = node.board.spec.clocks_at(1.0) | plan.clocks.get(name, {})
            if clocks:
                clocks_mhz[name] = {domain: khz / 1000 for domain, khz in clocks.items()}
        self._ask(
            "pin",
            routes=plan.routes or None,
            clocks_mhz=clocks_mhz,
            governor=("under-ceiling" if plan.low_floor else "held") if plan.clocks else "as-found",
            duration_s=PATIENCE_S + self._period_s,
            **self._model,
        )
        self._pinned = True

    def _latest(self) -> Observation:
        return msgspec.json.decode(self._ask("observe", **self._model), type=Observation)

    def _ask(self, command: str, **fields: object) -> msgspec.Raw:
        try:
            with socket.socket(socket.AF_UNIX) as connection:
                connection.settimeout(PATIENCE_S)
                connection.connect(str(self._path))
                connection.sendall(msgspec.json.encode({"command": command, **fields}) + b"\n")
                with connection.makefile("rb") as lines:
                    reply = msgspec.json.decode(lines.readline(), type=_Reply)
        except (OSError, msgspec.DecodeError) as error:
            raise PlacerdError(f"cannot reach placerd on {self._path}: {error}") from error
        if not reply.ok:
            raise PlacerdError(f"placerd refused {command}: {reply.error}")
        return reply.result


def _as_measured(observation: Observation) -> Outcome:
    """On real boards, what the daemon measures is all the truth there is."""
    traffic = observation.traffic
    boards = {name: node.board for name, node in observation.nodes.items()}
    temperature_c = {
        name: board.reading.temperature_c
        for name, board in boards.items()
        if board.reading.temperature_c is not None
    }
    # A camera counts what it drops. How much a client that waits would have sent, nobody knows.
    waits = blocked_ratio(traffic) and traffic.offered_frames <= traffic.delivered_frames + 1
    offered_fps = math.inf if waits else traffic.offered_frames / traffic.window_s
    return Outcome(
        fps=traffic.fps,
        wanted_fps=observation.goal.target_fps or offered_fps,
        latency_ms=traffic.latency_ms,
        latencies=tuple((frames, 1000 * bin_s) for bin_s, frames in traffic.latencies),
        power_w=sum(board.reading.power_w for board in boards.values()),
        target_met=target_met(observation.goal, traffic),
        temperature_c=temperature_c,
        over_limit=any(c > boards[name].temperature_limit_c for name, c in temperature_c.items()),
    )
