"""Decides whether a service that has just started really works.

systemd calls it ready once its control loops run. Its worker starts after that, and it is the
worker that loads ONNX Runtime and the model. Brokers, peers and cameras do not count here: they
come and go whatever the version.
"""

import time
from collections.abc import Callable, Mapping
from typing import Any

from placerd.core.errors import PlacerdError

# Long enough for a Pi 3 to import the worker's libraries, and so to crash on them.
STEADY_S = 10.0
# A Pi may have to profile a large model again.
MAX_WAIT_S = 600.0
# One death may be bad luck, such as a lack of memory while the installer is still running.
MAX_WORKERS = 2
_POLL_PERIOD_S = 0.25


class ServiceNotReadyError(PlacerdError):
    """The service runs, but cannot do its work."""


def wait_until_ready(
    read_status: Callable[[], Mapping[str, Any]],
    *,
    clock: Callable[[], float] = time.monotonic,
    sleep: Callable[[float], None] = time.sleep,
) -> None:
    """Return once one worker has lived for `STEADY_S` and nothing is lacking, or else raise."""
    deadline_s = clock() + MAX_WAIT_S
    first_seen_s: dict[int | None, float] = {}
    while True:
        status = read_status()
        age_s = clock() - first_seen_s.setdefault(status["worker_pid"], clock())
        # A worker that dies at once is seldom seen in a status, but the daemon counts it.
        if len(first_seen_s.keys() - {None}) > MAX_WORKERS or _problem(status, "worker_dying"):
            raise ServiceNotReadyError("its worker keeps dying")
        lack = _lack(status)
        if age_s >= STEADY_S:
            if lack is None:
                return
            if refusal := _problem(status, "model"):
                raise ServiceNotReadyError(refusal)
        if clock() > deadline_s:
            raise ServiceNotReadyError(
                f"after {MAX_WAIT_S:.0f} s {lack or 'its worker is still new'}"
            )
        sleep(_POLL_PERIOD_S)


def _lack(status: Mapping[str, Any]) -> str | None:
    if status["role"] != "governor" and status["worker_pid"] is None:
        return "it has no worker"
    if status["role"] == "head" and not (status["plan"] and status["plan"]["routes"]):
        return "it has no plan for its model"
    return None


def _problem(status: Mapping[str, Any], code: str) -> str | None:
    return next((p["message"] for p in status["problems"] if p["code"] == code), None)
