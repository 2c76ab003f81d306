import sys

import numpy as np
import pytest
from click.testing import CliRunner

from placerd.cli.export import export
from placerd.core.errors import PlacerdError
from placerd.pipeline.engines.stages import StageSession
from tests.support.models import open_graph

pytestmark = pytest.mark.torch

NETWORKS = """
import torch
from torch import nn

def plain():
    return nn.Sequential(nn.Conv2d(3, 4, 3), nn.Dropout(), nn.ReLU(), nn.Conv2d(4, 2, 3))

class Pair(nn.Module):
    def forward(self, ids, weights):
        return {"scaled": ids * weights, "extra": [ids + 1, None]}

def pair():
    example = {"weights": torch.ones(2), "ids": torch.arange(2)}
    return Pair(), example, {name: {0: "length"} for name in example}

class Noisy(nn.Module):
    def forward(self, x):
        return x + torch.rand_like(x)

def noisy():
    return Noisy(), torch.zeros(8)

def weights_only():
    return plain().state_dict()
"""


@pytest.fixture
def run(tmp_path, monkeypatch):
    monkeypatch.chdir(tmp_path)
    (tmp_path / "networks.py").write_text(NETWORKS)

    def invoke(*arguments):
        CliRunner().invoke(export, [*arguments, "-o", "model.onnx"], catch_exceptions=False)
        return open_graph(tmp_path / "model.onnx")

    return invoke


def test_a_module_is_exported_for_inference_at_the_given_shape(run):
    graph = run("networks.py:plain", "--input-shape", "1,3,8,12")
    assert [str(spec) for spec in graph.inputs + graph.outputs] == [
        "'input': float32[1, 3, 8, 12]",
        "'output': float32[1, 2, 4, 8]",
    ]


def test_named_inputs_nested_outputs_and_open_sizes_are_kept(run):
    frame = {"ids": np.array([1, 2, 3]), "weights": np.float32([2, 2, 2])}
    outputs = StageSession(run("networks.py:pair"), (0, 1)).run(frame)
    assert {name: a.tolist() for name, a in outputs.items()} == {
        "scaled": [2, 4, 6],
        "extra_0": [2, 3, 4],
    }


@pytest.mark.parametrize(
    ("arguments", "complaint"),
    [
        (["resnet18"], "none of torchvision:NAME"),
        (["timm:resnet18"], r"pip install '.\[export\]'"),
        (["networks.py:weights_only"], "must return a torch.nn.Module"),
        (["networks.py:plain", "--input-shape", "1,5,8,8"], r"fails on inputs .*\[1, 5, 8, 8\]"),
        (["networks.py:noisy"], "differs from PyTorch's"),
    ],
)
def test_a_failed_export_says_why_and_leaves_the_old_file(
    run, tmp_path, monkeypatch, arguments, complaint
):
    monkeypatch.setitem(sys.modules, "timm", None)
    (tmp_path / "model.onnx").write_text("old")
    with pytest.raises(PlacerdError, match=complaint):
        run(*arguments)
    assert (tmp_path / "model.onnx").read_text() == "old"
    assert not list(tmp_path.glob(".placerd-*"))
