"""Ways to make the real OpenVINO go wrong, or win a race, in the processes that a test starts."""

import os
from pathlib import Path

from tests.support.models import Builder, floats

# Python imports this as it starts. `change` may alter or replace each run's outputs.
_SITECUSTOMIZE = """
import os, sys, time
if any(word.endswith(("trial_main", "worker.worker")) for word in sys.orig_argv):
    from placerd.pipeline.engines import {module}
    in_trial = any(word.endswith("trial_main") for word in sys.orig_argv)
    plain = {module}.{session}.run

    def run(self, inputs, run):
        outputs = plain(self, inputs, run)
        {change}
        return outputs

    {module}.{session}.run = run
"""

CRASH = "os.kill(os.getpid(), 11)"
SCALE = "outputs = [1.01 * array for array in outputs]"


def alter_openvino(monkeypatch, folder, change):
    _alter(monkeypatch, folder, change, module="openvino", session="OpenVinoSession")


def slow_down_onnx_runtime(monkeypatch, folder):
    """In trials only, by work that shows in CPU time and is shared between cores."""
    change = "in_trial and __import__('hashlib').sha256(bytes(8 << 20))"
    _alter(monkeypatch, folder, change, module="onnx_runtime", session="OnnxRuntimeSession")


def _alter(monkeypatch, folder, change, **names):
    site = Path(folder, "site")
    site.mkdir()
    (site / "sitecustomize.py").write_text(_SITECUSTOMIZE.format(change=change, **names))
    monkeypatch.setenv("PYTHONPATH", str(site), prepend=os.pathsep)


def partly_for_onnx_runtime(path):
    """`input` [1, 3, 32, 32] to `output`, by way of a last operator that OpenVINO lacks."""
    b, x = Builder(), "input"
    for layer in range(3):
        x = b.Relu(b.conv(x, 8 if layer else 3, 8))
    b.Det(b.Resize(x, "", b.constant([1, 1, 1 / 16, 1 / 16])), name="output")
    return b.save(path, [floats("input", [1, 3, 32, 32])], [floats("output")])
