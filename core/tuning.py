"""The few choices in the planner that no measurement settles."""

from msgspec import Struct

from placerd.core.observation import Goal


class Tuning(Struct, frozen=True, kw_only=True, forbid_unknown_fields=True):
    horizon_s: float = 6.0
    """A board may run as hard as leaves it under its limit this far ahead."""
    margin_c: float = 0.7
    """How far under the limit to aim, so that the guard seldom has to act."""
    switch_cost: float = 0.025
    """The relative gain that is worth building new sessions for."""
    link_memory_s: float = 1.5
    """The time constant of the bandwidth estimate. A collapse is believed at once."""
    link_caution: float = 1.0
    """To meet a target, count on a link being this many standard deviations slower."""
    headroom: float = 0.08
    """Capacity to keep above a target rate, as a share of it."""

    def headroom_for(self, goal: Goal) -> float:
        """Where frames may wait, their queue takes up the jitter, and half as much will do."""
        return self.headroom / 2 if goal.lets_frames_wait else self.headroom

    @property
    def latency_margin(self) -> float:
        """Queues make latency swing more than the rate does."""
        return 1 + 2 * self.headroom


DEFAULT_TUNING = Tuning()

TUNINGS: dict[str, Tuning] = {
    "default": DEFAULT_TUNING,
    "eager": Tuning(horizon_s=3.0, margin_c=0.0, switch_cost=0.01, link_memory_s=0.7),
    "steady": Tuning(horizon_s=30.0, switch_cost=0.08, link_memory_s=4.0),
    "lean": Tuning(link_caution=0.3, headroom=0.03),
    "careful": Tuning(margin_c=1.5, link_caution=1.5, headroom=0.16),
}
"""A spread of tunings, for finding the planner's best on a workload."""
