import pytest
from msgspec.structs import astuple

from placerd.pipeline.engines import paired_session, setups
from placerd.pipeline.engines.memory import RESERVE_BYTES
from placerd.pipeline.engines.run_size import RunSize
from placerd.pipeline.protocol.engine_setup import EngineSettings
from tests.support import models

AZURE = "AzureExecutionProvider"  # The only other one in the CPU build.


@pytest.fixture(scope="module")
def graph(tmp_path_factory):
    return models.open_graph(models.tiny_cnn(tmp_path_factory.mktemp("model") / "cnn.onnx"))


@pytest.fixture(autouse=True)
def _four_cores(monkeypatch):
    monkeypatch.setattr(setups, "core_count", lambda: 4)


def division(setup):
    return setup.parallel_frames, setup.threads, setup.lone_threads


def raced(graph, **settings):
    settings = EngineSettings(**settings)
    return setups.contenders(settings, graph, setups.usual_setup(settings, graph))


@pytest.mark.parametrize(
    ("settings", "expected"),
    [
        ({}, (4, 1, 4)),
        ({"threads": 3}, (1, 3, 3)),
        ({"parallel_frames": 2}, (2, 2, 4)),
        ({"parallel_frames": 8}, (8, 1, 4)),
        ({"parallel_frames": 3, "threads": 1}, (3, 1, 1)),
        ({"parallel_frames": 2, "threads": 2}, (2, 2, 4)),
        ({"providers": (AZURE,)}, (1, 4, 4)),
    ],
)
def test_the_config_decides_what_it_names_and_the_cores_the_rest(graph, settings, expected):
    assert division(setups.usual_setup(EngineSettings(**settings), graph)) == expected


@pytest.mark.parametrize(("free_runs", "expected"), [(0, (1, 4, 4)), (3, (2, 2, 4))])
def test_a_board_that_is_short_of_memory_has_fewer_slots(graph, monkeypatch, free_runs, expected):
    run_bytes = RunSize(graph, (0, 4)).usual_peak_bytes
    left_bytes = RESERVE_BYTES + graph.memory_bytes((0, 4)) + free_runs * run_bytes
    monkeypatch.setattr(setups, "available_bytes", lambda: left_bytes)
    assert division(setups.usual_setup(EngineSettings(), graph)) == expected
    assert max(setup.parallel_frames for setup in raced(graph)) == expected[0]


def test_by_default_both_engines_race_in_exact_precision(graph):
    assert list(map(astuple, raced(graph))) == [
        ("openvino", "exact", 4, 1, 4),
        ("openvino", "exact", 2, 2, 4),
        ("openvino", "exact", 1, 4, 4),
        ("onnxruntime", "exact", 4, 1, 2),
        ("onnxruntime", "exact", 4, 1, 1),
        ("onnxruntime", "exact", 1, 4, 4),
    ]


def test_a_large_model_is_never_compiled_twice(graph, monkeypatch):
    monkeypatch.setattr(paired_session, "MAX_MODEL_BYTES", len(graph.package.file.content) - 1)
    assert list(map(division, raced(graph, engine="openvino"))) == [(4, 1, 1), (2, 2, 2), (1, 4, 4)]
    assert raced(graph, engine="openvino", parallel_frames=2) == []


@pytest.mark.parametrize(
    "settings",
    [{"engine": "onnxruntime"}, {"engine": "openvino"}, {"parallel_frames": 2}],
    ids=str,
)
def test_what_the_config_fixes_is_the_same_in_every_contender(graph, settings):
    ((name, value),) = settings.items()
    assert {getattr(setup, name) for setup in raced(graph, **settings)} == {value}


@pytest.mark.parametrize(
    "settings",
    [
        {"threads": 1},
        {"threads": 2, "parallel_frames": 2},
        {"providers": (AZURE,)},
        {"engine": "openvino", "parallel_frames": 1},
    ],
    ids=str,
)
def test_there_is_no_race_if_nothing_is_left_open(graph, settings):
    assert raced(graph, **settings) == []


def test_one_core_without_openvino_has_nothing_to_race(graph, monkeypatch):
    monkeypatch.setattr(setups, "core_count", lambda: 1)
    monkeypatch.setattr(setups, "openvino_version", lambda: None)
    assert raced(graph) == []


def test_half_precision_races_before_exact_if_it_is_asked_for(graph):
    contenders = raced(graph, engine="openvino", parallel_frames=1, compute_precision="float16")
    assert [setup.compute_precision for setup in contenders] == ["float16", "exact"]
