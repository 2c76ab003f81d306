"""placerd's aarch64 wheels on an emulated Pi 4 CPU, which lacks ARMv8.1's instructions."""

import os
import subprocess

import numpy as np
import onnxruntime
import psutil
import pytest

from placerd.pipeline import Client
from tests.support import cluster as cluster_support
from tests.support.models import tiny_cnn

pytestmark = [pytest.mark.slow, pytest.mark.timeout(900)]

IMPORT_ALL = """
import importlib, pkgutil, platform
for package in ("core", "controllers", "pipeline", "daemon", "cli"):
    for module in pkgutil.iter_modules(importlib.import_module(f"placerd.{package}").__path__):
        if not module.name.startswith("_"):
            try:
                importlib.import_module(f"placerd.{package}.{module.name}")
            except ModuleNotFoundError as error:
                assert error.name in ("torch", "av"), error
print(platform.machine())
"""
TRY_OPENVINO = "from placerd.pipeline.engines import openvino; openvino.try_out()"


@pytest.fixture
def arm_python():
    return os.environ.get("ARM_PYTHON") or pytest.skip("run it with `make test-cortex-a72`")


def served_engine(status):
    return status["served_engines"].get("default", {}).get("engine")


def test_the_daemons_modules_import(arm_python):
    done = subprocess.run([arm_python, "-P", "-c", IMPORT_ALL], capture_output=True, text=True)
    assert done.stdout == "aarch64\n", done.stderr


@pytest.mark.parametrize("cpu", ["cortex-a72", "cortex-a76"])
def test_openvino_is_exact_also_on_a_cpu_that_has_half_precision(arm_python, cpu):
    environment = os.environ | {"QEMU_CPU": cpu}
    subprocess.run([arm_python, "-P", "-c", TRY_OPENVINO], env=environment, check=True)


def test_two_emulated_daemons_split_a_model_between_two_engines(arm_python, monkeypatch):
    monkeypatch.setattr(cluster_support, "PLACERD", (arm_python, "-P", "-m", "placerd.cli"))
    with cluster_support.Cluster() as cluster:
        model = cluster.folder / "model.onnx"
        tiny_cnn(model)
        whole = onnxruntime.InferenceSession(model)
        shape = [size if isinstance(size, int) else 1 for size in whole.get_inputs()[0].shape]
        frame = {"input": np.random.default_rng(0).random(shape, dtype=np.float32)}
        slow = {"control": {"period_s": 1.0}}
        head = cluster.node("head", pipeline={"model": model}, **slow)
        peer = cluster.node("peer", pipeline={"engine": "openvino"}, **slow)
        status = head.wait_for_peers("peer", timeout_s=600)
        head.pin_split(status["model"]["blocks"] // 2)
        # The check may take longer here than a stage will wait for it.
        peer.wait_until(lambda status: served_engine(status) == "openvino", timeout_s=600)
        with Client(head.socket) as client:
            (output,) = client.infer(frame).values()
        (expected,) = whole.run(None, frame)
        assert np.abs(output - expected).max() <= 1e-4 * np.abs(expected).max()
        for daemon in (head, peer):
            status = daemon.wait_until(lambda status: status["frames"]["computed_here"])
            assert "qemu-aarch64" in psutil.Process(status["worker_pid"]).exe()
