import json
import types

import psutil
import pytest

from placerd.pipeline.profiling import trials
from placerd.pipeline.profiling.race import winner
from placerd.pipeline.profiling.trials import NoOutcomeError, check_apart, race_apart
from placerd.pipeline.protocol.engine_setup import EngineSetup
from tests.support import engines, models
from tests.support.system import placerd

USUAL, OPENVINO, WHOLE = EngineSetup(), EngineSetup(engine="openvino"), (0, 4)


@pytest.fixture
def graph(tmp_path):
    return models.open_graph(models.tiny_cnn(tmp_path / "cnn.onnx"))


def trial_processes():
    return [p for p in psutil.Process().children() if "trial_main" in " ".join(p.cmdline())]


@pytest.mark.parametrize(
    ("change", "note"),
    [
        (engines.CRASH, "OpenVINO failed: its trial crashed (Segmentation fault)"),
        pytest.param(engines.SCALE, "OpenVINO does not agree with", marks=pytest.mark.slow),
    ],
    ids=["crash", "wrong"],
)
def test_an_engine_that_crashes_or_is_wrong_loses(graph, tmp_path, monkeypatch, change, note):
    engines.alter_openvino(monkeypatch, tmp_path, change)
    result = race_apart(graph, USUAL, [OPENVINO])
    usual, other = result.entries
    assert (other.engine, other.agrees, usual.fps > 0) == ("openvino", False, True)
    assert other.note.startswith(note)
    assert winner(result, None) == winner(result, "openvino") == usual


def test_an_engine_that_hangs_has_a_fault(graph, tmp_path, monkeypatch):
    engines.alter_openvino(monkeypatch, tmp_path, "time.sleep(1000)")
    monkeypatch.setattr(trials, "HUNG_AFTER_S", 0.2)
    assert "had not ended" in check_apart(graph, WHOLE, OPENVINO)
    assert trial_processes() == []


def test_a_trial_that_is_called_off_says_nothing_about_the_engine(graph):
    with pytest.raises(NoOutcomeError, match="called off"):
        race_apart(graph, USUAL, [OPENVINO], lambda: True)
    assert trial_processes() == []


@pytest.mark.parametrize(
    ("left_mib", "reason"), [([100], "it needs 10. MB of memory"), ([900, 50], "memory ran short")]
)
def test_a_trial_takes_no_memory_that_frames_need(graph, monkeypatch, left_mib, reason):
    readings = iter(left_mib)
    monkeypatch.setattr(trials, "available_bytes", lambda: next(readings) << 20)
    with pytest.raises(NoOutcomeError, match=reason):
        check_apart(graph, WHOLE, OPENVINO)
    assert trial_processes() == []


def test_a_trial_whose_parent_has_gone_does_nothing(graph, monkeypatch):
    monkeypatch.setattr(trials, "os", types.SimpleNamespace(getpid=lambda: 0))
    assert "exited with status 0" in check_apart(graph, WHOLE, OPENVINO)


def test_profile_lists_the_race(tmp_path):
    report = json.loads(placerd("profile", models.tiny_cnn(tmp_path / "m.onnx"), "--json").stdout)
    assert {entry["engine"] for entry in report["engines"]} == {"onnxruntime", "openvino"}
    for entry in report["engines"]:
        assert entry["agrees"] is True
        assert min(entry["fps"], entry["parallel_frames"], entry["threads"]) > 0
    assert any(report["chosen_engine"].items() <= entry.items() for entry in report["engines"])
