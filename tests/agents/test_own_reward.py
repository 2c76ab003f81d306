import pytest

from placerd.agents.own_reward import load_reward
from placerd.core.errors import PlacerdError
from tests.support.observations import make_observation


@pytest.mark.parametrize(
    ("body", "cause"),
    [
        ("return 1 / 0", r"mine.py:reward, line 2: ZeroDivisionError"),
        ("return float('nan')", "must return a finite number, not nan"),
        ("pass", "must return a finite number, not None"),
    ],
)
def test_a_reward_that_gives_no_number_is_an_error_that_names_it(tmp_path, body, cause):
    (tmp_path / "mine.py").write_text(f"def reward(observation):\n    {body}\n")
    with pytest.raises(PlacerdError, match=cause):
        load_reward(f"{tmp_path}/mine.py:reward")(make_observation())


def test_a_reward_is_named_with_its_file_and_its_function():
    with pytest.raises(PlacerdError, match=r"file\.py:function"):
        load_reward("mine.py")
