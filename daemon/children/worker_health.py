"""Says when frames go into the worker and results do not come out, with the cause and the fix."""

import math
import signal
from collections import deque
from collections.abc import Iterator, Sequence

from msgspec.structs import replace

from placerd.core.observation import Traffic
from placerd.core.plan import Span
from placerd.core.problem import Problem
from placerd.pipeline.protocol.messages import ModelReport, WorkerReport

# Frames are failing when this many in a row have, and no result has come for this long.
MIN_FAILURES = 3
MIN_FAILING_S = 3.0
# A problem clears this long after its last sign, so that it does not outlive its sender.
FORGET_AFTER_S = 60.0
# Frames have stalled when none has ended for this long, and for this many runs of the model.
MIN_STALL_S = 10.0
MIN_STALL_RUNS = 20
# The worker keeps dying when it has this often within this time.
MIN_DEATHS = 3
DEATHS_WINDOW_S = 600.0
# Results that still come this long after a death or a refusal show that it is over.
RECOVERED_AFTER_S = 15.0


class FrameHealth:
    """Fed with the reports on one model's frames. Each problem clears by itself."""

    def __init__(self) -> None:
        self.model_s = 0.0
        """How long one run of the model should take."""
        self._result_s = self._failure_s = -math.inf
        self._failures = 0
        self._failure = ""
        self._failure_gap_s = 0.0
        self._stalled_since_s: float | None = None
        self._report = ModelReport()

    def note_report(self, report: ModelReport, now_s: float) -> None:
        self._report = report
        results, failures = report.traffic.delivered_frames, report.failed_frames
        if results:
            self._result_s, self._failures = now_s, 0
        elif failures:
            self._failure_gap_s = now_s - self._failure_s if self._failures else 0.0
            self._failures += failures
            self._failure_s, self._failure = now_s, report.failure or "no reason was given"
        if report.is_held or not any(report.queue_depths.values()):
            self._stalled_since_s = None
        elif results or failures or self._stalled_since_s is None:
            self._stalled_since_s = now_s

    def problems(self, now_s: float) -> list[Problem]:
        return [*self._failing(now_s), *self._stalled(now_s)]

    def _failing(self, now_s: float) -> Iterator[Problem]:
        # A camera that sends a frame every few minutes is still failing in between.
        memory_s = FORGET_AFTER_S + 2 * min(self._failure_gap_s, 10 * FORGET_AFTER_S)
        is_recent = now_s - self._failure_s < memory_s
        if self._failures >= MIN_FAILURES and is_recent and now_s - self._result_s > MIN_FAILING_S:
            yield Problem(
                code="frames_failing",
                message=f"Every frame fails. The last reason: {self._failure.rstrip('.')}.",
                fix="Correct the frames, the model or the setting that the reason names. "
                "`placerd infer PICTURE` tries one frame.",
            )

    def _stalled(self, now_s: float) -> Iterator[Problem]:
        since_s = self._stalled_since_s
        patience_s = max(MIN_STALL_S, MIN_STALL_RUNS * self.model_s)
        if since_s is not None and now_s - since_s > patience_s:
            cause = self._report.delay or "a run has not ended"
            yield Problem(
                code="frames_stalled",
                message=f"Frames are waiting, and none has ended for over {patience_s:.0f} s: "
                f"{cause}.",
                fix="Give a loading model time, cool a hot board, or add a peer. "
                "A lower pipeline.max_run_s ends a run that hangs sooner.",
            )


class WorkerHealth:
    """Fed with all that the worker reports. It leaves the own models' frames to `FrameHealth`."""

    def __init__(self) -> None:
        self._served = FrameHealth()
        self._result_s = self._refusal_s = -math.inf
        self._deaths_s: deque[float] = deque(maxlen=MIN_DEATHS)
        self._death = ""

    def note_report(self, report: WorkerReport, now_s: float) -> None:
        served = ModelReport(
            traffic=Traffic(delivered_frames=report.served_frames),
            failed_frames=report.served_failures,
            failure=report.served_failure,
            queue_depths={"serving": report.serving_frames},
        )
        self._served.note_report(served, now_s)
        if any(each.traffic.delivered_frames for each in (served, *report.models.values())):
            self._result_s = now_s
        if report.refused_clients:
            self._refusal_s = now_s

    def note_death(self, status: int, now_s: float, *, reason: str | None = None) -> None:
        self._deaths_s.append(now_s)
        self._death = reason or ending(status)

    def problems(self, now_s: float, *, banned: Sequence[Span] = ()) -> list[Problem]:
        served = [
            replace(problem, message=f"Work for another node: {problem.message}")
            for problem in self._served.problems(now_s)
        ]
        return [*served, *self._dying(now_s, banned), *self._refusing(now_s)]

    def _dying(self, now_s: float, banned: Sequence[Span]) -> Iterator[Problem]:
        fix = (
            "If memory ran out, give placerd more, or use a smaller model or smaller frames. "
            "The log has each death: journalctl -u placerd."
        )
        deaths_s = self._deaths_s
        is_repeated = len(deaths_s) == MIN_DEATHS and deaths_s[-1] - deaths_s[0] < DEATHS_WINDOW_S
        if banned and now_s - self._result_s > RECOVERED_AFTER_S:
            blocks = ", ".join(f"{start}:{end}" for start, end in banned)
            message = f"Blocks {blocks} kept killing the worker, so they are not run here for now."
            yield Problem(code="worker_dying", message=message, fix=fix)
        elif is_repeated and self._lingers(deaths_s[-1], now_s):
            message = f"The worker keeps dying. The last time, {self._death}."
            yield Problem(code="worker_dying", message=message, fix=fix)

    def _refusing(self, now_s: float) -> Iterator[Problem]:
        if self._lingers(self._refusal_s, now_s):
            yield Problem(
                code="clients_refused",
                message="Clients are turned away, because every connection to this node is busy.",
                fix="Make fewer calls at once. One `Client.stream` keeps every board busy.",
            )

    def _lingers(self, event_s: float, now_s: float) -> bool:
        return now_s - event_s < FORGET_AFTER_S and self._result_s - event_s < RECOVERED_AFTER_S


def ending(status: int) -> str:
    if status == -signal.SIGKILL:
        return "it was killed, as happens when memory runs out or it freezes"
    if status < 0:
        return f"it crashed ({signal.strsignal(-status)})"
    return f"it exited with status {status}"
