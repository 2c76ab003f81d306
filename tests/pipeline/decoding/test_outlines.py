import numpy as np
import pytest
from PIL import Image

from placerd.pipeline.decoding.outlines import outline
from tests.support.detectors import filled

Y, X = np.mgrid[:40, :60]
RADII = np.hypot(X - 25, Y - 20)
MASKS = {
    "disc": 15 - RADII,
    "ring": 5 - np.abs(RADII - 12),
    "pieces": np.maximum(6 - RADII, 4 - np.hypot(X - 45, Y - 10)),
    "at-the-edge": 10.5 - X,
    "noise": np.random.default_rng(0).normal(size=X.shape),
}


@pytest.mark.parametrize("box", [(0, 0, 240, 160), (30, 21, 191, 99)])
@pytest.mark.parametrize("name", MASKS)
def test_the_outline_encloses_the_enlarged_mask_inside_the_box(name, box):
    mask = np.float32(MASKS[name])
    expected = np.zeros((160, 240), bool)
    window = np.s_[box[1] : box[3], box[0] : box[2]]
    enlarged = Image.fromarray(mask).resize((240, 160), Image.Resampling.BILINEAR)
    expected[window] = np.asarray(enlarged)[window] > 0
    found = filled(outline(mask[None], np.ones(1), np.float32(box), (240, 160)), expected.shape)
    assert (found & expected).sum() / (found | expected).sum() > 0.98


def test_a_mask_that_is_empty_inside_the_box_has_no_outline():
    box = np.float32([200, 0, 240, 30])
    assert len(outline(MASKS["disc"][None], np.ones(1), box, (240, 160))) == 0
