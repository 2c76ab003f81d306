import gymnasium
import pytest
from gymnasium.utils.env_checker import check_env

from placerd.core.errors import PlacerdError
from placerd.simulation.placement_env import Device, PlacementEnv
from placerd.simulation.tables import read_table
from tests.support.observations import MB, make_profile
from tests.support.split_tables import true_fps, write_table


@pytest.fixture
def table(tmp_path):
    return read_table(str(write_table(tmp_path / "t.csv", bandwidths=(5, 900))))["net"]


def play(env, actions, mbps):
    env.reset(options={"bandwidth_mbps": mbps})
    *earlier, (_, reward, terminated, _, info) = map(env.step, actions)
    assert terminated
    assert not any(step[1] or step[2] for step in earlier)
    return reward, info


def test_both_kinds_pass_gymnasiums_checks(table):
    check_env(PlacementEnv(table), skip_render_check=True)
    check_env(PlacementEnv(make_profile(), devices=[Device()] * 3), skip_render_check=True)


def test_the_reward_is_the_speed_up_at_the_episodes_bandwidth():
    env = PlacementEnv(make_profile())
    assert play(env, (0, 0, 0, 0), 1)[0] == pytest.approx(1)
    assert play(env, (0, 0, 1, 1), 1000)[0] > 1.8
    assert play(env, (0, 0, 1, 1), 1)[0] < 0.1


def test_a_tables_reward_is_what_was_measured(table):
    _, info = play(PlacementEnv(table), (0, 0, 0, 1, 1), 5)
    assert info["fps"] == pytest.approx(true_fps(3, 5), abs=1e-5)


def test_bandwidths_are_drawn_by_the_seed(table):
    env = PlacementEnv(table)
    drawn = [env.reset(seed=seed)[1]["bandwidth_mbps"] for seed in (*range(10), 0)]
    assert set(drawn) == {5, 900}
    assert drawn[0] == drawn[-1]


def test_the_mask_forbids_going_back_overfilling_and_dead_ends():
    env = PlacementEnv(make_profile(), devices=[Device(memory_bytes=20 * MB)] * 3)
    masks = [env.reset()[1]["action_mask"].tolist()]
    masks += [env.step(action)[4]["action_mask"].tolist() for action in (1, 1)]
    assert masks == [[True, True, False], [False, True, False], [False, False, True]]
    assert env.step(0)[1:3] == (0.0, True)


def test_a_model_that_cannot_fit_is_refused():
    with pytest.raises(PlacerdError, match="does not fit"):
        PlacementEnv(make_profile(), devices=[Device(memory_bytes=15 * MB)] * 2)


def test_it_can_be_made_by_name(table):
    env = gymnasium.make("placerd/Placement-v0", source=table, render_mode=None)
    assert env.reset(seed=0)[1]["action_mask"].tolist() == [True, False]


def test_a_step_needs_a_running_episode_and_a_device_that_exists():
    env = PlacementEnv(make_profile())
    env.reset()
    with pytest.raises(gymnasium.error.InvalidAction):
        env.step(-1)
    play(env, (1, 0), 10)
    with pytest.raises(gymnasium.error.ResetNeeded):
        env.step(1)


@pytest.mark.parametrize(
    ("mistake", "message"),
    [
        (lambda: PlacementEnv("model.onnx"), "must be a ModelProfile"),
        (lambda: Device(speed=0), "speed"),
        (lambda: PlacementEnv(make_profile(), bandwidth_range_mbps=(10, 1)), "lowest, highest"),
        (lambda: PlacementEnv(make_profile()).reset(options={"bandwidth_mbps": 0}), "above zero"),
    ],
)
def test_a_mistake_is_named(mistake, message):
    with pytest.raises(PlacerdError, match=message):
        mistake()


def test_a_tables_bandwidths_are_drawn_from_the_range(table):
    env = PlacementEnv(table, bandwidth_range_mbps=(1, 10))
    assert {env.reset(seed=seed)[1]["bandwidth_mbps"] for seed in range(10)} == {5}
    with pytest.raises(PlacerdError, match="none of the table's bandwidths"):
        PlacementEnv(table, bandwidth_range_mbps=(10, 20))
