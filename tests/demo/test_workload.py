import shutil
import tracemalloc

import numpy as np
import pytest

from placerd.core.errors import PlacerdError
from placerd.demo.feeder import Sample
from placerd.demo.workload import prepare_workload
from tests.support import models, resnet


@pytest.fixture
def images(tmp_path):
    (tmp_path / "images").mkdir()
    return tmp_path / "images"


@pytest.mark.parametrize("make", [models.tiny_cnn, models.tiny_necked, models.tiny_transformer])
def test_no_made_up_frames_result_passes_for_anothers(tmp_path, make):
    make(tmp_path / "model.onnx")
    workload = prepare_workload(tmp_path, tmp_path / "model.onnx", None)
    samples = workload.samples
    matches = [[sample.matches(other.expected) for other in samples] for sample in samples]
    assert np.array_equal(matches, np.eye(len(samples)))
    assert workload.notices == []


def test_pictures_reach_resnet_as_it_expects_them_and_other_files_are_named(tmp_path, images):
    shutil.copy(resnet.cat_picture(), images / "a cat.PNG")
    shutil.copy(resnet.coffee_picture(), images / "coffee")
    (images / "notes.txt").write_text("hello")
    (images / ".DS_Store").write_text("hello")
    workload = prepare_workload(tmp_path, resnet.pretrained_resnet18(), images)
    classes = [sample.expected["logits"].argmax() for sample in workload.samples]
    assert classes == [resnet.CAT_CLASS, resnet.COFFEE_CLASS]
    [notice] = workload.notices
    assert notice.startswith("Skipped notes.txt (the picture is none of JPEG")


def test_a_folder_for_each_class_is_read_and_a_hidden_one_is_not(tmp_path, images):
    for name in ("cats", "more/cats", ".thumbnails"):
        (images / name).mkdir(parents=True)
        shutil.copy(resnet.cat_picture(), images / name)
    workload = prepare_workload(tmp_path, models.tiny_cnn(tmp_path / "model.onnx"), images)
    assert len(workload.samples) == 2


def test_a_film_among_the_pictures_is_skipped_without_being_loaded(tmp_path, images):
    shutil.copy(resnet.cat_picture(), images)
    with (images / "holiday.mov").open("wb") as film:
        film.truncate(1 << 30)
    tracemalloc.start()
    try:
        workload = prepare_workload(tmp_path, models.tiny_cnn(tmp_path / "model.onnx"), images)
        _, peak_bytes = tracemalloc.get_traced_memory()
    finally:
        tracemalloc.stop()
    assert workload.notices[0].startswith("Skipped holiday.mov")
    assert peak_bytes < 1 << 28


def test_a_single_picture_comes_with_a_warning(tmp_path, images):
    models.tiny_cnn(tmp_path / "model.onnx")
    shutil.copy(resnet.cat_picture(), images)
    assert "same outputs" in prepare_workload(tmp_path, tmp_path / "model.onnx", images).notices[0]


@pytest.mark.parametrize(
    ("make", "cause"),
    [
        (models.tiny_cnn, "no picture in"),
        (models.tiny_transformer, "needs a model that takes a picture"),
        (lambda path: path.write_text("hello"), "cannot use the model"),
    ],
)
def test_what_cannot_be_run_is_refused_with_its_cause(tmp_path, images, make, cause):
    make(tmp_path / "model.onnx")
    with pytest.raises(PlacerdError, match=cause):
        prepare_workload(tmp_path, tmp_path / "model.onnx", images)


def test_outputs_are_compared_relative_to_their_size():
    faint = np.float32([1e-9, -2e-9, np.nan])
    sample = Sample({}, {"y": faint})
    assert sample.matches({"y": faint * np.float32(1.00001)})
    for outputs in ({"y": faint * np.float32(1.001)}, {"y": faint[None]}, {"z": faint}, {}):
        assert not sample.matches(outputs)
