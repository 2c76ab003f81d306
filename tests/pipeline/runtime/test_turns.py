from collections import Counter

import pytest

from placerd.pipeline.runtime.turns import Account, FairQueue


class Board:
    """One thread, a clock that only jobs move, and models that always have two jobs waiting."""

    def __init__(self):
        self.now_s = 0.0
        self.queue = FairQueue(lambda: self.now_s)

    def add(self, job_s):
        account = Account()
        for _ in range(2):
            self.queue.put((account, job_s), account)
        return account

    def run(self, duration_s):
        """Returns the time that each account got."""
        used_s, end_s = Counter(), self.now_s + duration_s

        def serve(job, _):
            account, job_s = job
            self.now_s += job_s
            used_s[account] += job_s
            self.queue.put(job, account)

        while self.now_s < end_s:
            self.queue.serve_next(serve)
        return used_s


def test_a_quick_model_and_a_slow_one_get_equal_time():
    board = Board()
    quick, slow = board.add(0.002), board.add(0.1)
    used_s = board.run(10)
    assert used_s[quick] == pytest.approx(used_s[slow], abs=0.11)


def test_a_model_that_wakes_gets_the_next_turn_and_has_saved_nothing_up():
    board = Board()
    busy = board.add(0.01)
    board.run(100)
    woken = board.add(0.01)
    assert list(board.run(0.001)) == [woken]
    used_s = board.run(1)
    assert used_s[woken] == pytest.approx(used_s[busy], abs=0.021)


def test_the_jobs_of_one_model_keep_their_order():
    queue, account, served = FairQueue(), Account(), []
    for number in range(5):
        queue.put(number, account)
    for _ in range(5):
        queue.serve_next(lambda job, _: served.append(job))
    assert served == list(range(5))
