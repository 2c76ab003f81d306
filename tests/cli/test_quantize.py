"""The speed is measured, but each test sets what counts as faster, so that none depends on it."""

import json
import math
import shutil

import numpy as np
import onnx
import pytest
from click.testing import CliRunner
from PIL import Image

from placerd.cli.main import placerd
from placerd.pipeline.engines.stages import StageSession
from placerd.pipeline.quantizing import convert, quantize
from tests.support import detectors, models


@pytest.fixture(autouse=True)
def _any_speed_will_do(monkeypatch):
    monkeypatch.setattr(quantize, "MIN_SPEED_RATIO", 0)
    monkeypatch.setattr(quantize, "ROUND_S", 0.001)


@pytest.fixture
def run(tmp_path):
    (tmp_path / "pictures").mkdir()
    rng = np.random.default_rng(0)
    for number in range(12):
        patches = Image.fromarray(rng.integers(0, 256, (3, 3, 3), np.uint8))
        patches.resize((32, 32)).save(tmp_path / f"pictures/{number}.png")

    def run(model, *more):
        paths = [model, "--pictures", tmp_path / "pictures", "-o", tmp_path / "int8.onnx"]
        return CliRunner().invoke(placerd, ["quantize", "--json", *map(str, [*paths, *more])])

    return run


def detector(path):
    """Like YOLOv8, it ends by putting boxes in pixels and scores in one tensor."""
    b = models.Builder()
    x = b.Relu(b.conv(b.Relu(b.conv("input", 3, 8, stride=2)), 8, 8, stride=2))
    x = b.conv(x, 8, 8, stride=2)
    x = b.Mul(x, b.Sigmoid(x))
    shifts, logits = (b.Reshape(b.conv(x, 8, n), b.constant([1, n, 16], np.int64)) for n in (4, 3))
    cells = [[4 + 8 * column, 4 + 8 * row, 7, 7] for row, column in np.ndindex(4, 4)]
    boxes = b.Add(b.Sigmoid(shifts), b.constant(np.transpose(cells)))
    b.Concat(boxes, b.Sigmoid(logits), axis=1, name="output")
    b.save(path, [models.floats("input", [1, 3, 32, 32])], [models.floats("output", [1, 7, 16])])
    model = onnx.load(path)
    notes = detectors.notes(imgsz=[32, 32])
    onnx.helper.set_model_props(model, {key: str(value) for key, value in notes.items()})
    onnx.save(model, path)
    return path


def integer_layers(path):
    """For each layer, in order, whether its weights are int8."""
    graph = onnx.load(path).graph
    restored = {node.output[0] for node in graph.node if node.op_type == "DequantizeLinear"}
    return [node.input[1] in restored for node in graph.node if node.op_type in ("Conv", "Gemm")]


@pytest.mark.parametrize(("signed", "saturates"), [(False, False), (True, True)])
def test_a_detector_keeps_its_metadata_and_its_float_decoding_and_can_be_split(
    run, tmp_path, monkeypatch, signed, saturates
):
    monkeypatch.setattr(convert, "prefers_signed", lambda: signed)
    if saturates:
        monkeypatch.setattr(convert, "saturates", lambda: True)
    model, copy = detector(tmp_path / "farm.onnx"), tmp_path / "int8.onnx"
    report = json.loads(run(model, "--min-agreement", 0.8).stdout)
    assert (report["written"], report["measure"]) == (True, "matched boxes")
    assert report["agreement_ratio"] > 0.9
    assert onnx.load(copy).metadata_props == onnx.load(model).metadata_props
    assert integer_layers(copy) == [True, True, True, False, False]

    frame = {"input": np.full((1, 3, 32, 32), 0.5, np.float32)}
    whole = models.whole_model(copy)(frame)
    np.testing.assert_allclose(
        whole["output"], models.whole_model(model)(frame)["output"], atol=0.03
    )
    graph = models.open_graph(copy)
    assert graph.block_count == report["blocks"] > 2
    first, second = StageSession(graph, (0, 2)), StageSession(graph, (2, graph.block_count))
    np.testing.assert_allclose(second.run(first.run(frame))["output"], whole["output"], atol=0.01)


def test_copies_of_a_picture_count_once_and_none_is_both_calibrated_on_and_checked(run, tmp_path):
    shutil.copy(tmp_path / "pictures/0.png", tmp_path / "pictures/again.png")
    (tmp_path / "pictures/cut.jpg").write_bytes(b"\xff\xd8")
    report = json.loads(run(models.tiny_cnn(tmp_path / "old.onnx", opset=11)).stdout)
    counts = [report[f"{kind}_pictures"] for kind in ("calibration", "check", "unreadable")]
    assert (counts, report["measure"], report["agreement_ratio"]) == ([6, 6, 1], "top-1", 1)


def test_a_copy_that_is_no_faster_leaves_the_file_as_it_was(run, tmp_path, monkeypatch):
    monkeypatch.setattr(quantize, "MIN_SPEED_RATIO", math.inf)
    (tmp_path / "int8.onnx").write_text("earlier")
    result = run(models.tiny_cnn(tmp_path / "tiny.onnx"))
    assert not json.loads(result.stdout)["written"]
    assert "not clearly faster" in str(result.exception)
    assert (tmp_path / "int8.onnx").read_text() == "earlier"


def with_an_outlier(path, *, layer):
    """One channel of that layer is huge and never used, which leaves the others one level."""
    b, x = models.Builder(), "input"
    for number in range(4):
        weights = b.rng.normal(0, 0.2, (8, 8 if number else 3, 3, 3))
        weights[:, 0] *= number != layer + 1
        bias = np.eye(8)[0] * 1e5 * (number == layer)
        x = b.Relu(b.Conv(x, b.constant(weights), b.constant(bias), pads=[1] * 4))
    corner = b.Flatten(b.Slice(x, *(b.constant(v, np.int64) for v in ([0, 0], [2, 2], [2, 3]))))
    b.Gemm(corner, b.random(32, 10), name="output")
    return b.save(path, [models.floats("input", [1, 3, 32, 32])], [models.floats("output")])


def test_first_layers_that_int8_would_ruin_stay_in_float(run, tmp_path):
    report = json.loads(
        run(with_an_outlier(tmp_path / "a.onnx", layer=0), "--min-agreement", 0.8).stdout
    )
    assert report["written"]
    assert integer_layers(tmp_path / "int8.onnx") == [False, False, True, True, False]


def test_a_copy_that_gives_other_answers_is_not_written(run, tmp_path):
    result = run(with_an_outlier(tmp_path / "a.onnx", layer=2))
    assert json.loads(result.stdout)["agreement_ratio"] < 0.9
    assert "below the 95%" in str(result.exception)
    assert not (tmp_path / "int8.onnx").exists()


def test_what_cannot_be_done_is_said(run, tmp_path):
    model = models.tiny_cnn(tmp_path / "tiny.onnx")
    assert "would replace MODEL" in run(model, "-o", model).stderr
    run(model, "-o", tmp_path / "once.onnx")
    assert "already quantised" in str(run(tmp_path / "once.onnx").exception)
    (tmp_path / "config.yaml").write_text("source: {mean: [124, 116, 104]}")
    assert "typed for 0–255" in str(run(model, "-c", tmp_path / "config.yaml").exception)
    for number in range(5):
        (tmp_path / f"pictures/{number}.png").unlink()
    assert "holds 7 different pictures" in str(run(model).exception)
