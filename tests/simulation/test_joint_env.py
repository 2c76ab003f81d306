import pickle

import gymnasium
import numpy as np
import pytest
from gymnasium.utils.env_checker import check_env

from placerd.core.errors import PlacerdError
from placerd.core.objectives import RewardWeights
from placerd.core.validation import check_plan
from placerd.simulation.joint_env import JointEnv, plan_for
from placerd.simulation.scenarios import training_scenario
from placerd.simulation.simulator.cluster import SimulatedCluster
from tests.support.scenarios import pis

HOME_FAST, HOME_SLOW, HALVES_FAST = [8, 0, 0, 5, 5], [8, 0, 0, 0, 0], [4, 0, 0, 5, 5]


def settled_reward(action, **settings):
    env = JointEnv(scenario=lambda _: pis(), episode_steps=12, **settings)
    env.reset(seed=0)
    steps = [env.step(np.array(action)) for _ in range(12)]
    assert [truncated for *_, truncated, _ in steps] == [False] * 11 + [True]
    return np.mean([reward for _, reward, *_ in steps[2:]])


@pytest.mark.filterwarnings("error")
@pytest.mark.parametrize("node_count", [1, 2, 4])
def test_it_passes_gymnasiums_checks(node_count):
    check_env(JointEnv(node_count=node_count), skip_render_check=True)


def test_one_action_sets_both_the_cut_and_the_clocks():
    slow, home, halves = map(settled_reward, (HOME_SLOW, HOME_FAST, HALVES_FAST))
    assert (slow / home, halves / home) == pytest.approx((0.46, 1.93), rel=0.06)


def test_reward_weights_are_settings():
    doubled = settled_reward(HOME_FAST, weights=RewardWeights(objective=2))
    assert doubled == pytest.approx(2 * settled_reward(HOME_FAST))


def test_every_action_is_a_valid_plan():
    rng, actions = np.random.default_rng(0), JointEnv(node_count=3).action_space
    actions.seed(0)
    for seed in range(20):
        cluster = SimulatedCluster(training_scenario(rng), seed)
        for _ in range(20):
            plan = plan_for(actions.sample(), cluster.observe())
            check_plan(plan, cluster.observe())
            cluster.step(plan)


def test_it_can_be_made_by_name_and_sent_to_another_process():
    env = gymnasium.make("placerd/Joint-v0", objective="energy", render_mode=None).unwrapped
    copy = pickle.loads(pickle.dumps(env))
    assert np.array_equal(copy.reset(seed=1)[0], env.reset(seed=1)[0])


@pytest.mark.parametrize(
    ("settings", "message"),
    [
        ({"objective": "speed"}, "no objective 'speed'"),
        ({"node_count": 0}, "1 to 8"),
        ({"episode_steps": 0}, "at least 1"),
        ({"weights": {"heat": 1}}, "RewardWeights"),
        ({"objective": "energy", "scenario": lambda _: pis()}, "has its own"),
        ({"node_count": 1, "scenario": lambda _: pis()}, "pass node_count=2"),
    ],
)
def test_settings_that_would_be_misread_are_refused(settings, message):
    with pytest.raises(PlacerdError, match=message):
        JointEnv(**settings).reset()
