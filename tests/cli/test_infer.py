"""`placerd infer` against a real daemon, whose config has the `task` that 0.1.0 installed."""

import json

import numpy as np
import pytest
from click.testing import CliRunner
from PIL import Image

from placerd.cli.main import placerd
from placerd.cli.parts.drawing import Drawings
from tests.support import detectors, models
from tests.support.cluster import Cluster


@pytest.fixture(scope="module")
def node(tmp_path_factory):
    folder = tmp_path_factory.mktemp("models")
    farm = detectors.save_model(folder / "farm.onnx", [detectors.by_class().T], detectors.notes())
    # As RT-DETR's own exporter writes it, with a second input for the picture's size.
    outputs = {"labels": [2], "boxes": [[64, 48, 128, 96]], "scores": [0.75]}
    size = models.integers("orig_target_sizes", ["n", 2])
    detr = detectors.save_model(folder / "detr.onnx", outputs, more=[size])
    (folder / "task.py").write_text("def size(outputs, picture): return picture.size")
    others = {"detr": {"file": detr}, "own": {"file": farm, "task": f"{folder}/task.py:size"}}
    with Cluster() as cluster:
        node = cluster.node(
            "a", pipeline={"model": farm}, models=others, source={"task": "classify"}
        )
        node.wait_until()
        yield node


@pytest.fixture
def picture(tmp_path):
    Image.new("RGB", detectors.PICTURE).save(tmp_path / "yard.png")
    return tmp_path / "yard.png"


def infer(node, *arguments):
    return CliRunner().invoke(placerd, ["infer", "-c", *map(str, [node.config_path, *arguments])])


def test_each_picture_has_a_result_or_an_error_as_on_the_topic(node, picture):
    picture.with_name("text.jpg").write_text("no picture")
    run = infer(node, "--json", *map(picture.with_name, ["gone.jpg", "yard.png", "text.jpg"]))
    gone, yard, text = json.loads(run.stdout)["results"]
    assert (yard["frame"], yard["name"], yard["result"]) == (1, "yard.png", detectors.THINGS)
    assert "No such file" in gone["error"]
    assert "not a picture" in text["error"]
    assert str(run.exception) == "no result for 2 of the 3 pictures"


def test_it_lists_and_draws_what_it_found(node, picture, tmp_path):
    run = infer(node, picture, picture, "--draw", tmp_path / "drawn")
    assert run.exit_code == 0
    assert "yard.png:\n  0.80 hen from (40, 60) to (200, 220)\n" in run.stdout
    assert {path.name for path in (tmp_path / "drawn").iterdir()} == {"yard.png", "yard-2.png"}
    marked = np.asarray(Image.open(tmp_path / "drawn/yard.png")).any(axis=2)
    assert marked[220, 40:200].all()
    assert not marked[100:200, 50:190].any()


def test_it_never_draws_over_a_picture(node, picture):
    before = picture.read_bytes()
    for given in (picture, picture.parent):
        assert "another folder" in str(infer(node, given, "--draw", picture.parent).exception)
    assert picture.read_bytes() == before


def test_a_model_is_chosen_by_its_name(node, picture):
    (result,) = json.loads(infer(node, "--json", "--model", "detr", picture).stdout)["results"]
    assert result["model"] == "detr"
    assert result["result"] == [
        {"class": 2, "label": "2", "score": 0.75, "box": [128, 64, 256, 128]}
    ]
    assert "no model 'birds'" in str(infer(node, "--model", "birds", picture).exception)


def test_a_users_task_runs_only_if_the_config_names_it(node, picture, tmp_path):
    assert infer(node, "--model", "own", picture).stdout == "yard.png: [512,256]\n"
    other = tmp_path / "other.yaml"
    other.write_text(f"node: {{runtime_dir: {node.control_socket.parent}}}")
    assert "does not name" in str(infer(node, "-c", other, "--model", "own", picture).exception)


def test_outlines_and_the_keypoints_that_are_in_view_are_drawn(picture, tmp_path):
    finding = {"label": "hen", "score": 1, "outline": [[100, 100], [200, 100], [150, 200]]}
    finding["keypoints"] = [[300, 100, 0.9], [400, 100, 0.1]]
    drawings = Drawings(tmp_path / "drawn", originals=[picture])
    marked = np.asarray(Image.open(drawings.save("a.tif", picture.read_bytes(), [finding])))
    assert marked[100, [150, 300, 400]].any(axis=1).tolist() == [True, True, False]
