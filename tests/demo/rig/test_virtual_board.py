import subprocess
import sys
import time

import psutil
import pytest

from placerd.controllers.sensors.fans import Fans
from placerd.demo.rig.virtual_board import POLICY, THROTTLED, ZONE, VirtualPi
from tests.support.waiting import wait_for


@pytest.fixture
def board(tmp_path):
    return VirtualPi(tmp_path, time_constant_s=0.5)


@pytest.fixture
def worker():
    with subprocess.Popen([sys.executable, "-c", "while True: pass"]) as process:
        yield psutil.Process(process.pid)
        process.kill()


def set_limit(board, text):
    (board.root / POLICY / "scaling_max_freq").write_text(text)


def sensor_c(board):
    return int((board.root / ZONE / "temp").read_text()) / 1000


def settle(board, load_ratio):
    for _ in range(80):
        board.step(0.05, load_ratio)
    return sensor_c(board)


def is_stopped(process):
    return process.status() == psutil.STATUS_STOPPED


def test_without_its_fan_only_a_low_clock_keeps_it_under_75(board):
    assert settle(board, 0) < 45 < settle(board, 1) < 65
    board.fan_on = False
    assert settle(board, 1) > 78
    set_limit(board, "800000")
    assert 70 < settle(board, 1) < 75


def test_the_firmware_throttles_unseen_by_cpufreq(board):
    board.fan_on = False
    assert 80 < settle(board, 1) < 85
    assert board.clock_khz < 1_500_000
    assert (board.root / POLICY / "scaling_cur_freq").read_text() == "1500000\n"
    assert (board.root / THROTTLED).read_text() == "2\n"


def test_a_limit_rounds_down_and_outlasts_a_half_done_write(board):
    for text in ("1050000\n", ""):
        set_limit(board, text)
        board.step(0.1, 0)
        assert board.clock_khz == 1_000_000


def test_proc_stat_holds_the_boards_own_load(board):
    board.step(10, 0.25)
    user, _, _, idle = map(int, (board.root / "proc/stat").read_text().split()[1:5])
    assert user / (user + idle) == 0.25


def test_it_heats_with_a_busy_worker_and_cools_when_that_dies(board, worker):
    with board:
        board.attach(worker.pid)
        wait_for(lambda: sensor_c(board) > 55, what="the board to heat")
        worker.kill()
        wait_for(lambda: sensor_c(board) < 42, what="the board to cool")


def test_a_lower_clock_takes_cpu_time_away_and_the_load_stays_full(board, worker):
    set_limit(board, "600000")
    with board:
        board.attach(worker.pid)
        wait_for(lambda: is_stopped(worker))
        started_s, cpu_before_s = time.monotonic(), worker.cpu_times().user
        wait_for(lambda: worker.cpu_times().user > cpu_before_s + 0.6)
        assert 0.6 / (time.monotonic() - started_s) < 0.5
        wait_for(lambda: board.load_ratio > 0.9)


def test_a_worker_is_never_left_stopped(board, worker):
    set_limit(board, "600000")
    with board:
        board.attach(worker.pid)
        wait_for(lambda: is_stopped(worker))
    assert not is_stopped(worker)


def test_a_daemon_can_see_its_fan_stop(board):
    fans = Fans(board.root)
    assert fans.read(0)[0].rpm > 0
    board.fan_on = False
    board.step(0.05, 0)
    assert [fans.read(now_s)[0].stopped for now_s in (1, 6)] == [False, True]
