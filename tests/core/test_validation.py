import pytest
from msgspec.structs import replace

from placerd.core.board import Verdict
from placerd.core.errors import PlanError
from placerd.core.observation import Goal
from placerd.core.pins import apply_pin
from placerd.core.plan import Pin, Plan, Route, Stage
from placerd.core.validation import check_pin, check_plan
from tests.support.observations import MB, make_node, make_observation

HOME, CUT = Route.whole("a", 4), Route.cut("a", "b", 2, 4)
CLUSTER = make_observation(
    [
        make_node(memory_budget_bytes=50 * MB),
        make_node(banned_spans=((3, 4),)),
        make_node(verdict=Verdict(shedding=True)),
    ],
    goal=Goal(keep_input_local=True),
)


def halves(*routes):
    return tuple(replace(route, share=0.5) for route in routes)


@pytest.mark.parametrize(
    ("plan", "cause"),
    [
        (Plan(()), "has no route, although"),
        (Plan(halves(HOME)), "add up to 1"),
        (Plan((replace(HOME, share=float("nan")),)), "add up to 1"),
        (Plan((Route.whole("a", 3),)), "must cover blocks 0 to 4"),
        (Plan((Route((Stage("a", 0, 1), Stage("b", 2, 4))),)), "must cover"),
        (Plan((Route.cut("b", "a", 2, 4),)), "returns to a node"),
        (Plan((Route.cut("a", "z", 2, 4),)), "no node 'z'"),
        (Plan((Route.whole("b", 4),)), "keep_input_local"),
        (Plan((Route.cut("a", "c", 2, 4),)), "c is too hot"),
        (Plan((Route.cut("a", "b", 3, 4),)), "have failed on b"),
        (Plan((Route.cut("a", "b", 2, 4, "int8"),)), "forbids int8"),
        (Plan(halves(HOME, CUT)), "need 60 MB, and it has 50 MB"),
        (Plan((HOME,), {"a": {"policy0": 1}}), "no level of 1 kHz"),
        (Plan((HOME,), {"a": {"gpu": 600_000}}), "no frequency domain 'gpu'"),
    ],
)
def test_a_bad_plan_is_refused_with_the_cause(plan, cause):
    with pytest.raises(PlanError, match=cause):
        check_plan(plan, CLUSTER)


@pytest.mark.parametrize(
    ("pin", "cause"),
    [
        (Pin(split=5), "from 0 to 4"),
        (Pin(split=0), "keep_input_local"),
        (Pin(split=3), "no route with split 3"),
        (Pin(split=2, routes=(CUT,)), "not both"),
        (Pin(routes=()), "at least one route"),
        (Pin(clocks={"z": {}}), "no node 'z'"),
    ],
)
def test_a_bad_pin_is_refused_with_the_cause(pin, cause):
    with pytest.raises(PlanError, match=cause):
        check_pin(pin, CLUSTER)


def test_a_pinned_split_keeps_the_routes_that_have_it_or_makes_one():
    observation = make_observation(pin=Pin(split=2))
    assert apply_pin(Plan(halves(HOME, CUT)), observation).routes == (CUT,)
    assert apply_pin(Plan((HOME,)), observation).routes == (CUT,)


def test_pinned_clocks_round_down_and_a_nodes_own_pin_wins():
    pin = Pin(frequency_khz=1_250_000, clocks={"b": {"policy0": 1}})
    clocks = apply_pin(Plan((HOME,)), make_observation(pin=pin)).clocks
    assert clocks == {"a": {"policy0": 1_200_000}, "b": {"policy0": 600_000}}


@pytest.mark.parametrize("pin", [Pin(split=2), Pin(routes=(CUT,))])
def test_a_pin_gives_way_while_its_peer_is_gone(pin):
    assert apply_pin(Plan((HOME,)), make_observation(1, pin=pin)).routes == (HOME,)
