import signal

import pytest

from placerd.core.observation import Traffic
from placerd.daemon.children.worker_health import (
    FORGET_AFTER_S,
    MIN_STALL_S,
    FrameHealth,
    WorkerHealth,
)
from placerd.pipeline.protocol.messages import ModelReport, WorkerReport

GOOD = ModelReport(traffic=Traffic(delivered_frames=1))
BAD = ModelReport(failed_frames=1, failure="the picture is damaged")
IDLE = ModelReport()
WAITING = ModelReport(queue_depths={"waiting": 1}, delay="pi1 is too hot to compute")
WORKING = WorkerReport(models={"default": GOOD})


def health_after(*reports, period_s=1):
    """The last report comes at time 0."""
    health = WorkerHealth() if isinstance(reports[0], WorkerReport) else FrameHealth()
    for number, report in enumerate(reports, 1 - len(reports)):
        health.note_report(report, number * period_s)
    return health


def problems(health, now_s=0, **options):
    return {problem.code: str(problem) for problem in health.problems(now_s, **options)}


@pytest.mark.parametrize(
    ("good", "bad", "idle"),
    [
        (GOOD, BAD, IDLE),
        (
            WorkerReport(served_frames=1),
            WorkerReport(served_failures=1, served_failure=BAD.failure),
            WorkerReport(),
        ),
    ],
    ids=["head", "peer"],
)
def test_frames_that_all_fail_are_reported_with_the_reason_until_one_succeeds(good, bad, idle):
    health = health_after(good, bad, idle, bad, idle, bad)
    assert "the picture is damaged" in problems(health)["frames_failing"]
    health.note_report(good, 1)
    assert not problems(health, 1)


def test_failures_are_forgotten_once_nobody_sends_but_not_between_a_slow_cameras_frames():
    assert not problems(health_after(*[BAD] * 9), 2 * FORGET_AFTER_S)
    assert "frames_failing" in problems(health_after(*[BAD] * 9, period_s=300), 299)


def test_bad_frames_among_good_ones_are_no_problem():
    health = FrameHealth()
    for number, report in enumerate([BAD, GOOD, BAD, BAD, BAD, BAD, GOOD, BAD, *[IDLE] * 50]):
        health.note_report(report, number / 2)
        assert not problems(health, number / 2)


def test_frames_that_wait_without_progress_are_reported_with_the_cause():
    health = health_after(*[WAITING] * int(MIN_STALL_S + 2))
    assert "pi1 is too hot" in problems(health)["frames_stalled"]
    health.model_s = 5
    assert not problems(health)


@pytest.mark.parametrize(
    "last", [IDLE, ModelReport(queue_depths={"waiting": 9}, traffic=GOOD.traffic)]
)
def test_a_stall_ends_when_the_queue_moves_or_empties(last):
    assert not problems(health_after(*[WAITING] * 99, last))


def test_a_worker_that_keeps_dying_is_reported_until_it_has_served_for_a_while():
    health = WorkerHealth()
    for now_s in range(3):
        assert not problems(health, now_s)
        health.note_death(-signal.SIGKILL, now_s)
    health.note_report(WORKING, 3)
    assert "memory" in problems(health, 3)["worker_dying"]
    assert not problems(health, 3 + FORGET_AFTER_S)
    health.note_report(WORKING, 30)
    assert not problems(health, 30)


def test_a_banned_stage_is_reported_unless_results_come_without_it():
    assert "Blocks 2:5" in problems(WorkerHealth(), banned=[(2, 5)])["worker_dying"]
    assert not problems(health_after(WORKING), banned=[(2, 5)])


def test_clients_that_were_turned_away_are_reported_for_a_while():
    health = health_after(WorkerReport(refused_clients=1), WORKING)
    assert problems(health).keys() == {"clients_refused"}
    assert not problems(health, FORGET_AFTER_S)
