"""How long one node takes for any stage at any clock, learned from the stages that it has run.

    time = profile's time × node's factor × region's factor × clock ratio ** −exponent

That is for a lone frame. With n frames at once, each takes n ** −slot exponent of that from the
node, because threads that share a frame wait for each other and separate frames do not.

The node's factor moves quickly, as when another program starts. Those of the model's regions move
slowly, and take up what is special about a stage: fusion, caches, a different kind of processor.
"""

import math

import numpy as np

from placerd.core.board import BoardSpec
from placerd.core.cost.estimators import Floats, Kalman
from placerd.core.profile import ModelProfile

REGIONS = 6
# From 600 to 1500 MHz, CNNs on a Pi 4 speed up 1.7 to 2.4 times: exponents of 0.6 to 0.95.
PRIOR_EXPONENT = 0.87
# A Pi 5's four cores wait for memory. Five CNNs had 0.38 to 0.65, but 0.9 on one thread.
PI5_PRIOR_EXPONENT = 0.5
PI5_MODELS = ("Raspberry Pi 5", "Compute Module 5")
MIN_EXPONENT, MAX_EXPONENT = 0.2, 1.1
# Four threads give a Pi 5 2.2 times the speed of one. Four frames are assumed to give 2.9 times.
PRIOR_SLOT_EXPONENT = 0.2
# The state is the log of the node's factor, two exponents, and the logs of the regions' factors.
PRIOR_DEVIATION = np.array([0.4, 0.15, 0.3, *[0.12] * REGIONS])
DRIFT_PER_S = np.array([0.03, 0.002, 0.002, *[0.002] * REGIONS]) ** 2
FRAME_DEVIATION = 0.12
WINDOW_DEVIATION = 0.02
# A node that was dropped for being slow shows nothing new. Forgetting gets it another try.
FORGET_UNUSED_S = 60.0
MIN_BLOCK_S = 1e-7


class BlockTimes:
    """A profile's times, at the clock at which it was measured, grouped into regions."""

    def __init__(self, profile: ModelProfile) -> None:
        times_s = np.array([block.time_ms / 1000 for block in profile.blocks])
        times_s = np.maximum(times_s, MIN_BLOCK_S)
        middles = (np.cumsum(times_s) - times_s / 2) / times_s.sum()
        by_region = np.zeros((len(times_s) + 1, REGIONS))
        by_region[np.arange(len(times_s)) + 1, (middles * REGIONS).astype(int)] = times_s
        self.elapsed_s: Floats = by_region.cumsum(axis=0)
        """By split and region, the time of the blocks before that split."""
        self.log_clock_ratio = math.log(profile.clock_ratio)


class NodeTiming:
    def __init__(self, slowness: float, spec: BoardSpec) -> None:
        self._prior = math.log(slowness)
        is_pi5 = any(name in spec.model for name in PI5_MODELS)
        exponent = PI5_PRIOR_EXPONENT if is_pi5 else PRIOR_EXPONENT
        prior = np.array([self._prior, exponent, PRIOR_SLOT_EXPONENT, *[0.0] * REGIONS])
        self._filter = Kalman(prior, PRIOR_DEVIATION)

    @property
    def exponent(self) -> float:
        return min(max(float(self._filter.mean[1]), MIN_EXPONENT), MAX_EXPONENT)

    @property
    def slowness(self) -> float:
        return math.exp(self._filter.mean[0])

    def slot_gain(self, slots: int) -> float:
        """The node's rate with that many frames at once, over its rate with one at a time."""
        return float(slots ** min(max(self._filter.mean[2], -1.0), 1.0))

    def elapsed_s(self, blocks: BlockTimes) -> Floats:
        """By split, a lone frame's time for the blocks before it, at this node's top clock."""
        state = self._filter.mean
        factors: Floats = np.exp(state[3:] + (state[0] + self.exponent * blocks.log_clock_ratio))
        return blocks.elapsed_s @ factors

    def wait(self, elapsed_s: float, slowness: float, *, used: bool) -> None:
        """Let time pass. `slowness` is the first guess, which may have been revised."""
        self._filter.drift(DRIFT_PER_S * elapsed_s)
        excess = self._filter.mean[0] - self._prior
        if not used and excess > 0:
            excess *= math.exp(-elapsed_s / FORGET_UNUSED_S)
        if not used:
            self._prior = math.log(slowness)
        self._filter.mean[0] = self._prior + excess

    def learn(
        self,
        regions_s: Floats,
        measured_s: float,
        *,
        frames: int,
        parallel_frames: float = 1.0,
        log_slowdown: float,
        clock_doubt: float,
    ) -> None:
        """Correct from a stage's mean time, given the profile's time for it in each region.

        `log_slowdown` is the log of the profile's clock over the real one, and `clock_doubt` is
        how far off that may be because the clock changed within the window.
        """
        state = self._filter.mean
        parts = regions_s * np.exp(state[3:])
        total_s = float(parts.sum())
        log_factors = np.array((1.0, log_slowdown, -math.log(parallel_frames)))
        error = math.log(measured_s / total_s) - float(state[:3] @ log_factors)
        noise = FRAME_DEVIATION**2 / frames + WINDOW_DEVIATION**2 + clock_doubt**2
        gradient = np.concatenate((log_factors, parts / total_s))
        if error**2 > 9 * noise:
            # A sudden change is the node's, not the model's or the clock's.
            self._filter.drift(np.eye(1, len(state))[0] * error**2 / 4)
        self._filter.correct(error, gradient, noise)
