"""Tells whether anything has moved, from a small grey picture of each frame.

Each picture is compared with the *background*, an average of the last few seconds. Slow changes of
light pass into the background unnoticed, and so does whatever stands still.

The picture's height, the least area and the highest threshold are Frigate's defaults.
"""

import math

import numpy as np

from placerd.pipeline.protocol.codecs import Array

GREY_SIZE = (160, 100)
MIN_MOVED_PIXELS = 10
BACKGROUND_S = 2.0
# A pixel has moved if it differs by this share of the picture's contrast, so that a dim scene at
# night needs less. The bounds are grey levels, of 255.
CONTRAST_RATIO = 0.08
CONTRAST_THRESHOLDS = (6.0, 20.0)
# And by this many standard deviations of the noise, up to the highest threshold.
NOISE_DEVIATIONS = 5.0
MAX_THRESHOLD = 30.0
# The whole picture may change this much at once, as when a camera corrects its exposure.
MAX_LIGHT_STEP = 20.0
# A normal distribution's standard deviation, over its median absolute deviation.
_DEVIATION_PER_MEDIAN = 1.48


class MotionDetector:
    def __init__(self) -> None:
        self._background: Array | None = None
        self._seen_s = 0.0

    def has_moved(self, grey: Array, now_s: float) -> bool:
        """Takes each picture in turn, at `GREY_SIZE`. Nothing has moved in the first."""
        picture = _blurred(grey)
        elapsed_s, self._seen_s = now_s - self._seen_s, now_s
        if self._background is None:
            self._background = picture
            return False
        change = picture - self._background
        light = _quantiles(change, 0.5)[0]
        noise = _DEVIATION_PER_MEDIAN * _quantiles(np.abs(change - light), 0.5)[0]
        dark, bright = _quantiles(self._background, 0.04, 0.96)
        threshold = max(
            _within(CONTRAST_RATIO * (bright - dark), *CONTRAST_THRESHOLDS),
            min(NOISE_DEVIATIONS * noise, MAX_THRESHOLD),
        )
        moved = np.abs(change - _within(light, -MAX_LIGHT_STEP, MAX_LIGHT_STEP)) > threshold
        self._background += change * -math.expm1(-elapsed_s / BACKGROUND_S)
        return bool(np.count_nonzero(moved) >= MIN_MOVED_PIXELS)


def _blurred(grey: Array) -> Array:
    """The mean of each 3 × 3 pixels."""
    values = grey.astype(np.float32)
    rows = values[:-2] + values[1:-1] + values[2:]
    return np.asarray((rows[:, :-2] + rows[:, 1:-1] + rows[:, 2:]) / 9)


def _quantiles(picture: Array, *shares: float) -> list[float]:
    """From a sample of the pixels, which is many times quicker than `np.quantile`."""
    ordered = np.sort(picture[::4, ::4], axis=None)
    return [float(ordered[int(share * len(ordered))]) for share in shares]


def _within(value: float, low: float, high: float) -> float:
    return min(max(value, low), high)
