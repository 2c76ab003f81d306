import pytest

from placerd.core.objectives import RewardWeights, demand_fps, reward, reward_terms, target_met
from placerd.core.observation import Goal, Traffic
from tests.support.observations import make_node, make_observation

ENERGY = Goal(objective="energy")


def window(offered, delivered, *, blocked_s=0.0, latency_ms=100):
    return Traffic(
        window_s=1.0,
        offered_frames=offered,
        delivered_frames=delivered,
        blocked_s=blocked_s,
        latency_s=delivered * latency_ms / 1000,
    )


def reward_of(goal, traffic, **node):
    return reward(make_observation([make_node(**node)], goal=goal, traffic=traffic))


@pytest.mark.parametrize(
    ("goal", "traffic", "met"),
    [
        (Goal(), window(10, 10, blocked_s=1), None),
        (ENERGY, window(0, 0), None),
        (ENERGY, Traffic(), None),
        (ENERGY, window(10, 9), True),
        (ENERGY, window(10, 7), False),
        (ENERGY, window(10, 10, blocked_s=1), False),
        (ENERGY, window(0, 0, blocked_s=1), False),
        (Goal(target_fps=10), window(10, 10, blocked_s=1), True),
        (Goal(target_fps=20), window(10, 10, blocked_s=1), False),
        (Goal(target_fps=20), window(5, 5), True),
        (Goal(max_latency_ms=150), window(5, 5), True),
        (Goal(max_latency_ms=50), window(5, 5), False),
    ],
)
def test_whether_a_target_was_met(goal, traffic, met):
    assert target_met(goal, traffic) is met


def test_demand_is_the_target_or_else_the_load_before_back_pressure():
    assert demand_fps(Goal(target_fps=3), window(10, 10)) == 3
    assert demand_fps(ENERGY, window(10, 6)) == 10
    assert demand_fps(ENERGY, window(10, 10, blocked_s=1)) > 10


def test_throughput_is_rewarded_in_units_of_the_head_alone():
    assert reward_of(Goal(), window(15, 15, blocked_s=1)) == pytest.approx(1.5)


def test_lower_latency_pays_but_not_at_the_price_of_frames():
    goal = Goal(objective="latency")
    slow = reward_of(goal, window(10, 10, latency_ms=200))
    assert reward_of(goal, window(10, 7)) < slow < reward_of(goal, window(10, 10))


def test_saving_power_pays_but_not_at_the_price_of_frames():
    top = reward_of(ENERGY, window(10, 10), load_ratio=1.0)
    low = {"khz": 600_000, "load_ratio": 1.0}
    assert reward_of(ENERGY, window(10, 6), **low) < top < reward_of(ENERGY, window(10, 10), **low)


def test_a_client_that_is_always_blocked_is_still_better_served_faster():
    fast = reward_of(ENERGY, window(10, 10, blocked_s=1), load_ratio=1.0)
    assert fast > reward_of(ENERGY, window(5, 5, blocked_s=1), khz=600_000, load_ratio=1.0)


def test_each_degree_over_the_limit_costs_its_weight():
    observation = make_observation([make_node(temperature_c=78.0), make_node(temperature_c=None)])
    assert reward_terms(observation, RewardWeights(heat=2)).heat == -6
