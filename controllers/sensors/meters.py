"""A board's draw: from an INA2xx or INA3221 chip or RAPL, or else from an estimate."""

import time
from collections.abc import Callable
from pathlib import Path
from typing import Protocol

from placerd.core.board import PowerModel
from placerd.support import sysfs

POLL_PERIOD_S = 1.0

_MAX_POWER_W = 10_000
# Rails that feed a Jetson's others, which must not be added to them.
_INPUT_RAILS = ("VDD_IN", "POM_5V_IN")
# Rough figures for a board with nothing attached; whatever shows one calls it an estimate. A Pi
# 5's are fitted to Manu Nicholas Jacob's measurements of inference. A Pi 4's exponent follows from
# its core voltage, which is flat up to 1500 MHz in Thomas Kaiser's sbc-bench results.
_MODELS = {
    "Raspberry Pi 5": PowerModel(idle_w=2.55, busy_w=7.6, clock_exponent=1.3),
    "Compute Module 5": PowerModel(idle_w=2.55, busy_w=7.6, clock_exponent=1.3),
    "Raspberry Pi 4": PowerModel(idle_w=2.7, busy_w=6.4, clock_exponent=1.0),
    "Compute Module 4": PowerModel(idle_w=2.7, busy_w=6.4, clock_exponent=1.0),
    "Raspberry Pi 3": PowerModel(idle_w=1.9, busy_w=5.1, clock_exponent=1.3),
    "Raspberry Pi Zero 2": PowerModel(idle_w=0.6, busy_w=2.9, clock_exponent=1.3),
    "Orin": PowerModel(idle_w=5.0, busy_w=10.0, clock_exponent=1.7),
    "ROCK 5": PowerModel(idle_w=2.0, busy_w=11.0, clock_exponent=1.7),
}


def model_for(board_model: str, cpu_count: int = 4) -> PowerModel:
    """The model for a board of this name, or a guess from its number of CPUs."""
    for name, model in _MODELS.items():
        if name in board_model:
            return model
    return PowerModel(idle_w=3.0, busy_w=3.0 + 2.0 * cpu_count, clock_exponent=1.7)


class PowerMeter(Protocol):
    name: str

    def read_w(self) -> float | None: ...


class Ina2xx:
    def __init__(self, name: str, folder: Path) -> None:
        self.name = name
        self._path = folder / "power1_input"

    def read_w(self) -> float | None:
        return _plausible((sysfs.read_int(self._path) or 0) / 1e6)


class Ina3221:
    """Three channels and no power file. Channel 4 and up are shunt voltages and sums."""

    name = "ina3221"

    def __init__(self, folder: Path) -> None:
        self._folder = folder
        labels = {channel: sysfs.read_text(folder / f"in{channel}_label") for channel in (1, 2, 3)}
        inputs = [channel for channel, label in labels.items() if label in _INPUT_RAILS]
        self._channels = inputs or list(labels)

    def read_w(self) -> float | None:
        microwatts = sum(
            (sysfs.read_int(self._folder / f"in{channel}_input") or 0)
            * (sysfs.read_int(self._folder / f"curr{channel}_input") or 0)
            for channel in self._channels
        )
        return _plausible(microwatts / 1e6)


class Rapl:
    """The CPU packages' energy counters. Their subzones, such as `core`, are already in them."""

    name = "rapl"

    def __init__(self, packages: list[Path], clock: Callable[[], float]) -> None:
        self._clock = clock
        self._counters = [package / "energy_uj" for package in packages]
        self._ranges_uj = [sysfs.read_int(p / "max_energy_range_uj") or 0 for p in packages]
        self._last: tuple[float, list[int | None]] | None = None

    def read_w(self) -> float | None:
        now_s, counts_uj = self._clock(), [sysfs.read_int(path) for path in self._counters]
        last, self._last = self._last, (now_s, counts_uj)
        if last is None or now_s <= last[0]:
            return None
        energy_uj = 0
        for before, after, range_uj in zip(last[1], counts_uj, self._ranges_uj, strict=True):
            if before is None or after is None:
                return None
            energy_uj += after - before + (range_uj if after < before else 0)
        return _plausible(energy_uj / 1e6 / (now_s - last[0]))


def find_meter(root: Path, clock: Callable[[], float] = time.monotonic) -> PowerMeter | None:
    for name, folder in sysfs.hwmon_devices(root):
        if name == "ina3221":
            return Ina3221(folder)
        if name.startswith("ina2"):
            return Ina2xx(name, folder)
    packages = [
        zone
        for zone in sysfs.find(root / "sys/class/powercap", "intel-rapl:*")
        if (sysfs.read_text(zone / "name") or "").startswith("package")
        # Only root may read it.
        and sysfs.read_int(zone / "energy_uj") is not None
    ]
    return Rapl(packages, clock) if packages else None


def _plausible(power_w: float) -> float | None:
    return power_w if 0 < power_w < _MAX_POWER_W else None
