"""A queue's `serve` may serve the next job itself, which stands in for a second thread."""

import pytest

from placerd.pipeline.runtime.turns import CROWDED_AFTER_S, OWN_WORK_EXPECTED_S, Account, FairQueue


class Board:
    def __init__(self):
        self.now_s, self.served = 0.0, []
        self.queue = FairQueue(lambda: self.now_s)
        self.own, self.guest = Account(), Account(is_guest=True)

    def serve(self, *, takes_s=0.01, meanwhile=lambda: None):
        def run(job, _):
            self.served.append(job)
            meanwhile()
            self.now_s += takes_s

        self.queue.serve_next(run)


@pytest.fixture
def board():
    return Board()


def test_own_jobs_go_first_however_much_time_they_have_had(board):
    board.queue.put("guest", board.guest)
    for _ in range(3):
        board.queue.put("own", board.own)
    for _ in range(4):
        board.serve(takes_s=1)
    assert board.served == ["own", "own", "own", "guest"]


def test_guests_get_equal_time(board):
    slow = Account(is_guest=True)
    for _ in range(8):
        board.queue.put("quick", board.guest)
        board.queue.put("slow", slow)

    def run(job, _):
        board.served.append(job)
        board.now_s += 3 if job == "slow" else 1

    for _ in range(8):
        board.queue.serve_next(run)
    assert board.served.count("quick") == 6


@pytest.mark.parametrize(("slots", "beside"), [(1, []), (2, ["guest"])])
def test_a_guest_starts_beside_an_own_job_only_in_a_free_slot(board, slots, beside):
    board.own.slots = board.guest.slots = slots
    board.queue.put("own", board.own)
    board.queue.put("guest", board.guest)
    board.serve(meanwhile=board.serve)
    assert board.served == ["own", *beside]
    if not beside:
        board.serve()
        assert board.served == ["own", "guest"]


@pytest.mark.parametrize(("idle_s", "at_once"), [(1, 1), (OWN_WORK_EXPECTED_S + 1, 2)])
def test_guests_get_the_spare_thread_only_of_a_board_that_has_been_idle(board, idle_s, at_once):
    board.queue.put("own", board.own)
    board.serve()
    board.now_s += idle_s
    for _ in range(2):
        board.queue.put("guest", board.guest)
    board.serve(meanwhile=board.serve)
    assert board.served.count("guest") == at_once


def test_a_backlog_crowds_guests_out_until_it_is_gone(board):
    board.queue.put("guest", board.guest)
    for _ in range(5):
        board.queue.put("own", board.own)
    board.serve(takes_s=CROWDED_AFTER_S / 2)
    assert not board.queue.crowds_out(board.guest)
    for _ in range(3):
        board.serve(takes_s=CROWDED_AFTER_S / 2)
    assert board.queue.crowds_out(board.guest)
    assert board.queue.withdraw(board.guest) == ["guest"]
    board.serve()
    board.serve()
    assert (board.served, board.queue.crowds_out(board.guest)) == (["own"] * 5, False)
