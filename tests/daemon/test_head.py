import pytest
from msgspec.structs import replace

from placerd.core.board import Verdict
from placerd.daemon.config import Config, ControlConfig
from placerd.daemon.head import Head
from placerd.daemon.policy_slot import PolicySlot
from placerd.daemon.settings import Settings
from placerd.daemon.status_parts import plan_fields
from tests.support.observations import make_links, make_node, make_profile

CONFIG = Config(control=ControlConfig(period_s=10, policy="planner"))
PROFILE = make_profile()
EVERY_SPAN = tuple((start, end) for end in range(5) for start in range(end))
COOL = make_node(ready_spans=EVERY_SPAN)
HOT = make_node(ready_spans=EVERY_SPAN, verdict=Verdict(shedding=True, reason="heat"))


@pytest.fixture
def head():
    return Head("a", PolicySlot(CONFIG))


@pytest.mark.parametrize("paused", [False, True])
def test_a_head_that_has_cooled_down_has_a_route_at_once(head, paused):
    settings = Settings(CONFIG)
    head.step(0, settings, PROFILE, {"a": HOT}, ())
    settings.paused = paused
    head.step(1, settings, PROFILE, {"a": HOT}, ())
    assert head.rollout.is_stranded
    head.step(2, settings, PROFILE, {"a": COOL}, ())
    assert head.rollout.active.nodes == {"a"}


def test_a_worker_that_comes_back_with_another_model_gets_a_plan_at_once(head):
    settings = Settings(CONFIG)
    head.step(0, settings, PROFILE, {"a": COOL}, ())
    shorter = replace(make_profile((25.0, 25.0), (600, 800, 4)), model_id="1" * 64)
    head.step(1, settings, shorter, {"a": COOL}, ())
    assert plan_fields("a", head)["plan"].split == 2


def test_a_paused_head_keeps_its_plan_and_can_show_it_when_a_peer_has_left(head):
    settings, nodes = Settings(CONFIG), {"a": COOL, "b": COOL}
    head.step(0, settings, PROFILE, nodes, make_links(nodes, 1000.0))
    plan, settings.paused = head.rollout.active, True
    head.step(1, settings, PROFILE, {"a": COOL}, ())
    assert plan_fields("a", head)["plan"].routes == plan.routes
