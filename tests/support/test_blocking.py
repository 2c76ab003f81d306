import threading

import pytest

from placerd.support.blocking import call_or_give_up
from tests.support.waiting import wait_for


def test_results_and_errors_come_back():
    assert call_or_give_up("a", lambda: 7) == 7
    with pytest.raises(ZeroDivisionError):
        call_or_give_up("a", lambda: 1 / 0)


def test_a_blocked_call_takes_one_thread_and_holds_up_no_other_key():
    released, calls = threading.Event(), []

    def blocked():
        calls.append(1)
        released.wait()

    def works_again():
        try:
            return call_or_give_up("hung", lambda: True)
        except TimeoutError:
            return False

    for _ in range(3):
        with pytest.raises(TimeoutError):
            call_or_give_up("hung", blocked)
    assert call_or_give_up("other", lambda: 7) == 7
    assert wait_for(lambda: calls) == [1]
    released.set()
    wait_for(works_again)
