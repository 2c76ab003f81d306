import asyncio
import threading
from pathlib import Path

import numpy as np
import pytest

from placerd.core.plan import Route, Stage
from placerd.pipeline.engines import stages
from placerd.pipeline.engines.memory import RESERVE_BYTES
from placerd.pipeline.link.peer_links import PeerLinks
from placerd.pipeline.profiling.profiler import profile_model
from placerd.pipeline.protocol.description import Preprocessing
from placerd.pipeline.protocol.link_messages import FrameTimings
from placerd.pipeline.protocol.messages import ModelOrders, ModelSettings, Orders, WorkerSettings
from placerd.pipeline.protocol.wire_arrays import PICTURE
from placerd.pipeline.runtime import loaded_model
from placerd.pipeline.runtime.context import WorkerContext
from placerd.pipeline.runtime.frame_tensors import FrameTensors
from placerd.pipeline.runtime.loaded_model import LoadedModel
from placerd.pipeline.worker import router
from placerd.pipeline.worker.tuner import Tuner
from tests.support.models import random_frame, tiny_cnn

OLD, NEW, WHOLE = (0, 3), (1, 4), (0, 4)


def make_engine(folder: Path, orders, **options):
    settings = WorkerSettings(node="node", state_dir=str(folder), threads=1, **options)
    links = PeerLinks(settings, on_change=print, on_payload=print)
    context = WorkerContext(settings, links, emit=lambda _event: None, report_soon=lambda: None)
    graph = context.store.open(context.store.add(tiny_cnn(folder / "tiny.onnx")))
    context.orders = orders(graph)
    return LoadedModel(graph, Preprocessing(), context, tuner=Tuner(context, graph, settings))


async def ready_after_wanting(made, *spans):
    made.want(spans)
    await asyncio.gather(*asyncio.all_tasks() - {asyncio.current_task()})
    return set(made.status.ready_spans)


@pytest.mark.parametrize(("stages_that_fit", "ready"), [(9, {OLD, NEW}), (1.1, {NEW})])
def test_an_old_stage_gives_way_to_a_new_one_only_if_memory_is_short(
    tmp_path, monkeypatch, stages_that_fit, ready
):
    async def scenario():
        made = make_engine(tmp_path, lambda _graph: Orders())
        total_bytes = RESERVE_BYTES + stages_that_fit * made.graph.memory_bytes(WHOLE)
        for module in (loaded_model, stages):
            monkeypatch.setattr(
                module, "available_bytes", lambda: total_bytes - made.status.session_bytes
            )
        assert await ready_after_wanting(made, OLD) == {OLD}
        assert await ready_after_wanting(made, NEW) == ready
        assert made.is_ready(OLD) == (OLD in ready)

    asyncio.run(scenario())


def test_a_queued_frame_does_not_rebuild_a_stage_that_was_dropped_to_make_room(tmp_path):
    async def scenario():
        made = make_engine(tmp_path, lambda _graph: Orders(), session_cache_bytes=0)
        await ready_after_wanting(made, OLD)
        step = made.reserve(Stage("node", *OLD))
        assert await ready_after_wanting(made, NEW) == {NEW}
        assert step(FrameTensors(random_frame(0), FrameTimings())).tensors
        assert made.status.ready_spans == (NEW,)

    asyncio.run(scenario())


def test_the_whole_model_is_no_fallback_if_it_does_not_fit_beside_the_planned_stage(
    tmp_path, monkeypatch
):
    async def scenario():
        made = make_engine(tmp_path, lambda _graph: Orders())
        await ready_after_wanting(made, OLD)
        for module in (loaded_model, router):
            monkeypatch.setattr(
                module, "available_bytes", lambda: made.graph.memory_bytes(WHOLE) - 1
            )
        orders = ModelOrders(
            settings=ModelSettings(path=""), routes=(Route.cut("node", "b", 3, 4),)
        )
        routes = router.Router(made._context, made, profile_model(made.graph), orders)
        assert routes.open_lanes() == []
        assert "does not fit" in routes.home_obstacle()

    asyncio.run(scenario())


def test_two_models_do_not_both_count_on_the_same_free_memory(tmp_path, monkeypatch):
    async def scenario():
        first = make_engine(tmp_path, lambda _graph: Orders())
        context, graph, profile = first._context, first.graph, profile_model(first.graph)
        tuner = Tuner(context, graph, context.settings)
        second = LoadedModel(graph, Preprocessing(), context, tuner=tuner)
        for module in (loaded_model, router):
            monkeypatch.setattr(module, "available_bytes", lambda: 1.5 * graph.memory_bytes(WHOLE))
        orders = ModelOrders(settings=ModelSettings(path=""))
        routers = [router.Router(context, model, profile, orders) for model in (first, second)]
        for each in routers:
            each.open_lanes()
        assert routers[0].home_obstacle() is None
        assert "does not fit" in routers[1].home_obstacle()

    asyncio.run(scenario())


def test_a_banned_stage_is_not_built_and_an_impossible_one_is_reported(tmp_path):
    async def scenario():
        made = make_engine(tmp_path, lambda graph: Orders(banned={graph.model_id: (OLD,)}))
        assert await ready_after_wanting(made, OLD, (2, 99), NEW) == {NEW}
        assert made.status.failed_spans == ((2, 99),)
        assert "killing the worker" in made.obstacle(OLD)

    asyncio.run(scenario())


@pytest.mark.parametrize("is_suspect", [True, False])
def test_a_stage_that_may_have_killed_a_worker_is_built_while_no_frame_runs(tmp_path, is_suspect):
    async def scenario():
        made = make_engine(
            tmp_path, lambda graph: Orders(suspects={graph.model_id: (NEW,) * is_suspect})
        )
        frame_ends = threading.Event()
        made._context.compute.run(frame_ends.wait, lambda _: None)
        made.want([NEW])
        await asyncio.sleep(0)
        await made._context.load(lambda: None)  # Behind the build, if that has begun.
        assert made.is_ready(NEW) != is_suspect
        frame_ends.set()
        assert await ready_after_wanting(made, NEW) == {NEW}
        await made._context.compute.drained()

    asyncio.run(scenario())


@pytest.mark.parametrize(("antialias", "sent"), [(True, PICTURE), (False, "input")])
def test_a_setting_that_an_old_peer_ignores_is_applied_before_sending(tmp_path, antialias, sent):
    async def scenario():
        plain = make_engine(tmp_path, lambda _graph: Orders())
        made = LoadedModel(
            plain.graph, Preprocessing(antialias=antialias), plain._context, tuner=plain._tuner
        )
        frame = FrameTensors({PICTURE: np.zeros((48, 64, 3), np.uint8)}, FrameTimings())
        assert made.prepare_for_old_peer(frame).tensors.keys() == {sent}

    asyncio.run(scenario())
