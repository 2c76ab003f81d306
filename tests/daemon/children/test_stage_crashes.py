import pytest

from placerd.daemon.children.stage_crashes import (
    BAN_S,
    PROBATION_S,
    STRIKE_LIFE_S,
    STRIKES,
    StageCrashes,
)
from placerd.pipeline.protocol.messages import ModelStatus, Trying, WorkerReport

STAGE, OTHER = Trying("model", (2, 5)), Trying("model", (0, 5))
BANNED = {"model": (STAGE.span,)}
LATER_S = PROBATION_S + 1


def report(ready, *, computed=0, queued=0):
    served = ModelStatus(model_id="model", ready_spans=(ready.span,))
    return WorkerReport(served=served, stage_frames=computed, queue_depths={"serving": queued})


def test_a_stage_that_keeps_killing_the_worker_is_banned_for_a_while():
    crashes = StageCrashes()
    for _ in range(STRIKES):
        assert not crashes.banned(0)
        crashes.note_trying(STAGE, 0)
        crashes.note_death(0)
    assert crashes.banned(1) == BANNED
    assert not crashes.banned(BAN_S + 1)


@pytest.mark.parametrize(
    ("last_report", "banned"),
    [
        pytest.param(report(STAGE, computed=5, queued=1), {}, id="it has worked"),
        pytest.param(report(STAGE), {}, id="it is built and idle"),
        pytest.param(report(STAGE, queued=1), BANNED, id="its first frame is under way"),
        pytest.param(report(OTHER, computed=5), BANNED, id="it is being built as another works"),
    ],
)
def test_a_late_death_is_blamed_only_on_a_stage_that_is_still_on_trial(last_report, banned):
    crashes = StageCrashes()
    for now_s in range(0, 100, 10):
        crashes.note_trying(STAGE, now_s)
        crashes.note_report(last_report, now_s + LATER_S)
        crashes.note_death(now_s + 5)
    assert crashes.banned(100) == banned


def test_a_build_is_blamed_rather_than_a_first_frame_beside_it():
    crashes = StageCrashes()
    for _ in range(STRIKES):
        crashes.note_report(report(OTHER), 0)
        crashes.note_trying(STAGE, 0)
        crashes.note_trying(OTHER, 0)
        crashes.note_death(0)
    assert crashes.banned(1) == BANNED


def test_deaths_far_apart_do_not_add_up():
    crashes = StageCrashes()
    for number in range(2 * STRIKES):
        now_s = number * (STRIKE_LIFE_S + 1)
        crashes.note_trying(STAGE, now_s)
        crashes.note_death(now_s)
        assert not crashes.banned(now_s)
