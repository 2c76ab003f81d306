"""How many frames to hand over at once, so that they share the cost of waking a thread.

Python runs several times slower just after a model has filled the CPU's caches. Where frames take
only a few milliseconds, that would be a large part of their cost. So under load they go to the
worker, to its threads and to its peers in **batches**. The engine still gets them one by one.
"""

import time
from collections import deque

# A batch holds the frames of this long, which is also the longest that a result is held back.
BATCH_S = 0.025
MAX_BATCH_FRAMES = 8
# The rate is counted over this many batches, so that one clump of frames does not pass for a load.
_COUNTED_BATCHES = 4


class BatchSize:
    """Follows the rate of one flow of frames. It is 1 below 80 frames/s."""

    def __init__(self) -> None:
        self.frames = 1
        self._starts_s: deque[float] = deque(maxlen=_COUNTED_BATCHES * MAX_BATCH_FRAMES)

    def note_start(self, *, may_batch: bool) -> None:
        now_s = time.monotonic()
        self._starts_s.append(now_s)
        while self._starts_s[0] < now_s - _COUNTED_BATCHES * BATCH_S:
            self._starts_s.popleft()
        self.frames = max(1, len(self._starts_s) // _COUNTED_BATCHES) if may_batch else 1
