"""Files of the board that never answer."""

import os
import threading

from placerd.controllers.board import Board
from tests.support.boards import limits_khz, make_board, set_temperature
from tests.support.cluster import problem_codes
from tests.support.waiting import wait_for

LOWEST = {"policy0": (600_000, 600_000)}
TEMPERATURE = "sys/class/thermal/thermal_zone0/temp"


def test_without_a_temperature_the_clock_falls_and_then_recovers(cluster):
    node = cluster.node("pi", mqtt={"host": None})
    node.wait_until()
    (node.root / "proc").mkdir(exist_ok=True)
    for name in (TEMPERATURE, "proc/stat", "proc/meminfo"):
        (node.root / name).unlink(missing_ok=True)
        os.mkfifo(node.root / name)
    status = node.wait_until(lambda status: status["guard"] == "no_temperature")
    assert status["temperature_c"] is None
    assert "no_temperature" in problem_codes(status)
    wait_for(lambda: limits_khz(node.root) == LOWEST)
    (node.root / TEMPERATURE).unlink()
    set_temperature(node.root, 41)
    node.wait_until(lambda status: status["temperature_c"] == 41 and not status["guard"])


def test_a_driver_that_hangs_does_not_hold_up_the_guard(tmp_path, monkeypatch):
    root, released, real_open = make_board("pi4b", tmp_path / "root"), threading.Event(), os.open

    def hanging_open(path, *arguments, **options):
        if str(path).endswith(("/temp", "scaling_cur_freq")):
            released.wait()
        return real_open(path, *arguments, **options)

    with Board(root=root, runtime_dir=tmp_path / "run") as board:
        board.guard(0, board.sense(0), 75)
        monkeypatch.setattr(os, "open", hanging_open)
        try:
            board.apply(3, None, board.guard(3, board.sense(3), 75))
            assert limits_khz(root) == LOWEST
        finally:
            released.set()
