import asyncio
import threading
import time

import pytest

from placerd.pipeline.runtime import pool as pool_module
from placerd.pipeline.runtime.batching import BatchSize
from placerd.pipeline.runtime.pool import ThreadPool
from placerd.pipeline.runtime.turns import Account


@pytest.fixture
def size_after(monkeypatch):
    def size_after(starts_s, *, may_batch=True):
        size = BatchSize()
        for start_s in starts_s:
            monkeypatch.setattr(time, "monotonic", lambda start_s=start_s: start_s)
            size.note_start(may_batch=may_batch)
        return size.frames

    return size_after


@pytest.mark.parametrize(("fps", "frames"), [(15, 1), (65, 1), (85, 2), (205, 5), (5000, 8)])
def test_a_batch_holds_the_frames_of_25_ms(size_after, fps, frames):
    assert size_after(number / fps for number in range(100)) == frames


def test_there_is_no_batch_after_a_pause_or_where_latency_counts(size_after):
    flood_s = [number / 1000 for number in range(100)]
    assert size_after([*flood_s, 1.0]) == 1
    assert size_after(flood_s, may_batch=False) == 1


def queue_six(*, is_batched, on_outcome):
    """Job 2 hangs until it is let go. The first waits until all are queued."""
    pool, account = ThreadPool("compute"), Account()
    account.is_batched = is_batched
    queued, hangs, let_go = threading.Event(), threading.Event(), threading.Event()

    def work(number):
        assert queued.wait(30)
        if number == 2:
            hangs.set()
            assert let_go.wait(30)
        return number

    for number in range(6):
        pool.run(lambda number=number: work(number), on_outcome, account)
    queued.set()
    return pool, hangs, let_go


@pytest.mark.parametrize(("is_batched", "early"), [(True, []), (False, [0, 1])])
def test_outcomes_wait_for_each_other_until_the_queue_runs_low(monkeypatch, is_batched, early):
    async def story():
        outcomes = []
        pool, hangs, let_go = queue_six(is_batched=is_batched, on_outcome=outcomes.append)
        assert await asyncio.to_thread(hangs.wait, 30)
        await asyncio.sleep(0)  # That wait may have ended without a turn of the loop.
        assert outcomes == early
        let_go.set()
        await pool.drained()
        assert outcomes == list(range(6))

    monkeypatch.setattr(pool_module, "BATCH_S", 3600)
    asyncio.run(asyncio.wait_for(story(), 60))


def test_a_job_that_hangs_does_not_hold_back_earlier_outcomes():
    async def story():
        outcomes = asyncio.Queue()
        pool, _, let_go = queue_six(is_batched=True, on_outcome=outcomes.put_nowait)
        assert [await outcomes.get(), await outcomes.get()] == [0, 1]
        let_go.set()
        await pool.drained()

    asyncio.run(asyncio.wait_for(story(), 20))
