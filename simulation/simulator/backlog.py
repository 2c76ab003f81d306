"""The frames that have arrived at the head and found every route full."""

import math

# Before any frame waits, the routes take one more than they are working on.
SPARE_PLACES = 1.0
# A live source keeps one frame with the worker, and its newest one behind that. It drops the rest.
PLACES_PER_SOURCE = 2.0
_ROUNDING = 1e-9


class Backlog:
    """Frames are a fluid here, so `frames` need not be whole."""

    def __init__(self, source_count: int) -> None:
        self.frames = 0.0
        self._source_count = source_count
        self._most_frames = SPARE_PLACES + PLACES_PER_SOURCE * source_count

    @property
    def waiting_frames(self) -> float:
        return max(0.0, self.frames - SPARE_PLACES)

    @property
    def is_about_to_wait(self) -> bool:
        return self.frames == SPARE_PLACES

    @property
    def seen_frames(self) -> int:
        """The worker sees only the first waiting frame of each source."""
        return min(math.ceil(self.waiting_frames), self._source_count)

    def unchanged_for_s(self, growth_fps: float) -> float:
        """The time until it empties or fills, or until frames start or cease to wait."""
        marks = (0.0, SPARE_PLACES, self._most_frames)
        times_s = ((mark - self.frames) / growth_fps for mark in marks if growth_fps)
        return min((time_s for time_s in times_s if time_s > 0), default=math.inf)

    def grow(self, frames: float) -> float:
        """Add frames, or take them away. Returns how many had to be dropped."""
        wanted = self.frames + frames
        self.frames = min(max(wanted, 0.0), self._most_frames)
        if abs(self.frames - round(self.frames)) < _ROUNDING:
            self.frames = float(round(self.frames))
        return max(0.0, wanted - self._most_frames)
