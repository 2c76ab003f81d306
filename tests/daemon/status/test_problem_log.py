from placerd.core.problem import Problem
from placerd.daemon.status.problem_log import QUIET_S, ProblemLog


def short_of_memory(node, free_mb):
    return Problem(code="pin_suspended", message=f"{node} has only {free_mb} MB.")


def test_a_problem_is_logged_once_although_its_figure_moves(caplog):
    problems = ProblemLog()
    for second in range(2 * int(QUIET_S)):
        problems.note([short_of_memory("pi1", second), short_of_memory("pi2", second)], second)
    assert len(caplog.records) == 2


def test_a_problem_that_returns_after_a_long_time_is_logged_again(caplog):
    problems = ProblemLog()
    for now_s in (0, 1, QUIET_S + 2):
        problems.note([short_of_memory("pi1", 5)], now_s)
    assert len(caplog.records) == 2
