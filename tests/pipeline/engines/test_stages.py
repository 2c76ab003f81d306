from concurrent.futures import ThreadPoolExecutor

import pytest

from placerd.pipeline.engines import stages
from placerd.pipeline.engines.memory import RESERVE_BYTES
from placerd.pipeline.engines.stages import StageCache, StageSession
from placerd.pipeline.model.errors import ModelError
from tests.support import models
from tests.support.models import Builder, floats, random_frame


@pytest.fixture(scope="module")
def graph(tmp_path_factory):
    return models.open_graph(models.tiny_cnn(tmp_path_factory.mktemp("model") / "cnn.onnx"))


def test_threads_that_want_one_stage_share_one_session(graph):
    cache = StageCache(graph)
    with ThreadPoolExecutor(4) as pool:
        assert len(set(pool.map(cache.get, [(0, 4)] * 8))) == 1


def test_kept_stages_stay_and_spare_ones_go_least_recently_used_first(graph):
    cache = StageCache(graph, spare_bytes=graph.memory_bytes((1, 3)))
    cache.keep([(0, 4), (0, 1), (1, 2), (2, 3)])
    for span in [(0, 4), (1, 2), (0, 1), (2, 3), (1, 2)]:
        cache.get(span)
    cache.keep([(0, 4)])
    assert cache.ready_spans == ((0, 4), (1, 2), (2, 3))
    assert 2 * cache.session_bytes == graph.memory_bytes((0, 4)) + graph.memory_bytes((1, 3))


def test_stages_that_no_plan_keeps_do_not_pile_up(graph):
    cache = StageCache(graph, spare_bytes=0)
    for end in (1, 2, 3):
        cache.get((0, end))
    assert cache.ready_spans == ((0, 3),)


def test_spare_stages_make_way_when_memory_is_short(graph, monkeypatch):
    cache = StageCache(graph, spare_bytes=1 << 30)
    cache.keep([(0, 1)])
    cache.get((0, 1))
    dropped = cache.get((0, 2))
    monkeypatch.setattr(stages, "available_bytes", lambda: 0)
    cache.get((0, 3))
    assert cache.ready_spans == ((0, 1), (0, 3))
    assert dropped.run(random_frame())


def test_spare_stages_go_when_something_else_takes_the_memory(graph, monkeypatch):
    cache = StageCache(graph, spare_bytes=1 << 30)
    cache.keep([(0, 1)])
    for span in [(0, 1), (1, 2), (2, 3)]:
        cache.get(span)
    left_bytes = RESERVE_BYTES + graph.memory_bytes((2, 3))
    monkeypatch.setattr(stages, "available_bytes", lambda: left_bytes)
    cache.trim()
    assert cache.ready_spans == ((0, 1), (2, 3))
    cache.trim(wanted_bytes=1)
    assert cache.ready_spans == ((0, 1),)


def test_a_missing_provider_is_reported_once_and_the_cpu_takes_over(graph, caplog):
    cache = StageCache(graph, providers=("ImaginaryExecutionProvider",))
    assert cache.get((1, 4)).run(cache.get((0, 1)).run(random_frame()))["output"].shape == (1, 10)
    assert caplog.text.count("cannot use ImaginaryExecutionProvider") == 1


@pytest.mark.parametrize("span", [(0, 5), (2, 2), (3, 1), (-1, 2)])
def test_blocks_that_do_not_exist_are_refused(graph, span):
    with pytest.raises(ModelError, match="in a model of 4 blocks"):
        StageCache(graph).get(span)


def test_wrong_tensors_fail_only_their_own_frame(graph):
    stage = StageSession(graph, (0, 4))
    with pytest.raises(ModelError, match="need the tensor 'input'"):
        stage.run({})
    with pytest.raises(ModelError, match="blocks 0:4 of cnn failed"):
        stage.run(random_frame(size=5))
    assert stage.run(random_frame())


def test_an_unknown_operator_is_named(tmp_path, capfd):
    b = Builder()
    b.Teleport("input", name="output")
    path = b.save(tmp_path / "model.onnx", [floats("input", [1])], [floats("output", [1])])
    with pytest.raises(ModelError, match="Teleport"):
        StageSession(models.open_graph(path), (0, 1))
    assert capfd.readouterr() == ("", "")
