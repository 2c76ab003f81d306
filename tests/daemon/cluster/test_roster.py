from placerd.core.signing import WrongKeyError
from placerd.daemon.cluster.roster import COMPLAINT_LIFE_S, MAX_COMPLAINTS, MAX_MEMBERS, Roster
from placerd.daemon.mqtt.protocol import SILENT_AFTER_S
from tests.support.announcements import announcement

LATER_S = SILENT_AFTER_S + 1


def roster_with_peer():
    roster = Roster("me", "my-nonce")
    roster.hear("peer", announcement("first", 1000), 0)
    return roster


def test_a_silent_node_is_forgotten():
    roster = roster_with_peer()
    roster.expire(LATER_S, linked=())
    assert not roster.members


def test_a_live_link_keeps_a_silent_node():
    roster = roster_with_peer()
    roster.expire(LATER_S, linked={"peer"})
    assert roster.members["peer"].is_silent(LATER_S)


def test_a_recording_does_not_keep_a_node_alive_or_bring_it_back():
    roster = roster_with_peer()
    roster.hear("peer", announcement("first", 1000), 3)
    roster.expire(LATER_S, linked=())
    roster.hear("peer", announcement("first", 999), LATER_S)
    assert not roster.members


def test_a_farewell_is_final():
    roster = roster_with_peer()
    roster.hear("peer", announcement("first", 3000, leaving=True), 1)
    roster.hear("peer", announcement("first", 2000), 1)
    assert not roster.members


def test_a_restart_after_a_crash_is_not_taken_for_a_twin():
    roster = roster_with_peer()
    for second in range(1, 7):
        roster.hear("peer", announcement("second", 1000 * second), second)
    assert roster.members["peer"].announcement.stamp.nonce == "second"
    assert not roster.problems


def test_twins_are_named_and_the_first_keeps_its_place():
    roster = roster_with_peer()
    roster.hear("peer", announcement("twin"), 0.5)
    roster.hear("peer", announcement("first", 2000), 1)
    assert roster.members["peer"].announcement.stamp.nonce == "first"
    assert [problem.code for problem in roster.problems] == ["duplicate_id"]


def test_a_node_tells_its_own_echo_from_its_twin():
    roster = Roster("me", "my-nonce")
    roster.hear("me", announcement("my-nonce"), 0)
    assert not roster.problems
    roster.hear("me", announcement("twin"), 0)
    assert "me" in roster.problems[0].message
    assert not roster.members


def test_a_flood_fills_no_more_than_the_limits_and_then_fades():
    roster = Roster("me", "my-nonce")
    for number in range(2 * MAX_MEMBERS):
        roster.hear(f"n{number}", announcement(str(number)), 0)
        roster.refuse(f"s{number}", WrongKeyError(), 0)
    assert (len(roster.members), len(roster.problems)) == (MAX_MEMBERS, MAX_COMPLAINTS)
    roster.expire(COMPLAINT_LIFE_S + 1, linked=())
    assert not roster.members
    assert not roster.problems
