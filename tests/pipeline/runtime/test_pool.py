import asyncio
import threading
import time

import pytest

from placerd.pipeline.runtime.pool import SharedClock, Stopwatch, ThreadPool


def test_a_moment_is_divided_between_the_frames_that_share_it(monkeypatch):
    times_s = iter([0.0, 2.0, 6.0, 7.0])
    monkeypatch.setattr(time, "perf_counter", lambda: next(times_s))
    clock = SharedClock()
    long, short = Stopwatch(clock), Stopwatch(clock)
    with long, short:
        pass
    assert (long.wall_s, short.wall_s) == pytest.approx((7, 4))
    assert (long.share_s, short.share_s) == pytest.approx((5, 2))


def test_a_pause_waits_for_every_thread_and_holds_back_later_work():
    async def story():
        pool, ended = ThreadPool("compute"), []
        pool.grow_to(2)
        together = threading.Barrier(2)
        for name in "ab":
            pool.run(lambda: together.wait(30), lambda _, name=name: ended.append(name))
        async with pool.paused():
            assert sorted(ended) == ["a", "b"]
            pool.run(lambda: ended.append("c"), lambda _: None)
            await asyncio.to_thread(ended.append, "paused")
        await pool.drained()
        assert ended[2:] == ["paused", "c"]

    asyncio.run(story())
