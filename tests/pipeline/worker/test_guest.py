import asyncio

from placerd.core.errors import PlacerdError
from placerd.pipeline.link.peer_links import PeerLinks
from placerd.pipeline.protocol.description import Preprocessing
from placerd.pipeline.protocol.link_messages import ModelOffer
from placerd.pipeline.protocol.messages import WorkerSettings
from placerd.pipeline.runtime.context import WorkerContext
from placerd.pipeline.worker.guest import Guest


def test_a_model_that_keeps_failing_is_fetched_ever_more_rarely(tmp_path, monkeypatch):
    delays_s = []

    async def fail(_guest):
        raise PlacerdError("it is damaged")

    async def sleep(delay_s):
        delays_s.append(delay_s)
        if len(delays_s) == 8:
            raise asyncio.CancelledError

    async def scenario():
        settings = WorkerSettings(node="node", state_dir=str(tmp_path), threads=1)
        links = PeerLinks(settings, on_change=print, on_payload=print)
        context = WorkerContext(settings, links, emit=print, report_soon=lambda: None)
        offer = ModelOffer("0" * 64, 1, {}, Preprocessing())
        Guest(context, "head", offer, downloading=asyncio.Lock())
        await asyncio.wait(asyncio.all_tasks() - {asyncio.current_task()})

    monkeypatch.setattr(Guest, "_load", fail)
    monkeypatch.setattr(asyncio, "sleep", sleep)
    asyncio.run(scenario())
    assert delays_s == [10, 20, 40, 80, 160, 320, 600, 600]
