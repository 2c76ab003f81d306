import numpy as np
import pytest
from numpy.lib.stride_tricks import sliding_window_view

from placerd.pipeline.quantizing import rounding


@pytest.mark.parametrize(("groups", "dilation", "block"), [(1, 1, 576), (1, 2, 20), (4, 1, 576)])
def test_weights_land_on_the_quantisers_levels_with_less_error_than_the_nearest(
    monkeypatch, groups, dilation, block
):
    monkeypatch.setattr(rounding, "BLOCK_WEIGHTS", block)
    rng = np.random.default_rng(0)
    weights = rng.normal(size=(8, 4 // groups, 3, 3)).astype(np.float32)
    weights[0] = 0
    seen, unseen = rng.normal(size=(2, 4, 24, 24)).cumsum(2).cumsum(3).astype(np.float32)
    rounder = rounding.Rounder(weights, groups=groups, dilations=(dilation, dilation))
    rounder.see(seen)
    rounded = rounder.rounded(127)

    def error(other):
        inputs = np.repeat(np.split(unseen, groups), 8 // groups, axis=0)
        windows = sliding_window_view(inputs, (2 * dilation + 1,) * 2, axis=(2, 3))
        windows = windows[..., ::dilation, ::dilation]
        return np.einsum("fcyxij,fcij->fyx", windows, other - weights).std()

    steps = np.abs(rounded).max(axis=(1, 2, 3), keepdims=True).clip(min=1e-9) / 127
    np.testing.assert_allclose(rounded / steps, (rounded / steps).round(), atol=1e-3)
    assert error(rounded) < 0.7 * error((weights / steps).round() * steps)
