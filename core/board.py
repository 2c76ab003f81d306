"""What a board is, and what it was doing at one moment."""

from collections.abc import Mapping
from typing import Annotated, Literal

from msgspec import Meta, Struct

Khz = Annotated[int, Meta(gt=0, le=100_000_000)]
Watts = Annotated[float, Meta(ge=0, le=100_000)]
Celsius = Annotated[float, Meta(ge=-100, le=200)]
Ratio = Annotated[float, Meta(ge=0, le=1)]
Count = Annotated[int, Meta(ge=0, le=2**62)]

Clocks = dict[str, Khz]
"""A level for each frequency domain, by the domain's name."""

ThrottleReason = Literal["under_voltage", "frequency_capped", "throttled", "soft_temperature_limit"]
Cap = Literal["power", "frequency"]

# At such a load a low clock is not the governor's doing.
NEVER_RESTS_ABOVE_RATIO = 0.9
MAX_FAN_RPM = 100_000


class FrequencyDomain(Struct, frozen=True, kw_only=True):
    """CPUs that share one clock: a cpufreq policy."""

    name: str
    frequencies_khz: Annotated[tuple[Khz, ...], Meta(min_length=1, max_length=256)]
    """The levels that placerd may use, slowest first."""
    cpu_count: Annotated[int, Meta(ge=1, le=4096)]

    def level_at_most(self, frequency_khz: float) -> int:
        """Round down to a level, as the kernel does with a ceiling."""
        allowed = (level for level in self.frequencies_khz if level <= frequency_khz)
        return max(allowed, default=self.frequencies_khz[0])


class PowerModel(Struct, frozen=True, kw_only=True):
    """An estimate of a whole board's draw."""

    idle_w: Watts
    busy_w: Watts
    """With every CPU busy at the top level."""
    clock_exponent: Annotated[float, Meta(ge=0, le=4)]
    """1 where the voltage is flat, nearer 3 where it rises with the clock."""

    def power_w(self, clock_ratio: float, load_ratio: float) -> float:
        dynamic_w = (self.busy_w - self.idle_w) * load_ratio
        return self.idle_w + dynamic_w * float(clock_ratio**self.clock_exponent)


class BoardSpec(Struct, frozen=True, kw_only=True):
    """What does not change while the daemon runs."""

    model: str
    domains: Annotated[tuple[FrequencyDomain, ...], Meta(max_length=512)]
    """Empty where placerd cannot set the clock."""
    power: PowerModel

    def clocks_at(self, clock_ratio: float) -> Clocks:
        """Each domain's highest level within `clock_ratio` of its top one."""
        # Half a kHz keeps a ratio that was computed from a level from rounding below it.
        return {
            domain.name: domain.level_at_most(clock_ratio * domain.frequencies_khz[-1] + 0.5)
            for domain in self.domains
        }

    @property
    def ceiling_ratios(self) -> list[float]:
        """Every argument of `clocks_at` at which some domain changes its level, lowest first."""
        ratios = {
            level_khz / domain.frequencies_khz[-1]
            for domain in self.domains
            for level_khz in domain.frequencies_khz
        }
        return sorted(ratios | {1.0})

    def clock_ratio(self, clocks: Mapping[str, int]) -> float:
        """All CPUs' cycles per second as a share of the most. A domain left out is at its top."""
        cycles = most = 0
        for domain in self.domains:
            top_khz = domain.frequencies_khz[-1]
            cycles += domain.cpu_count * clocks.get(domain.name, top_khz)
            most += domain.cpu_count * top_khz
        return cycles / most if most else 1.0


class Fan(Struct, frozen=True, kw_only=True):
    name: str
    rpm: Annotated[int, Meta(ge=0, le=MAX_FAN_RPM)] | None
    """None for a fan that cannot tell its speed."""
    duty_ratio: Ratio | None
    """How hard the kernel drives it."""
    stopped: bool = False
    """It stood still while it was driven, and has not turned since."""


class Reading(Struct, frozen=True, kw_only=True):
    """One look at the sensors."""

    temperature_c: Celsius | None
    """None without a sensor that can be believed."""
    actual_khz: Clocks
    """The real clocks, firmware throttling included."""
    limit_khz: Clocks
    throttled: tuple[ThrottleReason, ...] = ()
    load_ratio: Ratio
    """Of all CPUs, by all programs."""
    memory_available_bytes: Count
    power_w: Watts
    power_source: Literal["measured", "estimated"]
    fans: tuple[Fan, ...] = ()


class Caps(Struct, frozen=True, kw_only=True):
    """What the guard holds a board under, besides its temperature limit."""

    max_power_w: Annotated[float, Meta(gt=0)] | None = None
    max_frequency_khz: Annotated[float, Meta(gt=0)] | None = None


NO_CAPS = Caps()


class Verdict(Struct, frozen=True, kw_only=True):
    """What the guard allows."""

    ceiling_ratio: Ratio = 1.0
    """The highest clock, as an argument for `BoardSpec.clocks_at`."""
    shedding: bool = False
    """The lowest clock is too hot, so the node takes no work."""
    reason: Literal["heat", "no_temperature"] | None = None
    # Release 0.1.0 refuses a message with any other `reason`, so caps have fields of their own.
    capped_by: tuple[Cap, ...] = ()
    """The caps that hold the clock below its top level, or the work below full time."""
    duty_ratio: Annotated[float, Meta(gt=0, le=1)] = 1.0
    """The share of the time that the worker may work. Less than 1 only at the lowest level."""
    power_ratio: Ratio = 1.0
    """The power above idle that the cap lets last, as a share of all CPUs' at the top level."""
    max_frequency_khz: float | None = None
    """For every domain. `ceiling_ratio` says as much only where all have the same top level."""

    def allowed_clocks(self, spec: BoardSpec) -> Clocks:
        clocks = spec.clocks_at(self.ceiling_ratio)
        if self.max_frequency_khz is None:
            return clocks
        return {
            domain.name: domain.level_at_most(min(clocks[domain.name], self.max_frequency_khz))
            for domain in spec.domains
        }


class BoardState(Struct, frozen=True, kw_only=True):
    """All that a head knows about a board."""

    spec: BoardSpec
    reading: Reading
    verdict: Verdict
    temperature_limit_c: Celsius
    caps: Caps = NO_CAPS

    @property
    def working_clock_ratio(self) -> float:
        """A reading may catch the governor resting between frames, which run at the ceiling."""
        reading = self.reading
        at_work = reading.throttled or reading.load_ratio > NEVER_RESTS_ABOVE_RATIO
        working_khz = reading.actual_khz if at_work else reading.limit_khz
        return min(1.0, self.spec.clock_ratio(working_khz))


class ClockRequest(Struct, frozen=True, kw_only=True):
    """The levels that a plan wants on one board, before the guard has had its say."""

    clocks: Clocks
    """A domain left out gets its top level."""
    busy: bool
    """Frames are coming, and a floor at the level would spare each the governor's ramp."""
