"""Engines as an operator meets them: in the config, the status and the metrics."""

from pathlib import Path

import pytest

from placerd.core.errors import ConfigError
from placerd.daemon.config.file import parse_config
from placerd.daemon.status.engines import served_engines
from placerd.pipeline import Client
from placerd.pipeline.protocol.messages import ModelStatus, WorkerReport
from tests.support import engines, models
from tests.support.cluster import problem_codes
from tests.support.models import assert_same_outputs, random_frame


def engine_of(status):
    return (status["models"].get("default", {}).get("engine") or {}).get("engine")


def shown_engines(node):
    return {labels[0][1] for name, *labels in node.metrics() if name == "placerd_engine_info"}


def test_a_frame_that_crashes_openvino_is_answered_by_onnx_runtime(cluster, monkeypatch):
    engines.alter_openvino(monkeypatch, cluster.folder, f"in_trial or {engines.CRASH}")
    path = models.tiny_cnn(cluster.folder / "cnn.onnx")
    head = cluster.node("head", pipeline={"model": path, "engine": "openvino"})
    head.wait_until(lambda status: status["plan"] and engine_of(status) == "openvino")
    assert head.metrics()["placerd_engine_info", ("engine", "openvino"), ("model", "default")] == 1
    with Client(head.socket) as client:
        assert_same_outputs(client.infer(random_frame()), models.whole_model(path)(random_frame()))
    status = head.wait_until(lambda status: "engine_fallback" in problem_codes(status))
    assert engine_of(status) == "onnxruntime"
    assert "the worker died while OpenVINO was in use" in str(status["problems"])
    assert shown_engines(head) == {"onnxruntime"}
    assert head.metrics()["placerd_worker_restarts_total",] == 1


def test_a_served_model_is_named_after_its_head_only_if_it_must_be():
    birds, cats = (ModelStatus(model_id="m", name=name, loaded=True) for name in ("birds", "cats"))
    report = WorkerReport(served={"porch": (birds, cats, ModelStatus(model_id="loading"))})
    assert served_engines(report, own_names=["cats"]).keys() == {"birds", "porch/cats"}


@pytest.mark.parametrize(
    ("text", "key"),
    [
        ("pipeline: {engine: openvino, providers: [CUDAExecutionProvider]}", "pipeline.engine"),
        (
            "pipeline: {engine: openvino}\nmodels: {a: {file: a.onnx, providers: [Other]}}",
            "models.a.providers",
        ),
    ],
)
def test_openvino_with_a_provider_is_a_mistake(text, key):
    with pytest.raises(ConfigError, match=f"{key}.*set only one"):
        parse_config(text, Path("config.yaml"))
