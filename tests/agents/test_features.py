import numpy as np
import pytest
from hypothesis import given
from hypothesis import strategies as st

from placerd.agents.features import FEATURE_COUNT, FeatureReader
from placerd.agents.history import History
from placerd.core.observation import Goal, Traffic
from placerd.core.plan import Pin
from placerd.core.planner import Planner
from tests.support.observations import TOP_KHZ, VM, make_node, make_observation, random_profile

NODES = (
    make_node(),
    make_node(temperature_c=90.0, throttled=("throttled",)),
    make_node(spec=VM, temperature_c=None, slowness=0.01),
    make_node(memory_budget_bytes=0),
)


def read(observation):
    planner = Planner()
    planner.observe(observation)
    return FeatureReader().read(observation, planner)


@given(
    nodes=st.lists(st.sampled_from(NODES), min_size=1, max_size=8),
    mbps=st.sampled_from([0.0, 0.5, 10.0, 10_000.0]),
    block_count=st.integers(1, 30),
    objective=st.sampled_from(["throughput", "latency", "energy"]),
)
def test_any_cluster_and_model_gives_rows_of_small_numbers(nodes, mbps, block_count, objective):
    profile, goal = random_profile(0, block_count), Goal(objective=objective)

    situation = read(make_observation(nodes, mbps=mbps, profile=profile, goal=goal))

    assert situation.rows.shape == (len(situation.candidates), FEATURE_COUNT)
    assert np.abs(situation.rows).max() <= 20
    assert situation.rows[0, 0] == 0 == situation.rows[:, 0].max()


def test_no_two_candidates_look_alike():
    rows = read(make_observation()).rows

    assert len(np.unique(rows, axis=0)) == len(rows) > 3


def test_a_window_counts_by_its_frames():
    expected = read(make_observation()).candidates[0].prediction
    history = History()
    for frames, slowdown in ((200, 1), (1, 5)):
        latency_s = frames * slowdown * expected.latency_ms / 1000
        traffic = Traffic(window_s=1, delivered_frames=frames, latency_s=latency_s)
        history.add(make_observation(traffic=traffic), expected, regret=0)

    assert history.latency_surprise.value == pytest.approx(0, abs=0.01)


def test_under_firmware_throttling_one_level_lower_is_on_offer_unless_the_clock_is_pinned():
    sagging = make_node(khz=600_000, limit_khz=TOP_KHZ, throttled=("under_voltage",))

    def offered_khz(pin):
        candidates = read(make_observation([sagging], pin=pin)).candidates
        return {each.plan.clocks["a"]["policy0"] for each in candidates if each.plan.clocks}

    assert offered_khz(Pin()) == {TOP_KHZ, TOP_KHZ - 100_000}
    assert offered_khz(Pin(frequency_khz=TOP_KHZ)) == {TOP_KHZ}
