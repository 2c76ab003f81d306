"""Whether new weights really do better: two sets take turns on the running cluster."""

import math
import statistics

from placerd.agents.features import reward_unit

TURN_STEPS = 8
# The first step of a turn pays for undoing the other side's plan, so it counts for neither.
SETTLING_STEPS = 1
MIN_ROUNDS = 3
MAX_ROUNDS = 8
# The verdict is reviewed after every round, so the bar is higher than for a single test.
STANDARD_ERRORS_TO_WIN = 3.0
MIN_GAIN = 0.005


class Trial:
    """Rounds of one turn each. Who starts alternates, so that a slow drift favours neither."""

    def __init__(self) -> None:
        self._gains: list[float] = []
        self._rewards: list[float] = []
        """Of the round under way."""

    @property
    def challengers_turn(self) -> bool:
        return (len(self._rewards) < TURN_STEPS) == self._challenger_starts

    @property
    def gain(self) -> float:
        """The challenger's, as a share of the reward."""
        return statistics.fmean(self._gains)

    @property
    def challenger_won(self) -> bool | None:
        """None until it is decided. A draw goes to the weights in use."""
        rounds = len(self._gains)
        if rounds < MIN_ROUNDS:
            return None
        standard_error = statistics.stdev(self._gains) / math.sqrt(rounds)
        if self.gain > max(MIN_GAIN, STANDARD_ERRORS_TO_WIN * standard_error):
            return True
        return False if self.gain < MIN_GAIN or rounds >= MAX_ROUNDS else None

    def record(self, reward: float) -> None:
        self._rewards.append(reward)
        if len(self._rewards) < 2 * TURN_STEPS:
            return
        first = statistics.fmean(self._rewards[SETTLING_STEPS:TURN_STEPS])
        second = statistics.fmean(self._rewards[TURN_STEPS + SETTLING_STEPS :])
        lead = (first - second) / reward_unit((first + second) / 2)
        self._gains.append(lead if self._challenger_starts else -lead)
        self._rewards.clear()

    @property
    def _challenger_starts(self) -> bool:
        return len(self._gains) % 2 == 0
