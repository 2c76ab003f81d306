"""Keeps a model off the second engine once that may have killed the worker.

An engine is tried in a throwaway process first, but a real frame may still find a fault in it.
"""

import signal

from placerd.pipeline.protocol.messages import RunStuck, Survived, Trying, WorkerEvent

# These come from outside the worker, so they say nothing about an engine that was at rest.
_KILLED = (-signal.SIGKILL, -signal.SIGTERM)


class EngineCrashes:
    def __init__(self) -> None:
        self.reasons: dict[str, str] = {}
        """By model id."""
        self._model_ids: set[str] = set()
        self._trials: set[Trying] = set()

    def note(self, event: WorkerEvent | int) -> None:
        """Call with each event, and with the status with which the worker exited."""
        match event:
            case Trying(engine="openvino"):
                self._model_ids.add(event.model_id)
                self._trials.add(event)
            case Survived():
                self._trials.discard(event.trial)
            case RunStuck():
                self._blame(self._model_ids, "a run would not end")
            case int():
                has_crashed = event < 0 and event not in _KILLED
                on_trial = {trial.model_id for trial in self._trials}
                self._blame(self._model_ids if has_crashed else on_trial, "the worker died")
                self._model_ids, self._trials = set(), set()

    def _blame(self, model_ids: set[str], what: str) -> None:
        reason = f"{what} while OpenVINO was in use, so it is left out until placerd restarts"
        self.reasons = dict.fromkeys(model_ids, reason) | self.reasons
