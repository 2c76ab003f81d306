"""Remembers the peers that a head has leased and could not use."""

from collections.abc import Container, Mapping
from typing import NamedTuple

# Longer than a worker's restart or a hiccup of the network.
PATIENCE_S = 15.0
# A firewall may have been opened by then, which only another lease can show.
FORGET_AFTER_S = 1800.0


class _Failure(NamedTuple):
    first_s: float
    latest_s: float


class PeerFailures:
    def __init__(self) -> None:
        self.unusable: tuple[str, ...] = ()
        """The peers that have failed for long."""
        # By name and nonce, so that a restart clears a peer's record.
        self._failures: dict[tuple[str, str], _Failure] = {}

    def note(
        self,
        now_s: float,
        nonces: Mapping[str, str],
        *,
        failing: Container[str],
        working: Container[str],
    ) -> None:
        """`nonces` holds every member. One that is neither failing nor working keeps its record."""
        before, self._failures = self._failures, {}
        for peer, nonce in nonces.items():
            failure = before.get((peer, nonce))
            if peer in failing:
                failure = _Failure(failure.first_s if failure else now_s, now_s)
            if failure and peer not in working and now_s - failure.latest_s < FORGET_AFTER_S:
                self._failures[peer, nonce] = failure
        self.unusable = tuple(
            peer
            for (peer, _), failure in self._failures.items()
            if failure.latest_s - failure.first_s > PATIENCE_S
        )
