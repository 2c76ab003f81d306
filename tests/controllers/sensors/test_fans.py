import shutil

import pytest

from placerd.controllers.sensors.fans import Fans
from placerd.core.board import ClockRequest, Fan
from tests.support.boards import codes, make_board, open_board, put, set_temperature, tick

FAN = "sys/class/hwmon/hwmon2"


@pytest.fixture
def root(tmp_path):
    return make_board("pi5", tmp_path / "root")


def show(root, pwm, rpm):
    put(root, f"{FAN}/pwm1", pwm)
    put(root, f"{FAN}/fan1_input", rpm)


def stopped_after(root, *spells):
    """Each spell is a PWM value, a speed and the seconds for which they last."""
    fans, now_s = Fans(root), 0
    for pwm, rpm, seconds in spells:
        show(root, pwm, rpm)
        for _ in range(seconds):
            fans.read(now_s := now_s + 1)
    return [problem.code for problem in fans.problems] == ["fan_stopped"]


def test_a_pi_5s_fan_is_read(root):
    show(root, 125, 5400)
    with open_board(root) as board:
        assert board.sense(0).fans == (Fan(name="fan1", rpm=5400, duty_ratio=0.49),)


@pytest.mark.parametrize(
    ("spells", "stopped"),
    [
        pytest.param([(0, 0, 60)], False, id="at rest on a cool board"),
        pytest.param([(0, 0, 9), (75, 0, 3), (75, 2800, 1), (75, 0, 3)], False, id="starting"),
        pytest.param([(75, 0, 3), (0, 0, 9), (75, 0, 3)], False, id="short calls"),
        pytest.param([(30, 0, 60)], False, id="driven too weakly to start"),
        pytest.param([(250, "", 60)], False, id="speed unknown"),
        pytest.param([(75, 2800, 3), (75, 0, 6)], True, id="jammed"),
        pytest.param([(250, 0, 6), (0, 0, 60)], True, id="jammed, and the board has cooled"),
        pytest.param([(250, 0, 6), (250, 8000, 1)], False, id="mended"),
    ],
)
def test_a_fan_has_stopped_if_it_stands_still_while_driven(root, spells, stopped):
    assert stopped_after(root, *spells) == stopped


@pytest.mark.parametrize("text", ["", "-1", "N/A", "\xff", "9" * 400])
def test_nonsense_is_no_reading(root, text):
    show(root, 75, text)
    assert Fans(root).read(0) == (Fan(name="fan1", rpm=None, duty_ratio=0.294),)
    show(root, text, text)
    assert Fans(root).read(0) == ()


def test_a_pcs_empty_fan_header_is_not_a_fan(root):
    put(root, f"{FAN}/name", "nct6775")
    assert not stopped_after(root, (255, 0, 10))


def test_a_driver_that_loads_late_is_found(root, tmp_path):
    shutil.move(root / FAN, tmp_path / "later")
    fans = Fans(root)
    assert fans.read(0) == ()
    shutil.move(tmp_path / "later", root / "sys/class/hwmon/hwmon7")
    assert [fan.rpm for fan in fans.read(30)] == [0]


def test_a_hot_board_reports_its_stopped_fan_and_leaves_it_to_the_kernel(root):
    def written_ns():
        folders = (root / FAN, root / "sys/class/thermal")
        return {path: path.stat().st_mtime_ns for each in folders for path in each.rglob("*")}

    show(root, 250, 0)
    set_temperature(root, 79)
    before = written_ns()
    with open_board(root) as board:
        for now_s in range(10):
            tick(board, now_s, ClockRequest(clocks={}, busy=True))
        assert "fan_stopped" in codes(board)
    assert written_ns() == before
