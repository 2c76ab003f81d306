"""Whether a node can give good results now."""

from placerd.daemon.status.status import Status

# The other problems, such as a missing peer or sensor, make a node slower but leave it right.
STOPPING_CODES = frozenset(
    {"model", "no_route", "source", "frames_failing", "frames_stalled"}
    | {"worker_dying", "clients_refused"}
)


def reasons_not_ready(status: Status) -> list[str]:
    """Each in a sentence, with its fix. A node that is ready has none."""
    reasons = [str(problem) for problem in status.problems if problem.code in STOPPING_CODES]
    loading = (model.name for model in status.models.values() if not model.ready)
    return reasons or [f"The model {name} is still being loaded." for name in loading]
