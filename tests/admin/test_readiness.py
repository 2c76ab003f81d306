"""When an upgraded service counts as ready, on a clock that the test turns."""

import pytest

from placerd.admin.readiness import MAX_WAIT_S, STEADY_S, ServiceNotReadyError, wait_until_ready

PLAN = {"routes": [{"stages": []}]}
DYING = {"code": "worker_dying", "message": "The worker keeps dying."}


def seconds_until_ready(fields_at):
    """`fields_at(time_s)` is how the status differs from that of a working head."""
    slept = []
    working = {"role": "head", "worker_pid": 7, "plan": PLAN, "problems": []}
    wait_until_ready(
        lambda: working | fields_at(sum(slept)), clock=lambda: sum(slept), sleep=slept.append
    )
    return sum(slept)


@pytest.mark.parametrize(
    "fields",
    [
        {},
        {"role": "peer", "plan": None},
        {"role": "governor", "plan": None, "worker_pid": None},
        {"problems": [{"code": "no_broker"}, {"code": "source"}]},
    ],
)
def test_a_working_node_is_watched_for_a_while(fields):
    assert seconds_until_ready(lambda _: fields) == STEADY_S


def test_a_model_may_take_minutes_to_profile():
    assert seconds_until_ready(lambda time_s: {"plan": None} if time_s < 200 else {}) == 200


def test_one_death_of_the_worker_starts_the_watch_again():
    assert seconds_until_ready(lambda time_s: {"worker_pid": 1 + (time_s >= 4)}) == 4 + STEADY_S


@pytest.mark.parametrize(
    ("fields_at", "cause"),
    [
        (lambda time_s: {"worker_pid": time_s // 3}, "keeps dying"),
        (lambda _: {"worker_pid": None, "problems": [DYING]}, "keeps dying"),
        (lambda _: {"role": "peer", "worker_pid": None}, "no worker"),
        (lambda _: {"plan": {"routes": []}}, f"after {MAX_WAIT_S:.0f} s it has no plan"),
        (lambda _: {"plan": None, "problems": [{"code": "model", "message": "no Conv"}]}, "Conv"),
    ],
)
def test_a_node_that_cannot_work_is_not_ready(fields_at, cause):
    with pytest.raises(ServiceNotReadyError, match=cause):
        seconds_until_ready(fields_at)
