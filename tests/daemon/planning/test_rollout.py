import pytest

from placerd.core.plan import Plan, Route
from placerd.daemon.planning.rollout import Rollout
from tests.support.observations import MB, make_node, make_profile

PROFILE = make_profile()  # Four blocks of 10 MB.
OLD, NEW = (Plan((Route.cut("a", "b", split, 4),)) for split in (2, 1))


def switching(*, on_b, budget_mb=100):
    """A rollout that has just been asked to go from OLD to NEW, with the head ready for both."""
    head = make_node(ready_spans=((0, 1), (0, 2)))
    rollout = Rollout()
    rollout.propose(OLD)
    rollout.advance({"a": head, "b": make_node(ready_spans=((2, 4),))}, PROFILE)
    rollout.propose(NEW)
    peer = make_node(ready_spans=on_b, memory_budget_bytes=budget_mb * MB)
    rollout.advance({"a": head, "b": peer}, PROFILE)
    return rollout


def test_the_old_plan_runs_on_while_the_new_one_is_built():
    rollout = switching(on_b=((2, 4),))
    assert (rollout.active, rollout.pending, rollout.cramped) == (OLD, NEW, set())
    assert rollout.spans_on("b") == ((1, 4), (2, 4))


def test_the_new_plan_takes_over_once_every_node_is_ready():
    rollout = switching(on_b=((1, 4), (2, 4)))
    assert (rollout.active, rollout.pending, rollout.resplits) == (NEW, None, 1)
    assert rollout.spans_on("b") == ((1, 4),)


def test_a_node_without_room_for_both_drops_the_old_stage_first():
    rollout = switching(on_b=((2, 4),), budget_mb=40)
    assert rollout.cramped == {"b"}
    assert (rollout.spans_on("a"), rollout.spans_on("b")) == (((0, 1), (0, 2)), ((1, 4),))


def test_frames_fail_without_a_route_but_wait_for_one_that_is_being_built():
    rollout, nodes = Rollout(), {"a": make_node(), "b": make_node()}
    rollout.propose(Plan(()))
    rollout.advance(nodes, PROFILE)
    assert rollout.routes == ()
    rollout.propose(NEW)
    rollout.advance(nodes, PROFILE)
    assert rollout.routes is None


@pytest.mark.parametrize(("ready", "needs_room"), [(((2, 4),), False), ((), True)])
def test_a_running_stage_needs_no_free_memory_unless_it_must_be_built_again(ready, needs_room):
    rollout = switching(on_b=((2, 4),))
    rollout.pending = None
    nodes = {"b": make_node(ready_spans=ready, memory_budget_bytes=MB)}
    budget_bytes = rollout.with_promised_room(nodes, PROFILE)["b"].memory_budget_bytes
    assert budget_bytes == (MB if needs_room else PROFILE.memory_bytes(2, 4))
