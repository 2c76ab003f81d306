from placerd.daemon.blame import BAN_S, PROBATION_S, STRIKES, Blame
from placerd.pipeline.messages import Trying

STAGE = Trying("model", (2, 5))


def test_a_stage_that_keeps_killing_the_worker_is_banned_for_a_while():
    blame = Blame()
    for _ in range(STRIKES):
        assert not blame.banned(0)
        blame.note_trying(STAGE, 0)
        blame.note_death(0)
    assert blame.banned(1) == {"model": ((2, 5),)}
    assert not blame.banned(BAN_S + 1)


def test_a_stage_that_has_worked_is_not_blamed():
    blame = Blame()
    for now_s in range(0, 100, 10):
        blame.note_trying(STAGE, now_s)
        blame.note_computing(now_s + PROBATION_S + 1)
        blame.note_death(now_s + 5)
    assert not blame.banned(100)
