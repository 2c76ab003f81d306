"""A Raspberry Pi's firmware, which throttles the CPU while sysfs goes on showing full speed."""

import re
import shutil
import subprocess
from pathlib import Path

from msgspec import Struct

from placerd.controllers.clocks.cpufreq import CpufreqPolicy
from placerd.core.board import ThrottleReason
from placerd.core.problem import Problem
from placerd.support import sysfs

POLL_PERIOD_S = 5.0

# In the order of their bits. The same order from bit 16 up says what has happened before.
REASONS: tuple[ThrottleReason, ...] = (
    "under_voltage",
    "frequency_capped",
    "throttled",
    "soft_temperature_limit",
)
_UNDER_VOLTAGE, _SOFT_LIMIT = 0b0001, 0b1000
# The soft limit's clock is known. Under these, even an idle CPU's may be all that is allowed.
_HELD_AT_ANY_CLOCK = 0b0111

SOFT_LIMIT_C = 60.0
SOFT_LIMIT_KHZ = 1_200_000
_HAS_SOFT_LIMIT = re.compile(r"Raspberry Pi 3 Model [AB] Plus")
_HAS_PMIC = re.compile(r"Raspberry Pi (Compute Module )?5")

_TIMEOUT_S = 2.0
_RAIL = re.compile(r"(\w+)_([AV]) +(?:current|volt)\(\d+\)=(\d+(?:\.\d+)?)[AV]")


class FirmwareState(Struct, frozen=True, kw_only=True):
    flags: int | None = None
    held_at_khz: int | None = None
    """The real clock, where that is not the one that the kernel asked for."""
    power_w: float | None = None

    @property
    def throttled(self) -> tuple[ThrottleReason, ...]:
        return _reasons(self.flags or 0)

    @property
    def throttled_before(self) -> tuple[ThrottleReason, ...]:
        return _reasons((self.flags or 0) >> 16)


class Firmware:
    def __init__(self, root: Path, board_model: str, vcgencmd: str | None) -> None:
        self.has_soft_limit = bool(_HAS_SOFT_LIMIT.search(board_model))
        self._has_pmic = bool(_HAS_PMIC.search(board_model))
        self._vcgencmd = vcgencmd
        self._policy = CpufreqPolicy(root, "policy0")
        self._flag_files = sysfs.find(root / "sys/devices/platform", "soc*/*firmware/get_throttled")
        self._alarm_files = [
            folder / "in0_lcrit_alarm"
            for name, folder in sysfs.hwmon_devices(root)
            if name == "rpi_volt"
        ]
        self._failure: str | None = None

    def read(self) -> FirmwareState:
        """Starts up to three processes, so call it from a `Poller`."""
        flags = self._ask_number(r"throttled=(0x[0-9a-fA-F]{1,8})\b", "get_throttled")
        if flags is None:
            return FirmwareState(flags=self._flags_from_sysfs())
        return FirmwareState(
            flags=flags,
            held_at_khz=self._held_at_khz(throttled=bool(flags & _HELD_AT_ANY_CLOCK)),
            power_w=pmic_power_w(self._ask("pmic_read_adc")) if self._has_pmic else None,
        )

    def with_soft_limit(self, state: FirmwareState, temperature_c: float | None) -> FirmwareState:
        """Fill in what a 3B+ does at 60 °C, where the firmware could not be asked."""
        if not self.has_soft_limit or state.held_at_khz:
            return state
        flags = state.flags or 0
        if not self._flag_files and self._cannot_ask and (temperature_c or 0) >= SOFT_LIMIT_C:
            flags |= _SOFT_LIMIT
        if not flags & _SOFT_LIMIT:
            return state
        return FirmwareState(flags=flags, held_at_khz=SOFT_LIMIT_KHZ)

    def problems(self, state: FirmwareState) -> list[Problem]:
        problems = []
        if self._failure:
            problems.append(
                Problem(
                    code="no_vcgencmd",
                    message=f"The real clock cannot be read: {self._failure}.",
                    fix="Install raspi-utils and add this user to the group video, "
                    "or set hardware.vcgencmd to null.",
                )
            )
        if "under_voltage" in state.throttled + state.throttled_before:
            problems.append(
                Problem(
                    code="under_voltage",
                    message="The supply has dropped below about 4.63 V, "
                    "at which the firmware slows the CPU however cool it is.",
                    fix="Use a stronger power supply or a shorter, thicker cable.",
                )
            )
        return problems

    @property
    def _cannot_ask(self) -> bool:
        return self._vcgencmd is None or self._failure is not None

    def _flags_from_sysfs(self) -> int | None:
        # Only a fallback: the kernel logs a warning with a backtrace on the first read.
        flags = sysfs.read_int(self._flag_files[0], base=16) if self._flag_files else None
        if any(sysfs.read_int(path) for path in self._alarm_files):
            return (flags or 0) | _UNDER_VOLTAGE
        return flags

    def _held_at_khz(self, *, throttled: bool) -> int | None:
        before_khz = self._policy.current_khz() or 0
        clock_hz = self._ask_number(r"frequency\(\d+\)=([1-9]\d{7,9})\b", "measure_clock", "arm")
        if clock_hz is None:
            return None
        clock_khz = round(clock_hz / 1e6) * 1000
        # The governor may have moved meanwhile, and that is not throttling.
        requested_khz = min(before_khz, self._policy.current_khz() or 0)
        return clock_khz if throttled or clock_khz < 0.97 * requested_khz else None

    def _ask_number(self, pattern: str, *command: str) -> int | None:
        match = re.search(pattern, self._ask(*command))
        return int(match[1], 0) if match else None

    def _ask(self, *command: str) -> str:
        """The answer, or nothing. Only the first question decides whether vcgencmd works."""
        if self._vcgencmd is None:
            return ""
        answer, failure = _run(self._vcgencmd, command)
        if command == ("get_throttled",):
            self._failure = failure
        return answer


def is_raspberry_pi(board_model: str) -> bool:
    return "Raspberry Pi" in board_model


def pmic_power_w(answer: str) -> float | None:
    """The sum over the rails that report both volts and amperes. It leaves out USB devices."""
    values = {(rail, unit): float(value) for rail, unit, value in _RAIL.findall(answer)}
    power_w = sum(
        amperes * values.get((rail, "V"), 0.0)
        for (rail, unit), amperes in values.items()
        if unit == "A"
    )
    return power_w if 0 < power_w < 100 else None


def _run(program: str, arguments: tuple[str, ...]) -> tuple[str, str | None]:
    """The output, and why there is none."""
    if (path := shutil.which(program)) is None:
        return "", f"{program} is not installed"
    try:
        done = subprocess.run(
            [path, *arguments],
            stdin=subprocess.DEVNULL,
            capture_output=True,
            timeout=_TIMEOUT_S,
            check=False,
        )
    except subprocess.TimeoutExpired:
        return "", f"{program} does not answer"
    except OSError as error:
        return "", f"{program} does not start ({error.strerror})"
    output = (done.stdout or done.stderr).decode(errors="replace").strip()
    if done.returncode:
        return "", f"{program} failed ({output.partition(chr(10))[0][:100] or done.returncode})"
    return output, None


def _reasons(flags: int) -> tuple[ThrottleReason, ...]:
    return tuple(reason for bit, reason in enumerate(REASONS) if flags >> bit & 1)
