"""Whether a node can give good results now."""

from placerd.daemon.status.status import Status

_MODEL_CODES = frozenset({"model", "no_route", "frames_failing", "frames_stalled"})
# The other problems, such as a missing peer or sensor, make a node slower but leave it right.
STOPPING_CODES = _MODEL_CODES | {"source", "server", "frigate", "worker_dying", "clients_refused"}


def reasons_not_ready(status: Status) -> list[str]:
    """Each in a sentence, with its fix. A node that is ready has none."""
    own = {problem for model in status.models.values() for problem in model.problems}
    # A head that lends its time is judged by its own models: the other head goes on without it.
    codes = STOPPING_CODES - _MODEL_CODES if status.models else STOPPING_CODES
    reasons = [
        str(problem)
        for problem in status.problems
        if problem.code in (STOPPING_CODES if problem in own else codes)
    ]
    loading = (model.name for model in status.models.values() if not model.ready)
    return reasons or [f"The model {name} is still being loaded." for name in loading]
