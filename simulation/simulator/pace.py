"""How fast a node computes, with one frame or with several at once."""

import math

from msgspec import Struct

_ROUNDING = 1e-9


class Pace(Struct, frozen=True):
    """A node's speeds just now, against a Pi 4 at its top clock with nothing else to do.

    **Demand** is the frames per second that the node computes, times a lone frame's time. Up to 1
    each frame is alone. From there frames overlap, until at `full_gain` every slot is busy.
    """

    inference: float
    """Of a lone frame, which has every core."""
    cpu: float
    slots: int = 1
    full_gain: float = 1.0
    """The rate with a frame always waiting, over a lone frame's: slots, and the governor's rise."""
    duty_ratio: float = 1.0
    """The share of the time for which a power cap lets the worker work."""
    share: float = 1.0
    """The part of the node's capacity that other models leave."""

    def parallel_frames(self, demand: float) -> float:
        if demand >= self.full_gain - _ROUNDING:
            return self.slots
        if demand <= 1:
            return 1.0
        return float(self.slots ** math.log(demand, self.full_gain))

    def stretch(self, demand: float) -> float:
        """A frame's time in its stage, over a lone frame's."""
        return self.parallel_frames(demand) / min(max(1.0, demand), self.full_gain)
