import time

from placerd.core.board import ClockRequest
from placerd.daemon.guard_loop import GuardLoop
from tests.support.boards import limits_khz, make_board, open_board
from tests.support.waiting import wait_for


def test_a_level_that_is_asked_for_just_after_another_does_not_wait_for_the_next_tick(tmp_path):
    root = tmp_path / "root"
    root.mkdir()
    make_board("pi4b", root)
    with open_board(root) as board:
        guard = GuardLoop(
            board, period_s=3600, limit_c=75, now_s=time.monotonic(), on_tick=lambda _: None
        )
        guard.sleeper.start()
        try:
            for khz in (600_000, 1_400_000):
                request = ClockRequest(clocks={"policy0": khz}, busy=False)
                guard.post(request, 75, time.monotonic())
                wait_for(lambda khz=khz: limits_khz(root)["policy0"][1] == khz, timeout_s=20)
        finally:
            guard.sleeper.stop()
