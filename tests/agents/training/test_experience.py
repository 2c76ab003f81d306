"""Which periods become training data, and what they are worth."""

import pytest
from msgspec.structs import replace

from placerd.agents.features import FeatureReader
from placerd.agents.history import RewardMeter
from placerd.agents.training.experience import Choice, transition
from placerd.core.observation import Goal, Traffic
from placerd.core.plan import Pin, Plan, Route
from placerd.core.planner import Planner
from tests.support.observations import make_node, make_observation


def saturated(frames, window_s=1.0):
    return Traffic(
        window_s=window_s, offered_frames=frames, delivered_frames=frames, blocked_s=window_s
    )


def lesson(**changes):
    """From choosing the favourite, when the next observation is as expected but for `changes`."""
    planner, reader = Planner(), FeatureReader()

    def read(observation):
        planner.observe(observation)
        return reader.read(observation, planner)

    before = make_observation(traffic=saturated(10))
    choice = Choice(read(before), 0)
    after = replace(before, time_s=1.0, plan=choice.candidate.plan, traffic=saturated(18))
    return transition(choice, read(replace(after, **changes)))


def test_more_frames_teach_a_higher_reward():
    assert lesson().reward > lesson(traffic=saturated(9)).reward


@pytest.mark.parametrize(
    "changes",
    [
        {"nodes": {"a": make_node(), "b": make_node(stale=True)}},
        {"nodes": {"a": make_node(temperature_c=None), "b": make_node()}},
        {"nodes": {"a": make_node()}, "links": ()},
        {"traffic": Traffic()},
        {"traffic": Traffic(window_s=1.0)},
        {"time_s": 60.0},
        {"time_s": 60.0, "traffic": saturated(1000, window_s=60.0)},
        {"plan": Plan((Route.whole("b", 4),))},
        {"goal": Goal(objective="energy")},
        {"pin": Pin(split=2)},
    ],
    ids=[
        "stale peer",
        "sensor lost",
        "peer left",
        "no report",
        "no frames",
        "reports missing",
        "after a pause",
        "plan not applied",
        "new goal",
        "new pin",
    ],
)
def test_a_period_that_cannot_be_put_down_to_the_choice_is_not_data(changes):
    assert lesson(**changes) is None


def test_a_steady_shortfall_of_one_frame_shows_but_one_late_frame_does_not():
    def rewards(*delivered):
        meter, goal = RewardMeter(), Goal(objective="energy")
        windows = (Traffic(window_s=1, offered_frames=3, delivered_frames=n) for n in delivered)
        return [meter.read(make_observation(goal=goal, traffic=window)) for window in windows]

    on_time = rewards(3, 3, 3)

    assert rewards(2, 4, 3) == on_time
    assert rewards(2, 2, 2)[-1] < on_time[-1] - 1
