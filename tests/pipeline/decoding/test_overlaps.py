import numpy as np
import pytest

from placerd.pipeline.decoding.overlaps import suppress


def overlap(first, second):
    shared = (np.minimum(first[2:], second[2:]) - np.maximum(first[:2], second[:2])).clip(0).prod()
    return shared / (np.prod(first[2:] - first[:2]) + np.prod(second[2:] - second[:2]) - shared)


@pytest.mark.parametrize("count", [0, 1, 64, 65, 200])
def test_a_box_stays_unless_a_better_one_of_its_class_that_stayed_overlaps_it(count):
    rng = np.random.default_rng(count)
    starts = rng.uniform(0, 60, (count, 2))
    corners = np.hstack([starts, starts + rng.uniform(20, 60, (count, 2))])
    classes = rng.integers(0, 2, count)
    kept = []
    for index, box in enumerate(corners):
        if all(classes[k] != classes[index] or overlap(corners[k], box) <= 0.45 for k in kept):
            kept.append(index)
    assert suppress(corners, classes, 0.45, 300) == kept
    assert suppress(corners, classes, 0.45, 7) == kept[:7]


def test_a_box_that_is_inside_out_ousts_nothing():
    corners = np.array([[0, 90, 90, 0], [10, 10, 20, 20]], float)
    assert suppress(corners, np.zeros(2, int), 0.45, 300) == [0, 1]
