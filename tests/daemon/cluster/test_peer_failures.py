import pytest

from placerd.daemon.cluster.recruiting import FORGET_AFTER_S, PATIENCE_S, PeerFailures

LATE_S = PATIENCE_S + 1


def failing_until(now_s):
    failures = PeerFailures()
    for moment_s in (0, now_s):
        failures.note(moment_s, {"p": "run"}, failing={"p"}, working=())
    return failures


def test_a_short_failure_is_overlooked():
    assert failing_until(PATIENCE_S - 1).unusable == ()


def test_a_long_failure_is_remembered_after_the_lease():
    failures = failing_until(LATE_S)
    failures.note(2 * LATE_S, {"p": "run"}, failing=(), working=())
    assert failures.unusable == ("p",)


@pytest.mark.parametrize(
    ("now_s", "nonce", "working"),
    [(LATE_S, "run", {"p"}), (LATE_S, "next run", ()), (LATE_S + FORGET_AFTER_S, "run", ())],
)
def test_success_a_restart_or_time_clears_the_record(now_s, nonce, working):
    failures = failing_until(LATE_S)
    failures.note(now_s, {"p": nonce}, failing=(), working=working)
    assert failures.unusable == ()
