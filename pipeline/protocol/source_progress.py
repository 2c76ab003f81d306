"""How far a source has come. The source and the control process each keep count from its events."""

import numpy as np
from msgspec import Struct, field

# A watched file's mark is a hash of its path, size and time of change.
WATCH_MARK_BYTES = 8


class SourceProgress(Struct, kw_only=True):
    """Each new source process is given this after its settings, and goes on from it."""

    next_frame: int = 0
    mark: bytes = b""
    """Of the last frame that had its result, or was skipped as still."""
    watched: bytearray = field(default_factory=bytearray)
    """The marks, end to end, of a watched folder's files that have had their results."""
    finished: bool = False
    crashed: bool = False
    """The last process died, so this one starts by taking frames one at a time."""
    deadly: dict[bytes, str] = field(default_factory=dict)
    """What must be passed over, by its mark, with the error that it gets."""

    def note_result(self, frame: int, mark: bytes, *, watched: bool) -> None:
        self.next_frame = frame + 1
        self.note_done(mark, watched=watched)

    def note_done(self, mark: bytes, *, watched: bool) -> None:
        self.mark = mark
        # A loop tries the frame again next time, since the cause may have passed.
        self.deadly.pop(mark, None)
        if watched:
            self.watched += mark

    def forget(self, marks: bytes) -> None:
        known = np.frombuffer(bytes(self.watched), np.uint64)
        self.watched = bytearray(known[~np.isin(known, np.frombuffer(marks, np.uint64))].data)
