"""The CPU's temperature, from the sensors that can be believed."""

import math
import re
from collections.abc import Sequence
from pathlib import Path

from placerd.core.errors import ConfigError
from placerd.core.problem import Problem
from placerd.support import sysfs

# Drivers report failure as -274 °C or -256 °C, and silicon has shut down long before 150 °C.
PLAUSIBLE_C = (-60.0, 150.0)
# A sensor is frozen if it holds one value for this long while another moves by this much,
FROZEN_BESIDE_OTHERS = (30.0, 8.0)
# or if it used to move and now holds one value through this many seconds' worth of full load.
FROZEN_AFTER_BUSY_S = 300.0
SEARCH_AGAIN_S = 30.0

_CPU = re.compile(r"cpu|core|x86_pkg_temp|k10temp|zenpower|bcm2835|^(soc|package)_thermal")
# On the same die, so good enough while the CPU's own sensors fail.
_SAME_CHIP = re.compile(r"^(soc\d*|tj)_therm")
# Often a constant, so never a stand-in for a sensor that has failed.
_LAST_RESORT = re.compile(r"^acpitz")


class Sensor:
    def __init__(self, name: str, path: Path) -> None:
        self.name = name
        self.path = path
        self.fault: str | None = None
        self._value_c: float | None = None
        self._has_moved = False
        self._still_s = self._still_busy_s = 0.0
        self._others_c = (math.inf, -math.inf)

    def read(self, elapsed_s: float, load_ratio: float) -> float | None:
        millidegrees = sysfs.read_int(self.path)
        if millidegrees is None:
            self.fault = "cannot be read"
        elif not PLAUSIBLE_C[0] * 1000 < millidegrees < PLAUSIBLE_C[1] * 1000:
            self.fault = "gives an absurd value"
        else:
            self._track(millidegrees / 1000, elapsed_s, load_ratio)
            self.fault = "is frozen" if self._frozen() else None
        return None if self.fault else self._value_c

    def compare(self, others_c: float) -> None:
        """Take note of what the other sensors say."""
        self._others_c = (min(self._others_c[0], others_c), max(self._others_c[1], others_c))

    def _track(self, value_c: float, elapsed_s: float, load_ratio: float) -> None:
        if value_c == self._value_c:
            self._still_s += elapsed_s
            self._still_busy_s += elapsed_s * load_ratio
            return
        self._has_moved = self._value_c is not None
        self._value_c, self._others_c = value_c, (math.inf, -math.inf)
        self._still_s = self._still_busy_s = 0.0

    def _frozen(self) -> bool:
        after_s, moved_c = FROZEN_BESIDE_OTHERS
        if self._still_s >= after_s and self._others_c[1] - self._others_c[0] >= moved_c:
            return True
        return self._has_moved and self._still_busy_s >= FROZEN_AFTER_BUSY_S


class Thermometer:
    """The hottest of the CPU's sensors, which are chosen by name and never by number."""

    def __init__(self, root: Path, names: Sequence[str] | None = None) -> None:
        self._root = root
        self._names = names
        self._read_s = self._searched_s = math.inf
        self._blind = False
        if names:
            _check_names(names, find_sensors(root))
        self.sensors, self._stand_ins = self._choose()

    def read(self, now_s: float, load_ratio: float) -> float | None:
        elapsed_s, self._read_s = max(0.0, now_s - self._read_s), now_s
        temperature_c = _hottest(self.sensors, elapsed_s, load_ratio)
        if temperature_c is None:
            temperature_c = _hottest(self._stand_ins, elapsed_s, load_ratio)
        self._blind = temperature_c is None
        if self._blind:
            self._search_again(now_s)
        return temperature_c

    @property
    def problems(self) -> list[Problem]:
        if not self.sensors:
            return [_NO_SENSOR]
        faults = "; ".join(f"{s.name} {s.fault}" for s in self.sensors if s.fault)
        if self._blind:
            message = f"There is no temperature ({faults}), so the clock is held at its lowest."
            return [Problem(code="no_temperature", message=message, fix=_CHOOSE_ANOTHER)]
        if faults:
            message = f"A temperature sensor is being ignored: {faults}."
            return [Problem(code="bad_sensor", message=message, fix=_CHOOSE_ANOTHER)]
        return []

    def _choose(self) -> tuple[list[Sensor], list[Sensor]]:
        sensors = find_sensors(self._root)
        if self._names:
            return [s for s in sensors if any(_is_called(s, name) for name in self._names)], []
        cpu, same_chip, last_resort = (
            [sensor for sensor in sensors if pattern.search(_device(sensor))]
            for pattern in (_CPU, _SAME_CHIP, _LAST_RESORT)
        )
        # A package's sensor already reports its hottest core.
        cpu = [sensor for sensor in cpu if "/Core " not in sensor.name] or cpu
        # AMD's Tctl is for fans, and up to 27 °C above the truth where there is a Tdie beside it.
        if any(sensor.name.endswith("/Tdie") for sensor in cpu):
            cpu = [sensor for sensor in cpu if not sensor.name.endswith("/Tctl")]
        return (cpu, same_chip) if cpu else (same_chip or last_resort, [])

    def _search_again(self, now_s: float) -> None:
        """A driver may load late, or come back under another number."""
        self._searched_s = min(self._searched_s, now_s)
        if now_s - self._searched_s < SEARCH_AGAIN_S:
            return
        self._searched_s = now_s
        sensors, stand_ins = self._choose()
        if sensors and [s.path for s in sensors] != [s.path for s in self.sensors]:
            self.sensors, self._stand_ins, self._blind = sensors, stand_ins, False


_CHOOSE_ANOTHER = "`placerd doctor` lists the sensors; choose with hardware.temperature_sensors."
_NO_SENSOR = Problem(
    code="no_temperature_sensor",
    message="No CPU temperature sensor was found, so the temperature limit is not enforced.",
    fix=f"That is normal in a virtual machine. {_CHOOSE_ANOTHER}",
)


def find_sensors(root: Path) -> list[Sensor]:
    """Every thermal zone by its type, and every other hwmon input as `device` or `device/label`."""
    sensors = [
        Sensor(kind, zone / "temp")
        for zone in sysfs.find(root / "sys/class/thermal", "thermal_zone*")
        if (kind := sysfs.read_text(zone / "type"))
    ]
    zones = {_device(sensor) for sensor in sensors}
    for name, folder in sysfs.hwmon_devices(root):
        if _plain(name) in zones:
            continue
        for path in sysfs.find(folder, "temp*_input"):
            label = sysfs.read_text(folder / path.name.replace("input", "label"))
            sensors.append(Sensor(f"{name}/{label}" if label else name, path))
    return sensors


def _hottest(sensors: list[Sensor], elapsed_s: float, load_ratio: float) -> float | None:
    values_c = {sensor: sensor.read(elapsed_s, load_ratio) for sensor in sensors}
    believed_c = {sensor: value for sensor, value in values_c.items() if value is not None}
    for sensor in believed_c:
        if others_c := [value for other, value in believed_c.items() if other is not sensor]:
            sensor.compare(sum(others_c) / len(others_c))
    return max(believed_c.values(), default=None)


def _check_names(names: Sequence[str], sensors: list[Sensor]) -> None:
    for name in names:
        if not any(_is_called(sensor, name) for sensor in sensors):
            known = ", ".join(dict.fromkeys(sensor.name for sensor in sensors)) or "none"
            raise ConfigError(
                f"hardware.temperature_sensors: this board has no '{name}'. It has: {known}"
            )


def _is_called(sensor: Sensor, name: str) -> bool:
    return _plain(name) in (_plain(sensor.name), _device(sensor))


def _device(sensor: Sensor) -> str:
    return _plain(sensor.name.partition("/")[0])


def _plain(name: str) -> str:
    """hwmon spells the zone `cpu-thermal` as `cpu_thermal`."""
    return name.lower().replace("-", "_")
