"""Well-known models, exported by `placerd export` and split at every cut: `make test-models`."""

import os
import subprocess
import sys
from pathlib import Path

import numpy as np
import onnx
import pytest
from huggingface_hub import hf_hub_download
from PIL import Image

from placerd.pipeline.engines.stages import StageSession
from placerd.pipeline.model.cuts import MAX_BLOCKS
from placerd.pipeline.model.pictures import PICTURE, preprocess
from placerd.pipeline.model.store import ModelStore
from placerd.pipeline.protocol.description import Preprocessing
from tests.support import models, resnet
from tests.support.sources import run_source

pytestmark = [pytest.mark.slow, pytest.mark.timeout(3600)]

EXAMPLES = Path(__file__).parents[3] / "examples"
TORCHVISION = (
    *("alexnet", "inception_v3", "mobilenet_v2", "resnet18", "resnet34", "resnet50"),
    *("vgg16", "vgg19", "densenet121", "densenet161"),
    *("efficientnet_b0", "efficientnet_b1", "efficientnet_b2"),
)


def exported(name, *arguments):
    path = resnet.CACHE / "zoo" / f"{name}.onnx"
    if not path.exists():
        path.parent.mkdir(parents=True, exist_ok=True)
        python = os.environ.get("PLACERD_EXPORT_PYTHON", sys.executable)
        command = [python, "-P", "-m", "placerd.cli", "export", *arguments, "-o", path]
        subprocess.run(command, check=True)
    return path


@pytest.fixture
def opened(tmp_path):
    store = ModelStore(tmp_path / "store", 1 << 40)
    yield lambda path: store.open(store.add(path))
    for stored in tmp_path.glob("store/*"):
        stored.unlink()


def photographs(graph):
    files = (resnet.cat_picture(), resnet.coffee_picture())
    return [preprocess({PICTURE: np.fromfile(f, np.uint8)}, graph, Preprocessing()) for f in files]


def check_every_split(graph, path, frames):
    """Outputs that hardly depend on the input would make any split look right."""
    run_whole = models.whole_model(path)
    with pytest.raises(AssertionError, match="is off by"):
        models.assert_same_outputs(run_whole(frames[0]), run_whole(frames[1]), tolerance=1e-3)
    assert 8 <= graph.block_count <= MAX_BLOCKS
    models.assert_splits_everywhere(graph, frames, run_whole)


@pytest.mark.parametrize("name", TORCHVISION)
def test_a_torchvision_model_splits_at_every_cut(opened, name):
    path = exported(name, f"torchvision:{name}", "--untrained")
    graph = opened(path)
    check_every_split(graph, path, photographs(graph))


def test_a_pretrained_timm_model_knows_the_cat_and_the_coffee(opened):
    graph = opened(exported("timm_resnet18", "timm:resnet18.a1_in1k"))
    whole = StageSession(graph, (0, graph.block_count))
    classes = [whole.run(frame)["output"].argmax() for frame in photographs(graph)]
    assert classes == [resnet.CAT_CLASS, resnet.COFFEE_CLASS]


def test_distilbert_splits_at_every_cut_for_any_batch_and_length(opened):
    path = exported("distilbert", f"{EXAMPLES}/distilbert.py:model")
    # "good", "bad", and both at once with padding.
    texts = [[[101, 2204, 102]], [[101, 2919, 102]], [[101, 2204, 102, 0], [101, 2200, 2919, 102]]]
    frames = [{"input_ids": np.array(t), "attention_mask": np.sign(t)} for t in texts]
    graph = opened(path)
    check_every_split(graph, path, frames)
    moods = StageSession(graph, (0, graph.block_count)).run(frames[2])["logits"].argmax(axis=1)
    assert moods.tolist() == [1, 0]


@pytest.fixture
def detr():
    return exported("detr", f"{EXAMPLES}/detr.py:model")


def test_detr_splits_at_every_cut(opened, detr):
    graph = opened(detr)
    check_every_split(graph, detr, photographs(graph))


def with_yolo_output(detr, path):
    """DETR's findings, laid out as YOLOv8 does: [1, 4 + classes, boxes], in the input's pixels."""
    model = onnx.load(detr)
    b = models.Builder(prefix="yolo")
    rows = b.Concat(b.Mul("boxes", b.constant([640, 480, 640, 480])), "scores", axis=2)
    b.Transpose(rows, perm=[0, 2, 1], name="output0")
    model.graph.node.extend(b.nodes)
    model.graph.initializer.extend(b.weights)
    del model.graph.output[:]
    model.graph.output.append(models.floats("output0"))
    onnx.save(model, path)
    return path


@pytest.mark.parametrize("task", ["yolo", f"{EXAMPLES}/detr.py:detect"], ids=["yolo", "file"])
def test_a_real_detector_finds_the_cat_and_the_cup_where_they_are(detr, tmp_path, task):
    scene = Image.new("RGB", (1400, 700), "white")
    with Image.open(resnet.cat_picture()) as cat, Image.open(resnet.coffee_picture()) as coffee:
        scene.paste(cat, (100, 300))
        scene.paste(coffee, (750, 50))
    scene.save(tmp_path / "scene.jpg")
    labels = hf_hub_download("facebook/detr-resnet-50", "config.json")
    model = with_yolo_output(detr, tmp_path / "yolo.onnx") if task == "yolo" else detr
    usual = Preprocessing()
    options = {"task": task, "labels": labels, "resize": "letterbox"}
    options |= {"mean": usual.mean, "std": usual.std}
    with run_source(model, tmp_path / "scene.jpg", **options) as source:
        (result,) = source.wait_for_results(1, timeout_s=1200)
    boxes = {found["label"]: found["box"] for found in reversed(result.result)}
    # A half is the usual bar for a correct detection.
    assert overlap(boxes["cat"], [100, 300, 551, 600]) > 0.5
    assert overlap(boxes["cup"], [920, 65, 1160, 350]) > 0.5


def overlap(*boxes):
    """Intersection over union."""
    lows, highs = np.split(np.array(boxes), 2, axis=1)
    shared = (highs.min(axis=0) - lows.max(axis=0)).clip(min=0).prod()
    return shared / ((highs - lows).prod(axis=1).sum() - shared)
