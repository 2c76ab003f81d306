import numpy as np
import pytest

from placerd.agents.classic import FixedPolicy
from placerd.agents.policy import checked_plan, load_policy
from placerd.core.errors import PlacerdError, PlanError
from placerd.core.observation import Goal
from placerd.core.plan import Pin, Plan, Route
from placerd.core.validation import check_plan
from tests.support.observations import MB, make_node, make_observation
from tests.support.planning import planner_for

CLASSIC = ("planner", "local", "fixed", "deal", "random")


def decide(policy, *args, **fields):
    observation = make_observation(*args, **fields)
    plan = policy.decide(observation, planner_for(observation))
    check_plan(plan, observation)
    return plan


def test_local_stays_at_home_and_leaves_the_clocks_alone():
    assert decide(load_policy("local")) == Plan((Route.whole("a", 4),))


def test_fixed_keeps_its_first_split_and_only_changes_the_codec():
    policy = load_policy("fixed")
    assert decide(policy, 1).split("a") == 4
    assert decide(policy, mbps=1000).routes == (Route.cut("a", "b", 2, 4),)
    assert decide(policy, mbps=1).routes == (Route.cut("a", "b", 2, 4, "zstd"),)
    assert decide(FixedPolicy(1)).split("a") == 1


def test_deal_sends_whole_frames_by_each_nodes_speed():
    plan = decide(load_policy("deal"), [make_node(), make_node(slowness=0.5), make_node()])
    shares = {route.label: route.share for route in plan.routes}
    assert shares == pytest.approx({"a[0:4]": 0.25, "b[0:4]": 0.5, "c[0:4]": 0.25}, abs=0.03)


def test_random_repeats_with_its_seed():
    def plans(seed):
        policy = load_policy("random", seed=seed)
        return [decide(policy) for _ in range(6)]

    assert plans(1) == plans(1) != plans(2)


@pytest.mark.parametrize("name", CLASSIC)
def test_each_policy_copes_with_pins_privacy_and_small_nodes(name):
    assert decide(load_policy(name), pin=Pin(split=3)).split("a") == 3
    assert decide(load_policy(name), goal=Goal(keep_input_local=True)).routes
    assert decide(load_policy(name), [make_node(memory_budget_bytes=25 * MB)] * 2).routes
    assert not decide(load_policy(name), [make_node(memory_budget_bytes=MB)] * 2).routes


def test_a_users_class_is_given_its_checkpoint(tmp_path):
    path = tmp_path / "my policy.py"
    path.write_text(
        "class Mine:\n"
        "    def load(self, path): self.loaded = path\n"
        "    def decide(self, observation, planner): ...\n"
    )
    assert load_policy(f"{path}:Mine", checkpoint=tmp_path).loaded == tmp_path


@pytest.mark.parametrize(
    ("name", "cause"),
    [("greedy", "no policy 'greedy'"), ("{}:Other", "Other"), ("{}:Mute", "no method decide")],
)
def test_a_policy_that_cannot_be_loaded_says_why(tmp_path, name, cause):
    path = tmp_path / "mine.py"
    path.write_text("class Mute: ...")
    with pytest.raises(PlacerdError, match=cause):
        load_policy(name.format(path))


def test_a_plan_may_hold_numpy_numbers_but_not_nonsense():
    observation = make_observation()
    plan = checked_plan(Plan((Route.cut("a", "b", np.int64(2), 4),)), observation)
    assert type(plan.split("a")) is int
    with pytest.raises(PlanError, match="malformed"):
        checked_plan(Plan(("left",)), observation)
