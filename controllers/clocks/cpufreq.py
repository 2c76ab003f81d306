"""The kernel's cpufreq policies: their levels, their limits, and how to change those."""

import errno
import os
from pathlib import Path

from msgspec import Struct

from placerd.core.board import Khz
from placerd.support import sysfs

CPU_FOLDER = "sys/devices/system/cpu"

# For drivers that take any frequency. Intel's steps are this size.
_STEP_KHZ = 100_000
_MAX_KHZ = 100_000_000
_MAX_LEVELS = 128


class Limits(Struct, frozen=True):
    floor_khz: Khz
    ceiling_khz: Khz


class CpufreqPolicy:
    """One `policyN` folder. While all its CPUs are offline, reads give None and writes EBUSY."""

    def __init__(self, root: Path, name: str) -> None:
        self.name = name
        self.folder = root / CPU_FOLDER / "cpufreq" / name
        self._root = root
        self._floor = self.folder / "scaling_min_freq"
        self._ceiling = self.folder / "scaling_max_freq"
        self._current = self.folder / "scaling_cur_freq"

    def cpus(self) -> list[int]:
        return sysfs.read_ints(self.folder / "related_cpus")

    def writable(self) -> bool:
        return all(os.access(path, os.W_OK) for path in (self._floor, self._ceiling))

    def current_khz(self) -> int | None:
        return _read_khz(self._current)

    def ceiling_khz(self) -> int | None:
        return _read_khz(self._ceiling)

    def limits(self) -> Limits | None:
        """The limits in effect, which include the kernel's own caps and can lag a write."""
        floor_khz, ceiling_khz = _read_khz(self._floor), self.ceiling_khz()
        return Limits(floor_khz, ceiling_khz) if floor_khz and ceiling_khz else None

    def levels_khz(self) -> list[int]:
        """All that the hardware offers, slowest first."""
        table = self._table_khz()
        low_khz = _read_khz(self.folder / "cpuinfo_min_freq")
        high_khz = _read_khz(self.folder / "cpuinfo_max_freq")
        if not table and low_khz and high_khz:
            table = [low_khz, *range((low_khz // _STEP_KHZ + 1) * _STEP_KHZ, high_khz, _STEP_KHZ)]
        # A boost clock is the hardware's maximum without being in the table.
        levels = sorted({*table, high_khz} if high_khz else set(table))
        while len(levels) > _MAX_LEVELS:
            levels = [*levels[:-1:2], levels[-1]]
        return levels

    def lasting_limits(self) -> Limits | None:
        """The limits without any cap that the kernel's cooling has put on them for the moment."""
        cap_before_khz = self.cooling_cap_khz()
        limits, levels = self.limits(), self.levels_khz()
        caps = [cap for cap in (cap_before_khz, self.cooling_cap_khz()) if cap is not None]
        if not (limits and levels and caps) or limits.ceiling_khz < min(caps):
            return limits
        floor_is_capped = limits.floor_khz >= limits.ceiling_khz
        return Limits(levels[0] if floor_is_capped else limits.floor_khz, levels[-1])

    def cooling_cap_khz(self) -> int | None:
        """The cap of the kernel's thermal driver: None without one, 0 if its size is unknown."""
        own_names = {f"cpufreq-cpu{cpu}" for cpu in self.cpus()}
        for device in sysfs.find(self._root / "sys/class/thermal", "cooling_device*"):
            state = sysfs.read_int(device / "cur_state") or 0
            kind = (sysfs.read_text(device / "type") or "") if state > 0 else ""
            if kind in own_names:
                table = self._table_khz()
                return table[-1 - state] if state < len(table) else 0
            # Older kernels, ACPI and older Jetsons do not say which CPUs a device slows.
            if kind.startswith(("thermal-cpufreq", "Processor", "cpu-balanced")):
                return 0
        return None

    def write(self, limits: Limits, *, previous: Limits | None = None) -> None:
        """Set the limits that differ from `previous`, never letting the floor pass the ceiling."""
        writes = []
        if previous is None or limits.ceiling_khz != previous.ceiling_khz:
            writes.append((self._ceiling, limits.ceiling_khz))
        if previous is None or limits.floor_khz != previous.floor_khz:
            writes.append((self._floor, limits.floor_khz))
        floor_khz = previous.floor_khz if previous else _read_khz(self._floor)
        if floor_khz and limits.ceiling_khz < floor_khz:
            writes.reverse()
        # A cap can hide the true floor. What an old kernel refuses then, it takes second.
        for path, value_khz in [write for write in writes if not _try_write(*write)]:
            sysfs.write_int(path, value_khz)

    def _table_khz(self) -> list[int]:
        table = sysfs.read_ints(self.folder / "scaling_available_frequencies")
        return sorted({khz for khz in table if 0 < khz <= _MAX_KHZ})


def find_policies(root: Path) -> list[CpufreqPolicy]:
    folders = sysfs.find(root / CPU_FOLDER / "cpufreq", "policy*")
    return [CpufreqPolicy(root, folder.name) for folder in folders if folder.name[6:].isdecimal()]


def _read_khz(path: Path) -> int | None:
    value_khz = sysfs.read_int(path)
    return value_khz if value_khz and 0 < value_khz <= _MAX_KHZ else None


def _try_write(path: Path, value_khz: int) -> bool:
    try:
        sysfs.write_int(path, value_khz)
    except OSError as error:
        if error.errno != errno.EINVAL:
            raise
        return False
    return True
