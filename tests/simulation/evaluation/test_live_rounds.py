"""The parts of `evaluate --live` that need no daemon. `test_live.py` runs it whole."""

import pytest

from placerd.core.errors import PlacerdError
from placerd.core.objectives import RewardTerms
from placerd.core.plan import Plan
from placerd.simulation.evaluation.live_rounds import turn_order
from placerd.simulation.evaluation.live_summary import live_summary
from placerd.simulation.simulator.cluster import Outcome
from placerd.simulation.simulator.episode import Step
from placerd.simulation.simulator.live_camera import arrival_times_s
from placerd.simulation.traces import Trace


def turn(fps, ms, celsius, watts):
    outcome = Outcome(
        fps=fps,
        wanted_fps=10,
        latency_ms=ms if fps else None,
        latencies=((0.9 * fps, ms - 10), (0.1 * fps, ms + 90)) if fps else (),
        power_w=watts,
        target_met=None,
        temperature_c={"a": celsius, "b": 30},
        over_limit=False,
    )
    reward = RewardTerms(objective=0, rate_miss=0, latency_miss=0, heat=0)
    return [Step(time_s=1, duration_s=1, plan=Plan(()), split=0, outcome=outcome, reward=reward)]


def summary(rounds):
    return live_summary(rounds, own_policy="dqn", boards=2, power_is_measured=False)


def test_the_paragraph_gives_gains_and_losses_and_names_what_is_only_noise():
    ours = [turn(10, 100, celsius, 6.6) for celsius in (58, 61, 59.5)]
    theirs = [turn(8, 200, 60, 6.0)] * 3
    assert summary({"planner": theirs, "dqn": ours, "as-found": theirs}) == (
        "Against the head alone with its clocks untouched, placerd (dqn) delivered 25% more frames "
        "here: 10.0 against 8.0 a second, or 100.0% against 80.0% of those wanted. Latency was 50% "
        "lower: 100 against 200 ms on average, and 190 against 290 ms at the 95th percentile. The "
        "hottest board's temperature was 0.5 °C lower: 59.5 against 60.0 °C. The 2 boards, busy or "
        "idle, drew 10% more power: 6.60 against 6.00 W, estimated from load and clock. Over these "
        "3 rounds, the difference in temperature is within the noise."
    )


def test_the_paragraph_claims_nothing_without_frames_or_a_baseline():
    idle, busy = [turn(0, 0, 40, 3)], [turn(5, 100, 40, 3)]
    assert summary({"dqn": idle, "as-found": idle}).startswith("No frames came")
    assert "--policy as-found" in summary({"dqn": busy, "planner": busy})
    assert "100% fewer frames" in summary({"dqn": idle, "as-found": busy})
    assert "single round" in summary({"dqn": busy, "as-found": busy})


def test_every_policy_has_the_same_mean_place_in_the_order():
    order = [label for _, label in turn_order("abc", 4)]
    assert "".join(order) == "abccbaabccba"


def test_a_slow_loads_frames_add_up_across_rounds():
    load = Trace.evenly([0.1, 0.0, 0.5])
    rounds = [arrival_times_s(load, start_s, 2) for start_s in range(0, 30, 2)]
    assert sum(map(len, rounds)) == 6
    assert arrival_times_s(Trace.evenly([0, 2]), 0, 2) == pytest.approx([1.25, 1.75])


def test_a_load_that_no_board_could_be_offered_is_refused():
    with pytest.raises(PlacerdError, match="--load-peak"):
        arrival_times_s(Trace.constant(1e9), 0, 15)
