import numpy as np
import pytest

from placerd.pipeline import FrameError
from placerd.pipeline.describe import describe, preprocessing_for
from placerd.pipeline.model.pictures import PICTURE, preprocess
from placerd.pipeline.protocol.description import Preprocessing, TaskSettings
from tests.support import detectors, models
from tests.support.detectors import NAMES, notes
from tests.support.workers import workers

ORANGE = np.full((256, 512, 3), (255, 102, 0), np.uint8)


@pytest.fixture
def opened(tmp_path):
    def opened(metadata=None, outputs=([1, 2, 3],), input_shapes=None, **options):
        path = detectors.save_model(tmp_path / "model.onnx", outputs, metadata, **options)
        return models.open_graph(path, input_shapes)

    return opened


def fed(graph, picture=ORANGE, **keys):
    inputs = preprocess({PICTURE: picture}, graph, preprocessing_for(graph, TaskSettings(**keys)))
    graph.check_inputs(inputs)
    return inputs


def test_a_model_without_metadata_is_fed_as_0_1_0_did(opened):
    assert preprocessing_for(opened(), TaskSettings()) == Preprocessing()
    yolo = preprocessing_for(opened(), TaskSettings(task="yolo", std=(2, 2, 2)))
    assert yolo == Preprocessing(resize="letterbox", mean=(0, 0, 0), std=(2, 2, 2))
    assert not yolo.needs_new_peer
    assert preprocessing_for(opened(notes()), TaskSettings()).needs_new_peer


@pytest.mark.parametrize("task", [None, "classify", "mine.py:task"])
def test_an_ultralytics_detector_gets_plain_pixels_between_grey_bars(opened, task):
    column = fed(opened(notes()), task=task)["images"][0, :, :, 0].T
    np.testing.assert_allclose(column[[31, 160]], 114 / 255, atol=1e-6)
    np.testing.assert_allclose(column[[32, 159]], [[1, 0.4, 0]] * 2, atol=1e-6)


def test_yolox_gets_bgr_up_to_255_at_the_top_left_whatever_0_1_0_installed(opened):
    column = fed(opened(), layout="yolox", task="classify", channel_order="rgb")["images"][
        0, :, :, 0
    ].T
    np.testing.assert_allclose(column[[0, 127, 128]], [[0, 102, 255]] * 2 + [[114] * 3], atol=1e-3)


def test_the_config_overrides_the_metadata(opened):
    keys = {"resize": "stretch", "mean": (0.5,) * 3, "std": (0.5,) * 3, "channel_order": "bgr"}
    np.testing.assert_allclose(
        fed(opened(notes()), **keys)["images"][0, :, 0, 0], [-1, -0.2, 1], atol=1e-6
    )


def test_an_ultralytics_classifier_gets_the_whole_centre_square(opened):
    ramp = np.broadcast_to(np.arange(96, dtype=np.uint8)[:, None], (32, 96, 3))
    graph = opened(notes("classify", imgsz=[32, 32]), shape=(1, 3, "h", "w"))
    np.testing.assert_allclose(
        fed(graph, ramp)["images"][0, 0, 0] * 255, np.arange(32, 64), atol=1e-4
    )


def test_a_detectors_picture_is_shrunk_without_smoothing(opened):
    stripes = np.zeros((3 * 192, 3 * 256, 3), np.uint8)
    stripes[:, 1::3] = 255
    assert fed(opened(notes()), stripes)["images"].min() == pytest.approx(1)
    assert fed(opened(), stripes, task="yolo")["images"].max() < 0.5


def test_the_configs_size_overrides_the_metadatas(opened):
    shapes = {"images": (1, 3, 64, 96)}
    assert opened(notes(), input_shapes=shapes, shape=(1, 3, "h", "w")).input_shapes == shapes
    assert opened(notes(), shape=(1, "h", "w", 3)).input_shapes == {"images": (1, 192, 256, 3)}
    assert opened(notes(), shape=(1, 3, 64, 96)).input_shapes == shapes


def test_rt_detrs_own_export_is_given_its_size_and_read_from_its_three_outputs(opened):
    boxes = [np.multiply(thing["box"], [0.5, 0.75] * 2) for thing in detectors.THINGS]
    outputs = {"labels": [1, 0], "boxes": boxes, "scores": [0.8, 0.5]}
    graph = opened(None, outputs, more=[models.integers("orig_target_sizes", ["n", 2])])
    inputs = fed(graph, task="classify")
    assert inputs["orig_target_sizes"].tolist() == [[256, 192]]
    np.testing.assert_allclose(inputs["images"][0, :, 0, 0], [1, 0.4, 0], atol=1e-6)
    answer = {name: np.array([value]) for name, value in outputs.items()}
    found = detectors.reader_for(graph, task="classify").read(answer, name=None, size=(512, 256))
    assert found == [thing | {"label": str(thing["class"])} for thing in detectors.THINGS]


def test_metadata_is_never_run_and_what_cannot_be_read_is_reported(opened, tmp_path, caplog):
    trap = f"__import__('pathlib').Path('{tmp_path}/ran').touch()"
    graph = opened(notes(names=trap, args=trap, imgsz="[" * 10_000, kpt_shape="1," * 200_000))
    assert describe(graph, TaskSettings()).labels == {}
    assert not (tmp_path / "ran").exists()
    for complaint in ("'names' in", "'args' in", "nested too deeply", "too long"):
        assert complaint in caplog.text


def test_small_logits_from_a_linear_layer_are_still_logits(tmp_path):
    reader = detectors.reader_for(
        models.open_graph(models.tiny_cnn(tmp_path / "m.onnx", classes=2))
    )
    found = reader.read({"output": np.log([[1.5, 1]])}, name=None, size=(1, 1))
    assert [finding["score"] for finding in found] == [0.6, 0.4]


def test_a_client_learns_the_task_and_a_mean_in_0_to_255_fails_only_its_pictures(tmp_path):
    path = detectors.save_model(tmp_path / "model.onnx", [detectors.by_class().T], notes())
    settings = TaskSettings(mean=(127.5, 51, 25.5), std=(51, 51, 51))
    with workers() as start, start("head", model=path, task=settings).client() as client:
        description = client.describe()
        assert (description["task"], description["labels"]) == ("yolo", NAMES)
        with pytest.raises(FrameError, match=r"mean: \[0.5, 0.2, 0.1\] and std: \[0.2, 0.2, 0.2\]"):
            client.infer(ORANGE)
        assert client.infer({"images": np.zeros((1, 3, 192, 256), np.float32)}).keys() == {"out0"}
