from placerd.daemon.children.stage_crashes import BAN_S, STRIKE_LIFE_S, STRIKES, StageCrashes
from placerd.pipeline.protocol.messages import Survived, Trying

SPAN = (2, 5)
BUILD = Trying("model", SPAN)
STRUCK = {"model": (SPAN,)}


def first_frame(crc, span=SPAN):
    return Trying("model", span, crc)


def live_and_die(crashes, *, survived=(), unfinished=(), now_s=0, **options):
    for trial in survived:
        crashes.note_trying(trial)
        crashes.note_survived(Survived(trial))
    for trial in unfinished:
        crashes.note_trying(trial)
    crashes.note_death(now_s, **options)


def test_a_stage_whose_build_keeps_killing_the_worker_is_suspected_and_then_banned_for_a_while():
    crashes = StageCrashes()
    assert not crashes.suspects(0)
    for _ in range(STRIKES):
        assert not crashes.banned(0)
        live_and_die(crashes, unfinished=[BUILD])
        assert crashes.suspects(0) == STRUCK
    assert crashes.banned(1) == STRUCK
    assert not crashes.banned(BAN_S + 1)


def test_a_stage_that_dies_of_every_frame_is_banned():
    crashes = StageCrashes()
    for crc in range(STRIKES):
        live_and_die(crashes, survived=[BUILD], unfinished=[first_frame(crc)])
    assert crashes.banned(1) == STRUCK


def test_one_frame_bans_nothing_however_often_it_is_sent():
    crashes = StageCrashes()
    for _ in range(10 * STRIKES):
        live_and_die(crashes, survived=[BUILD], unfinished=[first_frame(7)])
    assert not crashes.banned(1)


def test_a_stage_that_has_run_a_frame_is_not_blamed_for_others():
    crashes = StageCrashes()
    live_and_die(crashes, survived=[BUILD, first_frame(0)])
    for crc in range(1, 10 * STRIKES):
        live_and_die(crashes, survived=[BUILD], unfinished=[first_frame(crc)])
    assert not crashes.suspects(1)


def test_a_frame_that_failed_proves_nothing():
    crashes = StageCrashes()
    crashes.note_survived(Survived(first_frame(9), succeeded=False))
    live_and_die(crashes, unfinished=[first_frame(0)])
    assert crashes.suspects(1) == STRUCK


def test_a_build_that_succeeds_is_cleared_of_the_deaths_beside_it():
    crashes = StageCrashes()
    for _ in range(STRIKES):
        live_and_die(crashes, unfinished=[BUILD])
        live_and_die(crashes, survived=[BUILD])
        assert not crashes.suspects(1)


def test_a_build_is_blamed_rather_than_a_first_frame_beside_it():
    crashes = StageCrashes()
    for crc in range(STRIKES):
        live_and_die(crashes, unfinished=[BUILD, first_frame(crc, (0, 5))])
    assert crashes.banned(1) == STRUCK


def test_an_exit_that_the_worker_explained_is_no_strike():
    crashes = StageCrashes()
    live_and_die(crashes, unfinished=[BUILD], explained=True)
    assert not crashes.suspects(1)


def test_deaths_far_apart_do_not_add_up():
    crashes = StageCrashes()
    for number in range(2 * STRIKES):
        now_s = number * (STRIKE_LIFE_S + 1)
        live_and_die(crashes, unfinished=[BUILD], now_s=now_s)
        assert not crashes.banned(now_s)
