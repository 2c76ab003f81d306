"""The fans that the kernel's pwm-fan driver runs, such as a Pi 5's. They are only ever read."""

import math
from pathlib import Path

from placerd.core.board import MAX_FAN_RPM, Fan
from placerd.core.problem import Problem
from placerd.support import sysfs

# A PC's sensor chip also lists its empty fan headers, which look just like stopped fans.
DRIVER = "pwmfan"
FULL_PWM = 255
# A sound fan may not start below this duty. A Pi 5's lowest step is 29%.
STARTING_DUTY_RATIO = 0.25
# A fan takes a moment to start, and its speed is counted over a second.
STOPPED_AFTER_S = 5.0
SEARCH_AGAIN_S = 30.0


class FanSensor:
    def __init__(self, name: str, folder: Path) -> None:
        self.name = name
        self._folder = folder
        self._still_since_s: float | None = None
        self.stopped = False
        """Until it turns again: a fan that is let off because the board cooled is still broken."""

    @property
    def in_doubt(self) -> bool:
        return self._still_since_s is not None and not self.stopped

    def read(self, now_s: float) -> Fan | None:
        pwm, rpm = self._read_up_to("pwm1", FULL_PWM), self._read_up_to("fan1_input", MAX_FAN_RPM)
        duty_ratio = None if pwm is None else round(pwm / FULL_PWM, 3)
        if rpm == 0 and (duty_ratio or 0) >= STARTING_DUTY_RATIO:
            if self._still_since_s is None:
                self._still_since_s = now_s
            self.stopped |= now_s - self._still_since_s >= STOPPED_AFTER_S
        else:
            self._still_since_s = None
            self.stopped &= not rpm
        if pwm is None and rpm is None:
            return None
        return Fan(name=self.name, rpm=rpm, duty_ratio=duty_ratio, stopped=self.stopped)

    def _read_up_to(self, file_name: str, most: int) -> int | None:
        value = sysfs.read_int(self._folder / file_name)
        return value if value is not None and 0 <= value <= most else None


class Fans:
    def __init__(self, root: Path) -> None:
        self._root = root
        self._sensors: dict[Path, FanSensor] = {}
        self._searched_s = -math.inf

    def read(self, now_s: float) -> tuple[Fan, ...]:
        if now_s - self._searched_s >= SEARCH_AGAIN_S:
            self._searched_s = now_s
            self._search()
        return tuple(fan for sensor in self._sensors.values() if (fan := sensor.read(now_s)))

    @property
    def in_doubt(self) -> bool:
        """A fan is driven and stands still, but may yet start."""
        return any(sensor.in_doubt for sensor in self._sensors.values())

    @property
    def problems(self) -> list[Problem]:
        return [
            Problem(
                code="fan_stopped",
                message=f"The fan ({sensor.name}) does not turn when it is told to.",
                fix="Check that its plug is in and that nothing blocks it, or replace it.",
            )
            for sensor in self._sensors.values()
            if sensor.stopped
        ]

    def _search(self) -> None:
        """The driver may load late, or come back under another number."""
        folders = [folder for name, folder in sysfs.hwmon_devices(self._root) if name == DRIVER]
        if folders != list(self._sensors):
            self._sensors = {
                folder: FanSensor(f"fan{number}", folder)
                for number, folder in enumerate(folders, start=1)
            }
