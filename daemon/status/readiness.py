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
    if status.model and status.plan is None and not reasons:
        return [f"The model {status.model.name} is still being loaded."]
    return reasons
