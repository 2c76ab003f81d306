import contextlib
from concurrent.futures import ThreadPoolExecutor
from types import SimpleNamespace

import pytest

from placerd.pipeline.engines import paired_session, setups, stages
from placerd.pipeline.engines.paired_session import PairedSession
from placerd.pipeline.engines.stages import StageSession
from placerd.pipeline.protocol.engine_setup import EngineSettings, EngineSetup
from tests.support import models


def test_only_a_frame_that_finds_no_other_gets_the_lone_session():
    def lone(meanwhile, _):
        return ["lone", *meanwhile()]

    session = PairedSession(
        lone=SimpleNamespace(run=lone), side_by_side=SimpleNamespace(run=lambda *_: ["beside"])
    )
    assert session.run(lambda: session.run(list, None), None) == ["lone", "beside"]
    with contextlib.suppress(ZeroDivisionError):
        session.run(lambda: 1 / 0, None)
    assert session.run(list, None) == ["lone"]


@pytest.mark.parametrize(
    ("max_bytes", "free_bytes", "expected"),
    [(1 << 30, 1 << 30, [(1, 2), (2, 1)]), (0, 1 << 30, [(2, 2)]), (1 << 30, 0, [(2, 2)])],
    ids=["small", "large", "short of memory"],
)
def test_only_a_small_model_is_built_twice(tmp_path, monkeypatch, max_bytes, free_bytes, expected):
    def noted(model, package, setup, **options):
        built.append((setup.parallel_frames, setup.lone_threads))
        return plain(model, package, setup, **options)

    built, plain = [], stages.OnnxRuntimeSession
    path = models.tiny_cnn(tmp_path / "cnn.onnx")
    graph, whole = models.open_graph(path), models.whole_model(path)
    monkeypatch.setattr(stages, "OnnxRuntimeSession", noted)
    monkeypatch.setattr(paired_session, "MAX_MODEL_BYTES", max_bytes)
    monkeypatch.setattr(paired_session, "available_bytes", lambda: free_bytes)
    stage = StageSession(graph, (0, 4), EngineSetup(parallel_frames=2, lone_threads=2))
    assert built == expected
    frames = [models.random_frame(seed) for seed in range(40)]
    with ThreadPoolExecutor(2) as pool:
        for frame, outputs in zip(frames, pool.map(stage.run, frames), strict=True):
            models.assert_same_outputs(outputs, whole(frame))


def test_openvino_gets_a_pair_from_its_setup_alone_and_is_offered_one_only_with_room(
    tmp_path, monkeypatch
):
    def pairs_offered():
        usual = setups.usual_setup(EngineSettings(), graph)
        offered = setups.contenders(EngineSettings(), graph, usual)
        return [s for s in offered if s.engine == "openvino" and s.lone_threads > s.threads]

    graph, built = models.open_graph(models.tiny_cnn(tmp_path / "model.onnx")), []
    monkeypatch.setattr(setups, "core_count", lambda: 2)
    monkeypatch.setattr(setups, "openvino_version", lambda: "1")
    monkeypatch.setattr(stages, "OpenVinoSession", lambda *given: built.append(given[2].threads))
    (pair,) = pairs_offered()
    monkeypatch.setattr(paired_session, "available_bytes", lambda: 0)
    StageSession(graph, (0, 4), pair)
    assert (built, pairs_offered()) == ([2, 1], [])
