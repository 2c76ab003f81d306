import pytest
from msgspec.structs import replace

from placerd.core.board import Verdict
from placerd.core.observation import Traffic
from placerd.core.plan import Plan, Route
from placerd.core.planner import Planner
from placerd.daemon.commands.settings import Settings
from placerd.daemon.config.config import Config, ControlConfig
from placerd.daemon.planning.head import HeadPlanner
from placerd.daemon.planning.policy_host import PolicySlot
from placerd.daemon.status.parts import plan_fields
from tests.support.observations import make_links, make_node, make_profile

CONFIG = Config(control=ControlConfig(period_s=10, policy="planner"))
PROFILE = make_profile()
EVERY_SPAN = tuple((start, end) for end in range(5) for start in range(end))
COOL = make_node(ready_spans=EVERY_SPAN)
HOT = make_node(ready_spans=EVERY_SPAN, verdict=Verdict(shedding=True, reason="heat"))


@pytest.fixture
def head():
    return HeadPlanner("a", PolicySlot(CONFIG))


@pytest.mark.parametrize("paused", [False, True])
def test_a_head_that_has_cooled_down_has_a_route_at_once(head, paused):
    settings = Settings(CONFIG)
    head.step(0, settings, PROFILE, {"a": HOT}, ())
    settings.paused = paused
    head.step(1, settings, PROFILE, {"a": HOT}, ())
    assert head.rollout.is_stranded
    head.step(2, settings, PROFILE, {"a": COOL}, ())
    assert head.rollout.active.nodes == {"a"}


def test_a_model_that_is_swapped_in_gets_a_plan_at_once(head):
    settings = Settings(CONFIG)
    head.step(0, settings, PROFILE, {"a": COOL}, ())
    shorter = replace(make_profile((25.0, 25.0), (600, 800, 4)), model_id="1" * 64)
    head.start_over()
    head.step(1, settings, shorter, {"a": COOL}, ())
    assert plan_fields("a", head)["plan"].split == 2


def test_a_paused_head_keeps_its_plan_and_can_show_it_when_a_peer_has_left(head):
    settings, nodes = Settings(CONFIG), {"a": COOL, "b": COOL}
    head.step(0, settings, PROFILE, nodes, make_links(nodes, 1000.0))
    plan, settings.paused = head.rollout.active, True
    head.step(1, settings, PROFILE, {"a": COOL}, ())
    assert plan_fields("a", head)["plan"].routes == plan.routes


def break_planner(monkeypatch, method):
    monkeypatch.setattr(Planner, method, lambda *_: 1 / 0)


def codes(head):
    return [problem.code for problem in head.problems]


@pytest.mark.parametrize("method", ["observe", "shortlist"])
def test_a_head_whose_planner_raises_goes_on_serving_and_says_so(head, monkeypatch, caplog, method):
    settings, nodes = Settings(CONFIG), {"a": COOL, "b": COOL}
    links = make_links(nodes, 1000.0)
    head.step(0, settings, PROFILE, nodes, links)
    routes = head.rollout.routes

    break_planner(monkeypatch, method)
    head.step(10, settings, PROFILE, nodes, links)
    assert plan_fields("a", head)["plan"].routes == routes
    head.step(20, settings, PROFILE, {"a": COOL}, ())
    assert head.rollout.active.nodes == {"a"}
    assert codes(head) == ["planner_failed"]
    assert caplog.text.count("Traceback") == 1

    monkeypatch.undo()
    for time_s in range(30, 150, 10):
        head.step(time_s, settings, PROFILE, nodes, links)
    assert (head.rollout.active.nodes, codes(head)) == ({"a", "b"}, [])


def test_a_planner_that_never_worked_still_leaves_a_route(head, monkeypatch):
    break_planner(monkeypatch, "shortlist")
    nodes = {"a": HOT, "b": COOL}
    head.step(0, Settings(CONFIG), PROFILE, nodes, make_links(nodes, 1000.0))
    assert head.rollout.active.nodes == {"b"}


def test_a_prediction_that_raises_is_left_out_of_the_status(head, monkeypatch):
    head.step(0, Settings(CONFIG), PROFILE, {"a": COOL}, ())
    break_planner(monkeypatch, "predict")
    assert plan_fields("a", head)["plan"].predicted is None
    assert codes(head) == ["planner_failed"]


def test_a_paused_head_still_paces_its_learning(head, monkeypatch):
    paced, settings = [], Settings(CONFIG)
    monkeypatch.setattr(head.policy, "pace_learning", paced.append)
    head.step(0, settings, PROFILE, {"a": COOL}, ())
    settings.paused = True
    head.step(1, settings, PROFILE, {"a": COOL}, ())
    assert [observation.time_s for observation in paced] == [0, 1]


def test_a_sudden_backlog_prompts_one_decision_at_once(head):
    settings, waiting = Settings(CONFIG), Traffic(window_s=0.5, offered_frames=9, backlog_frames=1)
    decisions = []
    for time_s, traffic in ((0, Traffic()), (1, Traffic()), (2, waiting), (2.5, waiting)):
        head.add_traffic(traffic, time_s)
        head.step(time_s, settings, PROFILE, {"a": COOL}, ())
        decisions.append(head.decisions)
    assert decisions == [1, 1, 2, 2]


@pytest.mark.parametrize(("objective", "raised"), [("latency", True), ("energy", False)])
def test_for_energy_the_floor_stays_low_under_the_plans_ceiling(head, objective, raised):
    config = replace(CONFIG, control=replace(CONFIG.control, objective=objective))
    head.add_traffic(Traffic(window_s=1, offered_frames=9, delivered_frames=9), 0)
    head.step(0, Settings(config), PROFILE, {"a": COOL}, ())
    assert head.clock_request("a", 0).busy == raised


@pytest.mark.parametrize(("old_khz", "new_khz"), [(600_000, 1_500_000), (1_500_000, 600_000)])
def test_clocks_rise_at_once_but_fall_only_when_the_new_stages_are_built(head, old_khz, new_khz):
    head.rollout.active = Plan((Route.whole("a", 4),), {"a": {"policy0": old_khz}})
    head.rollout.propose(Plan((Route.cut("a", "b", 2, 4),), {"a": {"policy0": new_khz}}))
    assert head.clock_request("a", 0).clocks == {"policy0": 1_500_000}
