"""From a model file and a config to results, in every layout that people export."""

import numpy as np
import pytest

from placerd.core.errors import PlacerdError
from placerd.pipeline.model.pictures import PICTURE, preprocess
from placerd.pipeline.protocol.description import Preprocessing
from tests.support import detectors, models
from tests.support.detectors import (
    CELLS,
    INPUT,
    NAMES,
    THINGS,
    by_class,
    centre_and_size,
    extended,
    final,
    notes,
    with_objectness,
)

# What the config that 0.1.0 installed says, where that is not null.
INSTALLED = {"task": "classify", "channel_order": "rgb", "min_score": 0.25, "max_overlap": 0.45}
UNNAMED = [thing | {"label": str(thing["class"])} for thing in THINGS]
CROWD = [THINGS[0], THINGS[0] | {"score": 0.7, "box": [50, 60, 210, 220]}]
POINTS = [[10, 42, 0.9], [100, 132, 0.25]]
POSE = {"task": "pose", "kpt_shape": [2, 3]}
V5_NOTES = {"stride": 32, "names": NAMES}


@pytest.fixture
def run(tmp_path):
    def run(outputs, metadata=None, *, model=None, labels=None, only_open=False, **keys):
        path = detectors.save_model(tmp_path / "model.onnx", outputs, metadata, **model or {})
        if labels:
            keys["labels"] = str(tmp_path / "labels.txt")
            (tmp_path / "labels.txt").write_text("\n".join(labels))
        graph = models.open_graph(path)
        reader = detectors.reader_for(graph, **keys)
        if only_open:
            return None
        inputs = preprocess({PICTURE: np.zeros((2, 4, 3), np.uint8)}, graph, Preprocessing())
        return reader.read(models.whole_model(path)(inputs), name="a", size=detectors.PICTURE)

    return run


def v5():
    return np.tile(with_objectness(by_class()), (3, 1))


def yolox():
    rows, strides = with_objectness(by_class(top=0)), CELLS[:, 2:]
    return np.hstack(
        [rows[:, :2] / strides - CELLS[:, :2], np.log(rows[:, 2:4] / strides), rows[:, 4:]]
    )


def yolox_in_its_cells():
    """Each thing is in the coarse cell that holds its centre, so no value reaches 2."""
    rows = np.tile([0.5, 0.5, 0.7, 0.7, 1e-4, 0.9, 0.8, 0.7], (len(CELLS), 1))
    for thing in THINGS:
        box = centre_and_size(detectors.corners(thing, top=0)) / 32
        cell = CELLS.tolist().index([*box[:2] // 1, 32])
        rows[cell] = *box[:2] % 1, *np.log(box[2:]), thing["score"], *np.eye(3)[thing["class"]]
    return rows


def deepstream():
    rows = by_class()
    corners = [rows[:, :2] - rows[:, 2:4] / 2, rows[:, :2] + rows[:, 2:4] / 2]
    return np.column_stack([*corners, rows[:, 4:].max(axis=1), rows[:, 4:].argmax(axis=1)])


def rt_detr(*, older=False):
    rows = final(300)
    rows[:2, :4] = [centre_and_size(np.divide(t["box"], detectors.PICTURE * 2)) for t in THINGS]
    return (
        np.hstack([rows[:, :4], np.eye(3)[rows[:, 5].astype(int)] * rows[:, 4:5]])
        if older
        else rows
    )


def noisy(rows):
    """As from a model that is unsure of the background."""
    noise = np.random.default_rng(0).uniform(0, 0.05, rows[:, 4:].shape)
    return np.hstack([rows[:, :4], np.maximum(rows[:, 4:], noise)])


def yolov7_with_nms(count):
    return np.insert(final(count)[:, [0, 1, 2, 3, 5, 4]], 0, 0, axis=1)


def in_fractions(rows):
    return np.hstack([rows[:, :4] / (INPUT * 2), rows[:, 4:]])


WITH_METADATA = {
    "yolov8": (by_class().T, notes()),
    "transposed": (by_class(), notes()),
    "yolov5": (v5(), V5_NOTES),
    "early-yolov8": (by_class().T, V5_NOTES | {"author": "Ultralytics"}),
    "yolov9": (by_class().T, V5_NOTES),
    "end-to-end-2": (final(2), notes(end2end=True)),
    "end-to-end-5": (final(5), notes(end2end=True)),
    "end-to-end-2000": (final(2000), notes(end2end=True)),
    "nms": (final(6), notes(args={"nms": True})),
    "older-yolov10": (final(500), notes()),
    "rt-detr": (rt_detr(), notes(head="RTDETRDecoder")),
    "older-rt-detr": (rt_detr(older=True), notes(description="Ultralytics rt-detr-l model")),
}


@pytest.mark.parametrize("keys", [{}, INSTALLED], ids=["bare", "installed"])
@pytest.mark.parametrize("name", WITH_METADATA)
def test_an_export_with_metadata_needs_no_settings(run, name, keys):
    output, metadata = WITH_METADATA[name]
    assert run([output], metadata, **keys) == THINGS


def test_an_open_size_comes_from_the_metadata(run):
    assert run([by_class().T], notes(), model={"shape": ("n", 3, "h", "w")}) == THINGS


@pytest.mark.parametrize(
    "output",
    [
        by_class().T,
        in_fractions(by_class()).T,
        in_fractions(v5()),
        v5(),
        with_objectness(by_class()),
        np.insert(by_class(), 4, 1, axis=1),
        final(300),
        final(3),
        noisy(with_objectness(by_class())),
    ],
    ids=[
        "yolov8",
        "fractions",
        "yolov5-fractions",
        "yolov5",
        "decoded-yolox",
        "yolov6",
        "yolov10",
        "three-rows",
        "noisy",
    ],
)
def test_without_metadata_a_shape_that_settles_the_layout_is_enough(run, output):
    assert run([output], task="yolo") == UNNAMED


@pytest.mark.parametrize(
    ("layout", "output"),
    [
        ("yolov8", by_class()),
        ("yolov8", in_fractions(by_class())),
        ("yolov8", noisy(by_class())),
        ("yolox", yolox()),
        ("yolox", yolox_in_its_cells()),
        ("deepstream", deepstream()),
        ("end-to-end", final(1000)),
        ("rt-detr", rt_detr()),
        ("rt-detr", rt_detr(older=True)),
    ],
)
def test_any_other_is_an_error_that_names_the_layout_which_then_works(run, layout, output):
    with pytest.raises(PlacerdError, match=f"source.layout.*{layout}"):
        run([output], task="yolo")
    assert run([output], **INSTALLED, layout=layout) == UNNAMED


@pytest.mark.parametrize("count", [0, 1, 2])
def test_a_model_with_nms_built_in_may_give_a_row_for_each_object_and_no_more(tmp_path, count):
    def read(output, metadata):
        path = detectors.save_model(tmp_path / "model.onnx", [final(9)], metadata)
        reader = detectors.reader_for(models.open_graph(path), task="yolo")
        return reader.read({"out0": output}, name=None, size=detectors.PICTURE)

    assert read(final(count)[None], notes(args={"nms": True})) == THINGS[:count]
    assert read(final(count)[None], None) == UNNAMED[:count]
    assert read(yolov7_with_nms(count), None) == UNNAMED[:count]


def test_one_small_object_in_the_corner_is_no_speck(run):
    rows = np.zeros((len(CELLS), 7))
    rows[0] = 5, 6, 10, 8, 0.9, 0, 0
    (found,) = run([rows.T], task="yolo", resize="stretch")
    assert found["box"] == [0, 2.7, 20, 13.3]


def test_yolox_is_noticed_even_when_it_finds_nothing(run):
    with pytest.raises(PlacerdError, match=r"speck.*source.layout.*yolox"):
        run([yolox() * [1, 1, 1, 1, 0.01, 1, 1, 1]], task="yolo")


@pytest.mark.parametrize(
    ("layout", "output", "complaint"),
    [
        ("auto", extended(by_class(), POINTS).T, "a score of 132.*metadata"),
        ("auto", (by_class() - [0, 0, 0, 0, 5, 5, 5]).T, "a score of -"),
        ("auto", (by_class() * [1, 1, 1, 1, *[np.nan] * 3]).T, "not numbers"),
        ("auto", final(300) * [1, 1, 1, 1, 100, 1], "a score of 80"),
        ("auto", final(300)[:, [2, 3, 0, 1, 4, 5]], "inside out"),
        ("auto", (by_class() * [1, 1, 1e-3, 1e-3, 1, 1, 1]).T, "speck"),
        ("yolov8", v5(), "three rows for each cell"),
        ("yolov5", by_class().T, "a column for each box"),
        ("yolov5", yolox_in_its_cells(), "speck"),
        ("yolov8", yolox_in_its_cells(), "speck"),
        ("yolox", v5(), "a row for each cell"),
        ("yolox", with_objectness(by_class()), "already in pixels"),
        ("rt-detr", final(300), "not fractions"),
        ("end-to-end", by_class()[:, :6], "sixth value"),
        ("end-to-end", extended(final(300), [1.2]), "7 values"),
    ],
)
def test_outputs_that_cannot_be_what_the_layout_says_are_an_error(run, layout, output, complaint):
    with pytest.raises(PlacerdError, match=complaint) as error:
        run([output], task="yolo", layout=layout)
    assert "source.layout" in str(error.value)


def test_a_crowd_stays_whole_only_if_the_model_is_known_to_drop_overlaps_itself(run):
    assert run([final(300, CROWD)], notes(end2end=True)) == CROWD
    assert run([final(300, CROWD)], notes(end2end=True), layout="deepstream") == CROWD[:1]
    assert len(run([final(300, CROWD)], task="yolo")) == 1


def test_padding_is_no_object_even_with_no_threshold(run):
    assert run([final(300)], notes(end2end=True), min_score=0) == THINGS


@pytest.mark.parametrize("end_to_end", [False, True])
def test_a_pose_has_keypoints_in_the_pictures_pixels(run, end_to_end):
    output = extended(final(9), POINTS) if end_to_end else extended(by_class(), POINTS).T
    assert run([output], notes(**POSE, end2end=end_to_end)) == [
        thing | {"keypoints": [[20, 20, 0.9], [200, 200, 0.25]]} for thing in THINGS
    ]


def test_an_early_pose_export_has_as_many_keypoints_as_its_rows_have_room_for(run):
    found = run([extended(by_class(), POINTS[:1]).T], notes("pose"))
    assert [thing["keypoints"] for thing in found] == [[[20, 20, 0.9]]] * 2


@pytest.mark.parametrize(
    ("rows", "metadata"),
    [
        (by_class(), notes("segment")),
        (final(300), notes("segment", end2end=True)),
        (v5(), V5_NOTES),
        (by_class(), None),
    ],
    ids=["yolov8", "end-to-end", "yolov5", "no-metadata"],
)
def test_a_segment_has_the_outline_of_its_mask_inside_its_box(run, rows, metadata):
    prototypes = np.zeros((32, 48, 64))
    prototypes[5] = np.where(np.arange(48) < 20, 1, -1)[:, None]
    output = extended(rows, 3 * np.eye(32)[5])
    hen, fox = run([output.T if rows.shape[1] == 7 else output, prototypes], metadata, task="yolo")
    assert sorted(hen["outline"]) == [[40, 60], [40, 96], [200, 60], [200, 96]]
    assert sorted(fox["outline"]) == [[300, 20], [300, 96], [480, 20], [480, 96]]
    assert (hen["box"], hen["score"]) == (THINGS[0]["box"], 0.8)


def test_an_oriented_box_has_its_corners_and_the_upright_box_around_them(run):
    rows = np.zeros((len(CELLS), 8))
    # Two sticks that cross have the same upright box, but hardly overlap. The third is a repeat.
    for row, score, turn in zip(rows, (0.9, 0.8, 0.7), (1, -1, 1.02), strict=False):
        row[:] = 100, 100, 50, 10, score, 0, 0, turn * np.arctan2(3, 4)
    first, second = run([rows.T], notes("obb"))
    assert first["outline"] == [[234, 174], [246, 158], [166, 98], [154, 114]]
    assert first["box"] == second["box"] == [154, 98, 246, 174]


@pytest.mark.parametrize(
    ("last", "output", "keys", "scores"),
    [
        ("Sigmoid", [0, np.log(4), -np.log(3)], {}, [0.8, 0.5, 0.25]),
        ("Identity", [0.5, 0.8, 0.25], {"scores": "probabilities"}, [0.8, 0.5, 0.25]),
        ("Identity", np.log([1, 2, 1]), {"scores": "logits"}, [0.5, 0.25, 0.25]),
        ("Identity", np.log([2, 4, 2]) - 9, {}, [0.5, 0.25, 0.25]),
        ("Sigmoid", [0], {}, [0.5]),
        ("Identity", [np.log(4)], {"scores": "logits"}, [0.8]),
    ],
)
def test_a_classifiers_scores_follow_its_last_layer_or_the_config(run, last, output, keys, scores):
    found = run([output], model={"last": last}, **INSTALLED, **keys)
    assert [finding["score"] for finding in found] == scores


@pytest.mark.parametrize(
    ("output", "keys"),
    [([0.5, 0.8, 0.25], {}), ([3, -1, 0], {"scores": "probabilities"}), ([2.5], {})],
)
def test_scores_that_are_ambiguous_or_impossible_name_the_key(run, output, keys):
    with pytest.raises(PlacerdError, match=r"source\.scores"):
        run([output], **keys)


@pytest.mark.parametrize(
    ("outputs", "metadata", "keys", "complaint"),
    [
        ([final(300)], notes(end2end=True), {"labels": "abcd"}, "labels names 4 .* has 3"),
        ([by_class().T], None, {"task": "yolo", "labels": "ab"}, "labels names 2 .* has 3"),
        ([[1, 2, 3]], None, {"labels": "abcd"}, "labels names 4 .* has 3"),
        ([by_class().T], None, INSTALLED, "classify needs.*source.task"),
        ([[1, 2, 3]], notes("classify"), {"task": "yolo"}, "yolo needs.*source.task"),
        ([np.zeros((1, 8, 8))], notes("depth"), {}, "'depth'.*source.task"),
        ([extended(by_class(), POINTS).T], notes("pose"), {}, "9 classes.*metadata has 3"),
        ([[1, 2, 3]], None, {"std": (255,) * 3}, r"source.std .*are std: \[1, 1, 1\]"),
    ],
)
def test_what_would_fail_every_picture_is_said_before_the_first(
    run, outputs, metadata, keys, complaint
):
    with pytest.raises(PlacerdError, match=complaint):
        run(outputs, metadata, only_open=True, **keys)


def test_the_configs_labels_replace_the_models(run):
    assert [found["label"] for found in run([by_class().T], notes(), labels="abc")] == ["b", "a"]


def test_a_class_beyond_the_labels_is_an_error_where_the_count_is_unknown(run):
    with pytest.raises(PlacerdError, match="labels names 1 classes, but the model has 2 or more"):
        run([final(300)], task="yolo", labels="a")


def test_labels_that_fit_a_classifier_replace_names_that_were_left_from_before_its_training(run):
    assert run([[-1, 2]], notes("classify"), labels="ab")[0]["label"] == "b"


@pytest.mark.parametrize("text", ["{0: 'fox',\n 1: 'hen',\n 2: 'gate'}", '["fox", "hen", "gate"]'])
def test_labels_may_be_a_literal_in_a_text_file(run, text):
    assert run([final(300)], task="yolo", labels=[text]) == THINGS
