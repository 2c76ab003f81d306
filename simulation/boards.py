"""The boards and coolings that the simulator knows. `benchmarks/fit_simulator.py` refits them.

Heating is fitted to stressberry's logs (Nico Schlömer and contributors), and voltage and power to
sbc-bench's (Thomas Kaiser and submitters). A Pi 5's speed and power are fitted to Manu Nicholas
Jacob's measurements, and its heat sink to Aayush Marasini's. docs/internals/simulation.md says
which figures are assumed.
"""

import math

from msgspec import Struct
from msgspec.structs import replace

from placerd.core.board import BoardSpec, FrequencyDomain, PowerModel

DOMAIN = "policy0"
GIB = 1 << 30
# From 600 to 1500 MHz, CNNs on a Pi 4 sped up 1.7 to 2.4 times.
PI4_CLOCK_EXPONENT = 0.85


class Cooling(Struct, frozen=True):
    """A board's answer to full load: the chip warms in seconds, what it is fixed to in minutes."""

    idle_c: float
    chip_rise_c: float
    chip_time_s: float
    case_rise_c: float
    case_time_s: float
    fan_gain: float = 0.0
    """For a fan that steps with the temperature: at full speed the case sheds heat 1 + this times
    as fast. The other figures are for the fan at rest."""

    @property
    def rise_c(self) -> float:
        return self.chip_rise_c + self.case_rise_c

    def scaled(self, heat_ratio: float) -> "Cooling":
        """The same cooling on a board that makes `heat_ratio` times the heat."""
        return replace(
            self,
            chip_rise_c=heat_ratio * self.chip_rise_c,
            case_rise_c=heat_ratio * self.case_rise_c,
        )


COOLINGS = {
    "rpi3b+-flirc": Cooling(43.9, 8.3, 4.1, 11.2, 214),
    "rpi3b-fasttech": Cooling(37.1, 6.9, 3.5, 6.7, 263),
    "rpi3b-naked": Cooling(46.6, 17.6, 6.6, 19.1, 104),
    "rpi4b-JohBod-kksb": Cooling(43.2, 6.0, 3.0, 4.5, 69),
    "rpi4b-argon-one": Cooling(36.5, 8.7, 3.0, 7.4, 141),
    "rpi4b-armor": Cooling(35.3, 6.8, 2.2, 22.0, 600),
    "rpi4b-coolipi-fan-off": Cooling(36.2, 4.0, 1.0, 5.5, 397),
    "rpi4b-coolipi-fan-on": Cooling(27.4, 3.6, 1.0, 1.9, 84),
    "rpi4b-flirc": Cooling(37.5, 6.5, 3.0, 10.0, 323),
    "rpi4b-icetower-fan-off": Cooling(33.3, 6.0, 2.6, 17.2, 397),
    "rpi4b-icetower-fan-on": Cooling(27.9, 5.5, 2.2, 2.7, 84),
    "rpi4b-stock": Cooling(46.7, 10.5, 6.6, 15.6, 115),
}

PI5_HEAT_SINK = Cooling(46.9, 9.0, 3.0, 34.8, 359.9)
PI5_FAN = replace(PI5_HEAT_SINK, fan_gain=2.8)

# Assumed: a machine whose own fans keep it far from any limit.
SERVER_COOLING = Cooling(35.0, 10.0, 3.0, 10.0, 60)


class BoardKind(Struct, frozen=True, kw_only=True):
    name: str
    volts_by_khz: dict[int, float]
    """Core voltage at each level, slowest first."""
    base_w: float
    """The part of the draw that no clock changes."""
    idle_w: float
    busy_w: float
    """Like `idle_w`, at the top level."""
    speed: float
    """At inference, against a Pi 4 at 1500 MHz."""
    cpu_speed: float
    """At encoding tensors and building sessions, which no accelerator helps with."""
    memory_bytes: int
    cpu_count: int = 4
    soft_limit: tuple[float, int] | None = None
    """From this temperature on, the firmware allows only this many kHz."""
    memory_w: float = 0.0
    """The part of `busy_w` that comes with work, but that no clock changes."""
    clock_exponent: float = PI4_CLOCK_EXPONENT
    """A typical model's speed goes with the clock to this power."""
    slots: int = 1
    """How many frames it computes at once. `speed` is that of a lone frame."""
    has_meter: bool = False

    @property
    def levels_khz(self) -> tuple[int, ...]:
        return tuple(self.volts_by_khz)

    @property
    def rest_w(self) -> float:
        """Idle at the lowest level."""
        return self.idle_at_w(self.levels_khz[0])

    def idle_at_w(self, level_khz: int) -> float:
        return self.base_w + (self.idle_w - self.base_w) * self.switching_ratio(level_khz)

    def busy_at_w(self, level_khz: int) -> float:
        steady_w = self.base_w + self.memory_w
        return steady_w + (self.busy_w - steady_w) * self.switching_ratio(level_khz)

    def switching_ratio(self, level_khz: int) -> float:
        """Frequency times voltage squared, as a share of that at the top level."""
        top_khz = max(self.volts_by_khz)
        return (
            level_khz / top_khz * (self.volts_by_khz[level_khz] / self.volts_by_khz[top_khz]) ** 2
        )

    def spec(self, *, has_cpufreq: bool) -> BoardSpec:
        """What a daemon would know. Its power model is only a smooth sketch of the truth."""
        domain = FrequencyDomain(
            name=DOMAIN, frequencies_khz=self.levels_khz, cpu_count=self.cpu_count
        )
        lowest_khz, top_khz = self.levels_khz[0], self.levels_khz[-1]
        exponent = 1.0
        if lowest_khz < top_khz:
            work_ratio = (self.busy_at_w(lowest_khz) - self.base_w) / (self.busy_w - self.base_w)
            exponent = math.log(work_ratio, lowest_khz / top_khz)
        power = PowerModel(idle_w=self.rest_w, busy_w=self.busy_w, clock_exponent=exponent)
        return BoardSpec(model=self.name, domains=(domain,) if has_cpufreq else (), power=power)


def _steps(first_mhz: int, *volts: float) -> dict[int, float]:
    return {(first_mhz + 100 * step) * 1000: level for step, level in enumerate(volts)}


PI3 = BoardKind(
    name="Raspberry Pi 3 Model B Plus",
    volts_by_khz=_steps(600, 1.2, *[1.231] * 6, 1.325, 1.325),
    base_w=1.6,
    idle_w=2.3,
    busy_w=5.1,
    speed=0.45,
    cpu_speed=0.45,
    memory_bytes=GIB * 6 // 10,
    soft_limit=(60.0, 1_200_000),
    slots=4,
)

PI4_BOOSTED = BoardKind(
    name="Raspberry Pi 4 Model B at 1800 MHz",
    volts_by_khz=_steps(600, *[0.844] * 10, 0.866, 0.888, 0.910),
    base_w=2.5,
    idle_w=3.61,
    busy_w=5.71,
    speed=1.17,
    cpu_speed=1.2,
    memory_bytes=3 * GIB,
    slots=4,
)

# The metered board's draw, carried down to 1500 MHz by its frequency and voltage.
PI4 = replace(
    PI4_BOOSTED,
    name="Raspberry Pi 4 Model B",
    volts_by_khz=_steps(600, *[0.844] * 10),
    idle_w=3.30,
    busy_w=4.80,
    speed=1.0,
    cpu_speed=1.0,
)

PI5 = BoardKind(
    name="Raspberry Pi 5 Model B",
    volts_by_khz=_steps(1500, 0.72, 0.76, 0.77, 0.785, 0.8, 0.815, 0.825, 0.84, 0.855, 0.87),
    base_w=2.30,
    idle_w=2.85,
    busy_w=7.61,
    memory_w=1.02,
    clock_exponent=0.50,
    speed=3.5,
    cpu_speed=2.6,
    memory_bytes=7 * GIB,
    slots=4,
    has_meter=True,
)

# With `pipeline.threads` set to a number, a board computes one frame at a time.
PI5_BY_THREADS = {
    1: replace(PI5, slots=1, speed=1.58, clock_exponent=0.89, busy_w=4.37, memory_w=0.06),
    2: replace(PI5, slots=1, speed=2.76, clock_exponent=0.81, busy_w=5.91, memory_w=0.0),
    4: replace(PI5, slots=1),
}

GPU_SERVER = BoardKind(
    name="GPU server",
    volts_by_khz={3_000_000: 1.0},
    base_w=45.0,
    idle_w=45.0,
    busy_w=180.0,
    speed=40.0,
    cpu_speed=6.0,
    memory_bytes=16 * GIB,
    cpu_count=16,
)
