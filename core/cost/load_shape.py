"""The recent shape of the offered load: its peak, its level, and how it comes and goes."""

import math

from placerd.core.cost.estimators import WeightedMean
from placerd.core.objectives import blocked_ratio
from placerd.core.observation import Traffic

# In seconds during which frames come, so that a peak is still known after an idle night.
PEAK_MEMORY_S = 180.0
# The count of a shorter window says too little about the rate.
MIN_WINDOW_S = 0.4
# A burst is a spell in which the load is above this share of its peak.
BURST_ABOVE_RATIO = 0.4
USUAL_MEMORY_S = 45.0
# Frames that travel in batches may leave a window's two counts this far apart.
BATCHED_RATIO = 0.05


def counts_drops(traffic: Traffic) -> bool:
    """A live source counts the frames that it drops, so its rate is known. A client's is not."""
    kept_frames = max(1, traffic.backlog_frames) + BATCHED_RATIO * traffic.delivered_frames
    return traffic.offered_frames > traffic.delivered_frames + kept_frames


class LoadShape:
    """Rates are in frames/s, and all are 0 before the first frame."""

    def __init__(self) -> None:
        self.peak_fps = 0.0
        self.wanted_peak_fps = 0.0
        """The same, with a guess at the frames that clients kept back when they had to wait."""
        self.latest = WeightedMean(0.0, prior_weight=0.0, memory=0.4)
        self.recent = WeightedMean(0.0, prior_weight=0.0, memory=4.0)
        self.usual = WeightedMean(0.0, prior_weight=0.0, memory=USUAL_MEMORY_S)
        self.swing = WeightedMean(0.0, prior_weight=1.0, memory=USUAL_MEMORY_S)
        """How far the rate moves from one window to the next, beyond the one frame of rounding."""
        self.surges = WeightedMean(0.0, prior_weight=5.0, memory=USUAL_MEMORY_S)
        """Backlogs that begin in a second."""
        self.surged = False
        """A backlog began in the latest window."""
        self.silent_s = 0.0
        self.since_surge_s = math.inf
        self.in_burst = False
        self.spell_s = 0.0
        """The age of the present burst, or of the present lull."""
        self._previous_spell_s = {True: math.inf, False: math.inf}
        self._backlog_frames = 0

    @property
    def spell_progress(self) -> float:
        """`spell_s` over the length of the previous spell of its kind, or 0 without one."""
        return self.spell_s / self._previous_spell_s[self.in_burst]

    def observe(self, traffic: Traffic) -> None:
        window_s, frames = traffic.window_s, traffic.offered_frames
        self.surged = bool(window_s and traffic.backlog_frames and not self._backlog_frames)
        if not window_s:
            return
        self._backlog_frames = traffic.backlog_frames
        self.since_surge_s = 0.0 if self.surged else self.since_surge_s + window_s
        self.surges.add(self.surged / window_s, window_s)
        self.silent_s = 0.0 if frames else self.silent_s + window_s

        fps = frames / window_s
        self.swing.add(max(0.0, abs(fps - self.latest.value) - 1 / window_s), window_s)
        for mean in (self.latest, self.recent, self.usual):
            mean.add(fps, window_s)
        if frames:
            # One of the frames may be in this window only by rounding.
            sure_fps = (frames - 1) / max(window_s, MIN_WINDOW_S)
            kept = math.exp(-window_s / PEAK_MEMORY_S)
            self.peak_fps = max(kept * self.peak_fps, sure_fps, self.recent.value)
            unseen = 0.0 if counts_drops(traffic) else blocked_ratio(traffic)
            self.wanted_peak_fps = max(
                kept * self.wanted_peak_fps, sure_fps * (1 + unseen), self.peak_fps
            )
        self._time_spell(window_s)

    def _time_spell(self, window_s: float) -> None:
        in_burst = self.latest.value > BURST_ABOVE_RATIO * self.peak_fps
        if in_burst != self.in_burst:
            self._previous_spell_s[self.in_burst] = self.spell_s or math.inf
            self.in_burst, self.spell_s = in_burst, 0.0
        self.spell_s += window_s
