import numpy as np
import pytest

from placerd.core.errors import PlacerdError
from placerd.pipeline.describe import describe
from placerd.pipeline.protocol.description import TaskSettings
from placerd.pipeline.quantizing.agreement import AGREEMENTS
from placerd.pipeline.result_decoder import ResultDecoder
from tests.support import detectors, models
from tests.support.detectors import THINGS, extended, final, notes

HEN, FOX = THINGS


@pytest.fixture
def compared(tmp_path):
    def compared(metadata, *pairs):
        """Each pair holds the original's outputs and the copy's, without their batch."""
        path = detectors.save_model(tmp_path / "model.onnx", pairs[0][0], metadata)
        description = describe(models.open_graph(path), TaskSettings())
        agreement = AGREEMENTS[description.task](ResultDecoder(description))
        for pair in pairs:
            agreement.add(
                *({f"out{i}": np.array([o]) for i, o in enumerate(each)} for each in pair)
            )
        return agreement

    return compared


def test_a_classifier_agrees_where_its_best_class_is_the_same(compared):
    same, other = ([[-1, 2, 3]], [[-9, 0, 1]]), ([[-1, 2, 3]], [[-1, 3.1, 3]])
    assert compared(None, same, same, same, other).ratio() == 0.75


@pytest.mark.parametrize(("error", "expected"), [(0.4, 1), (0.6, 7 / 8)])
def test_errors_that_overturned_no_lead_are_expected_to_overturn_smaller_ones(
    compared, error, expected
):
    agreement = compared(None, *[([[-1, 0]], [[-1, error]])] * 4)
    assert (agreement.ratio(), agreement.expected_ratio()) == (1, expected)


@pytest.mark.parametrize(
    ("things", "ratio"),
    [
        ([HEN | {"box": [44, 60, 204, 220], "score": 0.3}, FOX], 1),
        ([HEN], 2 / 3),
        ([HEN, HEN, FOX], 4 / 5),
        ([HEN | {"class": 2}, FOX], 1 / 2),
        ([HEN | {"box": [120, 60, 280, 220]}, FOX], 1 / 2),
        ([], 0),
    ],
)
def test_a_detector_agrees_by_the_objects_that_have_a_partner(compared, things, ratio):
    assert compared(notes(end2end=True), ([final(9)], [final(9, things)])).ratio() == ratio


def test_the_same_boxes_do_not_agree_if_their_keypoints_or_masks_differ(compared):
    pose = notes("pose", end2end=True, kpt_shape=[1, 2])
    here, near, far = ([extended(final(9), [x, 80])] for x in (50, 52, 70))
    assert compared(pose, (here, near), (here, far)).ratio() == 0.5
    masks = np.stack([np.ones((48, 64)), np.tile(np.arange(64) % 16 - 11.5, (48, 1))])
    whole, stripe = ([extended(final(9), weights), masks] for weights in np.eye(2))
    assert compared(notes("segment", end2end=True), (whole, whole), (whole, stripe)).ratio() == 0.5


def test_finding_nothing_is_no_agreement(compared):
    with pytest.raises(PlacerdError, match="finds nothing"):
        compared(notes(end2end=True), ([final(9, [])], [final(9, [])])).ratio()
