"""Frigate names class numbers from a file of its own, which a swap of the model may outdate."""

import math

# After a timeout, Frigate greets again at once. Starting anew takes it longer than this.
MIN_RESTART_S = 2.0


class FrigateLabels:
    """Takes Frigate's labels to be those of the model that answered first after its start."""

    def __init__(self, timeout_s: float) -> None:
        self._timeout_s = timeout_s
        self._labels: dict[int, str] | None = None
        self._frame_s = -math.inf

    def note_frame(self, now_s: float) -> None:
        self._frame_s = now_s

    def note_greeting(self, now_s: float) -> None:
        if now_s - self._frame_s > self._timeout_s + MIN_RESTART_S:
            self._labels = None

    def match(self, labels: dict[int, str]) -> bool:
        if self._labels is None:
            self._labels = labels
        return labels == self._labels
