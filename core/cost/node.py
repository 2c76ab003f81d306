"""One node as the cost model sees it at one moment: speed, power and heat at each clock level."""

import functools
import math
from typing import NamedTuple

from placerd.core.board import BoardSpec, Clocks
from placerd.core.cost.calibration import NodeCalibration
from placerd.core.observation import NodeView
from placerd.core.pins import pinned_clocks
from placerd.core.plan import Pin

MAX_LEVELS = 16
# Even a board that is over its limit works until its guard says otherwise.
MIN_DUTY = 0.05
# Keeps the times finite on a board that other models have filled.
MIN_SHARE = 1e-3
# Levels are coarse. One that is slightly too hot is made up for in the following periods.
HEAT_TOLERANCE = 1.02


class Level(NamedTuple):
    """What one setting of a node's clocks gives, with the guard's and the firmware's caps."""

    clocks: Clocks
    slowdown: float
    """Time for any work, over its time at the top clock."""
    heat: float
    """Dynamic power with every CPU busy, as a share of that at the top clock."""
    asked_heat: float
    """The same if the guard were to lift its ceiling."""


class NodeModel:
    def __init__(self, name: str, view: NodeView, learned: NodeCalibration, pin: Pin) -> None:
        board = view.board
        self.name = name
        self.slots = max(1, view.slots)
        self.slot_gain = learned.timing.slot_gain(self.slots)
        """A lone frame's time, over what a frame takes of the node when every slot is busy."""
        self.share = min(max(view.share, MIN_SHARE), 1.0)
        self._others_clocks = view.others_clocks or {}
        self.heating = learned.heating
        self.limit_c = board.temperature_limit_c
        self._spec = spec = board.spec
        self._dynamic_w = spec.power.busy_w - spec.power.idle_w
        self._exponent = learned.timing.exponent
        self._background_load = learned.background_load.value
        self._busy_load = learned.busy_load.value
        self._firmware_cap = self._cap = learned.firmware_cap
        verdict = board.verdict
        if verdict.ceiling_ratio < 1 or verdict.max_frequency_khz:
            self._cap = min(self._cap, spec.clock_ratio(verdict.allowed_clocks(spec)))
        self._heat_within_power_cap = math.inf
        if verdict.power_ratio < 1:
            self._heat_within_power_cap = verdict.power_ratio
        ladder = _ladder(spec)
        if pin.frequency_khz is not None or pin.clocks:
            pinned = (pinned_clocks(clocks, pin, name, spec) for clocks, _ in ladder)
            ladder = tuple({spec.clock_ratio(c): (c, spec.clock_ratio(c)) for c in pinned}.values())
        self.levels = [self._level(clocks, ratio) for clocks, ratio in ladder]
        """Slowest first. A node without cpufreq has one."""
        self.capped = self._cap < 1

    def level_of(self, clocks: Clocks) -> Level:
        return self._level(clocks, self._spec.clock_ratio(clocks))

    def heat(self, level: Level, busy_ratio: float) -> float:
        """`busy_ratio` is the share of its capacity in use."""
        # Frames overlap only once the node never rests. Until then each takes a lone frame's time.
        working_ratio = min(busy_ratio * max(1.0, self.slot_gain), max(1.0, busy_ratio))
        load_ratio = self._background_load + self._busy_load * working_ratio
        return level.heat * load_ratio if load_ratio < 1 else level.heat

    def power_w(self, heat: float) -> float:
        return self._spec.power.idle_w + self._dynamic_w * heat

    def busy_w(self, level: Level) -> float:
        """What working adds to the board's draw."""
        return self._dynamic_w * (self.heat(level, 1.0) - self.heat(level, 0.0))

    def allowed_heat(self, horizon_s: float, margin_c: float) -> float:
        """What the temperature limit and the power cap both allow."""
        if self.heating is None:
            return self._heat_within_power_cap
        cool = HEAT_TOLERANCE * self.heating.allowed_heat(self.limit_c - margin_c, horizon_s)
        return min(cool, self._heat_within_power_cap)

    def duty(self, level: Level, allowed_heat: float) -> float:
        """The share of the time that the node can work for this model without overheating."""
        if self.heat(level, self.share) <= allowed_heat:
            return self.share
        spare_load = allowed_heat / level.heat - self._background_load
        return min(self.share, max(MIN_DUTY, spare_load / self._busy_load))

    def fastest_level(self, allowed_heat: float, work_ratio: float = math.inf) -> Level:
        """The highest level that stays cool. `work_ratio` is how busy the top clock would be."""
        for level in reversed(self.levels):
            busy_ratio = min(self.share, work_ratio * level.slowdown)
            if self.heat(level, busy_ratio) <= allowed_heat and not self.leans_on_guard(
                level, busy_ratio, allowed_heat
            ):
                return level
        return self.levels[0]

    def leans_on_guard(self, level: Level, busy_ratio: float, allowed_heat: float) -> bool:
        """Whether only the guard's ceiling keeps this level from overheating the board."""
        if level.asked_heat == level.heat:
            return False
        return self.heat(level, busy_ratio) * level.asked_heat / level.heat > allowed_heat

    def thriftiest_level(self, allowed_heat: float, work_ratio: float) -> Level:
        """The level that keeps up for the least power, or the fastest if none does."""
        fastest = self.fastest_level(allowed_heat, work_ratio)
        best, least = fastest, math.inf
        for level in self.levels:
            busy_ratio = work_ratio * level.slowdown
            if busy_ratio <= self.share and (heat := self.heat(level, busy_ratio)) < least:
                best, least = level, heat
            if level is fastest:
                break
        return best

    def step(self, level: Level, steps: int) -> Level:
        """The level that many real changes of speed above or below `level`."""
        if steps < 0:
            slower = [other for other in self.levels if other.slowdown > level.slowdown]
            return slower[max(steps, -len(slower))] if slower else level
        faster = [other for other in self.levels if other.slowdown < level.slowdown]
        return faster[min(steps, len(faster)) - 1] if faster and steps else level

    def _level(self, clocks: Clocks, ratio: float) -> Level:
        if others := self._others_clocks:
            highest = {name: max(khz, others.get(name, 0)) for name, khz in clocks.items()}
            ratio = self._spec.clock_ratio(highest)
        real, asked = min(ratio, self._cap), min(ratio, self._firmware_cap)
        heat_exponent = self._spec.power.clock_exponent
        return Level(clocks, real**-self._exponent, real**heat_exponent, asked**heat_exponent)


@functools.lru_cache(maxsize=64)
def _ladder(spec: BoardSpec) -> tuple[tuple[Clocks, float], ...]:
    """Settings that move all of a board's domains together, each with its clock ratio."""
    ratios = spec.ceiling_ratios
    if len(ratios) > MAX_LEVELS:
        stride = (len(ratios) - 1) / (MAX_LEVELS - 1)
        ratios = [ratios[round(rung * stride)] for rung in range(MAX_LEVELS)]
    return tuple((clocks, spec.clock_ratio(clocks)) for clocks in map(spec.clocks_at, ratios))
