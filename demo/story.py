"""What happens to the cluster, and when. The story changes only the world, never the plan."""

from msgspec import Struct

from placerd.demo.rig.relay import BYTES_PER_S_PER_MBPS

REAL_TIME_CONSTANT_S = 80.0
# A board then heats by up to 3 °C/s, which is the most that the guard is built for.
MIN_TIME_CONSTANT_S = 10.0
SLOW_LINK_RATIO = 1 / 25
# The cameras' rates in the last chapter, over what one board does alone.
BURST_RATIO, QUIET_RATIO = 1.3, 0.15


class Chapter(Struct, frozen=True):
    starts_at: float
    """As a share of the whole story."""
    title: str
    caption: str
    link_ratio: float = 1.0
    peer_fan_on: bool = True
    burst: bool = False
    """The peer's own camera has more frames than one board can take, and the head's has few."""


CHAPTERS = (
    Chapter(0.00, "healthy", "Two cool boards and a good link."),
    Chapter(0.13, "link fades", "The link fades to 4% of its rate.", link_ratio=SLOW_LINK_RATIO),
    Chapter(0.30, "link up", "The link recovers. Nobody tells the daemons."),
    Chapter(0.44, "fan stops", "The peer's fan stops, and it heats up.", peer_fan_on=False),
    Chapter(0.68, "fan back", "The fan runs again, and the peer cools."),
    Chapter(0.80, "burst", "The peer's own camera has a burst, and the head helps.", burst=True),
)


class Story(Struct, frozen=True, kw_only=True):
    length_s: float
    good_link_mbps: float

    @classmethod
    def scaled_to(cls, *, length_s: float, input_bytes: int, frame_s: float) -> "Story":
        """A good link carries an input in the time that this machine takes to compute one.

        The choice of cut then matters as much on a fast laptop as on a slow one.
        """
        matching_mbps = input_bytes / frame_s / BYTES_PER_S_PER_MBPS
        round_mbps = float(f"{matching_mbps:.1g}")
        return cls(length_s=length_s, good_link_mbps=min(1000.0, max(5.0, round_mbps)))

    @property
    def time_constant_s(self) -> float:
        """Of the boards' heating: short enough for one to overheat within its chapter."""
        return min(REAL_TIME_CONSTANT_S, max(MIN_TIME_CONSTANT_S, self.length_s / 9))

    @property
    def disclaimer(self) -> str:
        factor = REAL_TIME_CONSTANT_S / self.time_constant_s
        pace = f"{factor:.0f} times faster than" if factor >= 2 else "about as fast as"
        return f"The boards are virtual and heat {pace} real Pis."

    def chapter_at(self, elapsed_s: float) -> Chapter:
        return [c for c in CHAPTERS if c.starts_at * self.length_s <= elapsed_s][-1]

    def link_mbps(self, chapter: Chapter) -> float:
        return self.good_link_mbps * chapter.link_ratio
