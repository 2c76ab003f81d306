import contextlib
import threading
import time
import types

import pytest

from placerd.support import periodic
from placerd.support.periodic import Cadence, Periodic
from tests.support.waiting import wait_for


@contextlib.contextmanager
def running(period_s, tick):
    loop = Periodic("test", period_s, tick)
    loop.start()
    try:
        yield loop
    finally:
        loop.stop()


def ticks_taking(durations_s, monkeypatch, *, then_period_s=1.0):
    """When ticks of these lengths start, with a period of 1 s and each sleep 0.01 s too long."""
    clock, starts_s = types.SimpleNamespace(now_s=0.0), []

    class Oversleeping(threading.Condition):
        def wait(self, timeout=None):
            clock.now_s += timeout + 0.01
            loop.period_s = then_period_s

    def tick(now_s):
        starts_s.append(now_s)
        clock.now_s += durations_s[len(starts_s) - 1]
        if len(starts_s) == len(durations_s):
            loop.stop()

    monkeypatch.setattr(periodic, "time", types.SimpleNamespace(monotonic=lambda: clock.now_s))
    threads = types.SimpleNamespace(**vars(threading) | {"Condition": Oversleeping})
    monkeypatch.setattr(periodic, "threading", threads)
    loop = Periodic("test", 1.0, tick)
    loop.start()
    wait_for(lambda: len(starts_s) == len(durations_s))
    loop.stop()
    return starts_s, loop.overruns


def test_ticks_do_not_drift(monkeypatch):
    starts_s, overruns = ticks_taking([0.3] * 100, monkeypatch)
    assert (starts_s[-1], overruns) == (pytest.approx(99.01), 0)


def test_a_stall_is_counted_and_not_made_up_for(monkeypatch):
    starts_s, overruns = ticks_taking([0, 3.5, 0, 0], monkeypatch)
    assert (starts_s, overruns) == (pytest.approx([0, 1.01, 5.01, 6.01]), 3)


def test_a_shorter_period_does_not_count_the_last_long_sleep_as_a_stall(monkeypatch):
    starts_s, overruns = ticks_taking([0, 0, 0], monkeypatch, then_period_s=0.1)
    assert (starts_s, overruns) == (pytest.approx([0, 1.01, 1.12]), 0)


def test_wake_a_new_period_and_stop_all_cut_a_long_sleep_short():
    ticks = []
    with running(3600, ticks.append) as loop:
        wait_for(lambda: len(ticks) == 1)
        loop.wake()
        wait_for(lambda: len(ticks) == 2)
        loop.period_s = 0.01
        wait_for(lambda: len(ticks) > 5)
        loop.period_s = 3600
    assert "test" not in [thread.name for thread in threading.enumerate()]


def test_a_failing_tick_is_logged_once_and_does_not_count_as_a_sign_of_life(caplog):
    attempts, healed = [], threading.Event()

    def tick(now_s):
        attempts.append(now_s)
        if not healed.is_set():
            raise RuntimeError("broken")

    with running(0.01, tick) as loop:
        wait_for(lambda: len(attempts) > 5)
        assert loop.last_tick_s <= attempts[0]
        healed_s = time.monotonic()
        healed.set()
        wait_for(lambda: loop.last_tick_s > healed_s)
    assert len(caplog.records) == 1


def beats(ticks_s, period_s):
    cadence = Cadence()
    return [tick_s for tick_s in ticks_s if cadence.is_due(tick_s, period_s)]


def test_extra_and_slightly_early_ticks_do_not_shift_the_beat():
    assert beats([0, 0.4, 0.999, 1.2, 2.001, 2.5, 3], 1) == [0, 0.999, 2.001, 3]


def test_a_stall_is_not_made_up_for():
    assert beats([0, 10, 10.1, 10.2, 11], 1) == [0, 10, 11]
