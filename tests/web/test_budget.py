import asyncio

import pytest

from placerd.web import budget
from placerd.web.budget import Budget
from placerd.web.errors import NotNowError, TooSlowError


def test_bodies_share_the_limit_and_one_that_is_alone_may_pass_it():
    limits = Budget(100)
    with limits.admit() as first, limits.admit() as second:
        first.grow(60)
        second.grow(40)
        with pytest.raises(NotNowError, match="memory"):
            second.grow(1)
        first.hold_reply(500)
    with limits.admit() as alone:
        alone.grow(500)


@pytest.mark.parametrize("slow_after_s", [0, 1000])
def test_only_a_caller_that_has_stalled_loses_its_memory_to_another(monkeypatch, slow_after_s):
    monkeypatch.setattr(budget, "SLOW_AFTER_S", slow_after_s)
    limits, done = Budget(100), asyncio.Event()

    async def send_slowly():
        with limits.admit() as share:
            async with share.transferring():
                share.grow(90)
                await done.wait()

    async def send_quickly():
        try:
            with limits.admit() as share:
                share.grow(90)
                await asyncio.sleep(0.01)
        finally:
            done.set()

    async def both():
        return await asyncio.gather(send_slowly(), send_quickly(), return_exceptions=True)

    outcomes = [type(outcome) if outcome else None for outcome in asyncio.run(both())]
    assert outcomes == ([None, NotNowError] if slow_after_s else [TooSlowError, None])
