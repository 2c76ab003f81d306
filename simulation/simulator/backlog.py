"""The frames that have arrived at the head and found every route full."""

import math

# Before any frame waits, the routes take one more than they are working on.
SPARE_PLACES = 1.0
_ROUNDING = 1e-9


class Backlog:
    """Frames are a fluid here, so `frames` need not be whole."""

    def __init__(self, source_count: int, waiting_places: int = 1) -> None:
        self.frames = 0.0
        self._most_seen_frames = max(source_count, waiting_places)
        # Behind those with the worker, a live source keeps its newest frame. It drops the rest.
        self._most_frames = SPARE_PLACES + self._most_seen_frames + source_count

    @property
    def waiting_frames(self) -> float:
        return max(0.0, self.frames - SPARE_PLACES)

    @property
    def is_about_to_wait(self) -> bool:
        return self.frames == SPARE_PLACES

    @property
    def seen_frames(self) -> int:
        """Those that wait in the worker, and not in their source."""
        return min(math.ceil(self.waiting_frames), self._most_seen_frames)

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
