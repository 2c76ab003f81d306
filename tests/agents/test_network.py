import numpy as np
import pytest

from placerd.agents.network import MAX_INPUT, Normaliser


def test_batches_of_any_size_give_the_statistics_of_all_their_rows():
    rows = np.random.default_rng(0).normal([1, -3], [0.5, 2], (200, 2)).astype(np.float32)
    normaliser = Normaliser.empty(2)
    for batch in np.split(rows, [1, 4, 150]):
        normaliser = normaliser.including(batch)

    assert normaliser(rows).mean(axis=0) == pytest.approx([0, 0], abs=1e-4)
    assert normaliser(rows).std(axis=0) == pytest.approx([1, 1], abs=1e-4)


def test_a_feature_that_never_moved_stays_bounded_when_it_does():
    normaliser = Normaliser.empty(1).including(np.zeros((10, 1), np.float32))

    assert normaliser(np.array([[0], [1]], np.float32)).tolist() == [[0], [MAX_INPUT]]
