import asyncio
from types import SimpleNamespace

import pytest

from placerd.core.errors import PlacerdError
from placerd.daemon.children.worker_handle import WorkerHandle
from placerd.pipeline.engines.run_watch import Run
from placerd.pipeline.link.peer_links import PeerLinks
from placerd.pipeline.model.errors import ModelError
from placerd.pipeline.profiling import profiler
from placerd.pipeline.protocol.description import Preprocessing
from placerd.pipeline.protocol.link_messages import ModelOffer
from placerd.pipeline.protocol.messages import Orders, RunStuck, WorkerSettings
from placerd.pipeline.runtime.context import WorkerContext
from placerd.pipeline.worker.guest import Guest
from placerd.pipeline.worker.worker import Worker
from tests.support.models import tiny_cnn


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


async def load_guest(context, file):
    """Its status once it is loaded or has failed."""
    offer = ModelOffer(context.store.add(file), 1, {}, Preprocessing())
    guest = Guest(context, "head", offer, downloading=asyncio.Lock())
    async with asyncio.timeout(60):
        while not (guest.model or guest.status.error):
            await asyncio.sleep(0.01)
    status = guest.status
    guest.close()
    return status


def context_for(settings):
    links = PeerLinks(settings, on_change=print, on_payload=print)
    return WorkerContext(settings, links, emit=print, report_soon=lambda: None)


@pytest.mark.parametrize(("reserved_bytes", "fits"), [(None, True), (1, True), (1 << 50, False)])
def test_timing_leaves_the_memory_kept_for_the_own_models(tmp_path, reserved_bytes, fits):
    async def scenario():
        context = context_for(WorkerSettings(node="node", state_dir=str(tmp_path), threads=1))
        context.orders = Orders(reserved_bytes=reserved_bytes)
        return await load_guest(context, tiny_cnn(tmp_path / "a.onnx", layers=1))

    status = asyncio.run(scenario())
    assert (status.timing is not None, "fits in memory" in str(status.error)) == (fits, not fits)


def test_a_timing_that_hung_keeps_out_the_guest_but_no_own_model(tmp_path, monkeypatch):
    file = tiny_cnn(tmp_path / "a.onnx", layers=1)
    settings = WorkerSettings(node="node", state_dir=str(tmp_path), threads=1)
    control = WorkerHandle(settings, wake=lambda: None)

    def send(event):
        if isinstance(event, RunStuck):
            control._collect(event)
            raise ModelError("the worker would exit here")

    async def scenario():
        loop, worker = asyncio.get_running_loop(), Worker(settings, SimpleNamespace(send=send))

        async def exit_to_end(run):
            with pytest.raises(ModelError) as caught:
                await worker._exit_to_end(run)
            return caught.value

        def hang(graph, *, watch, **_):
            with Run(watch, usual_s=0, model_id=graph.model_id, is_frame=False) as run:
                run.reason = "it never ended"
                raise asyncio.run_coroutine_threadsafe(exit_to_end(run), loop).result()

        with monkeypatch.context() as patch:
            patch.setattr(profiler, "time_sample", hang)
            await load_guest(worker._context, file)
        successor = context_for(control.child.settings)
        status = await load_guest(successor, file)
        assert status.error == "cannot time the model: it never ended"
        successor.check_timeable(status.model_id)

    asyncio.run(scenario())
