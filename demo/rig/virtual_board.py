"""A virtual Raspberry Pi: a folder for `hardware.root` that behaves like a board."""

import contextlib
import math
import os
import threading
import time
from pathlib import Path
from typing import Self

import psutil

from placerd.controllers.sensors.meters import model_for
from placerd.demo.rig.brake import Brake, BusyClock
from placerd.support.files import replacing

MODEL = "Virtual Raspberry Pi 4"
LEVELS_KHZ = tuple(range(600_000, 1_500_001, 100_000))
POWER = model_for(MODEL)
MEMORY_GIB = {"MemTotal": 4, "MemFree": 3, "MemAvailable": 3, "Active": 1}
MEMORY_GIB |= dict.fromkeys(("Inactive", "Buffers", "Cached", "Shmem"), 0)
AMBIENT_C = 25.0
# Degrees above ambient for each watt. Flat out, the board settles at 60 °C with its fan and at
# 90 °C without; without, it stays under 75 °C up to 800 MHz.
FAN_ON_C_PER_W = 5.5
FAN_OFF_C_PER_W = 10.2
FAN_RPM = 8000
# From here on a Pi's firmware lowers the clock behind Linux's back, to the bottom at 85 °C.
FIRMWARE_THROTTLES_C = (80.0, 85.0)
FREQUENCY_CAPPED_FLAG = 0x2
STEP_S = 0.1

POLICY = "sys/devices/system/cpu/cpufreq/policy0"
ZONE = "sys/class/thermal/thermal_zone0"
FAN = "sys/class/hwmon/hwmon0"
THROTTLED = "sys/devices/platform/soc/soc:firmware/get_throttled"

_FIXED_FILES = {
    "proc/device-tree/model": f"{MODEL}\0",
    "proc/meminfo": "".join(f"{field}: {gib << 20} kB\n" for field, gib in MEMORY_GIB.items()),
    "sys/devices/system/cpu/online": "0\n",
    f"{POLICY}/affected_cpus": "0\n",
    f"{POLICY}/related_cpus": "0\n",
    f"{POLICY}/cpuinfo_min_freq": f"{LEVELS_KHZ[0]}\n",
    f"{POLICY}/cpuinfo_max_freq": f"{LEVELS_KHZ[-1]}\n",
    f"{POLICY}/scaling_min_freq": f"{LEVELS_KHZ[0]}\n",
    f"{POLICY}/scaling_max_freq": f"{LEVELS_KHZ[-1]}\n",
    f"{POLICY}/scaling_available_frequencies": f"{' '.join(map(str, LEVELS_KHZ))} \n",
    f"{POLICY}/scaling_driver": "cpufreq-dt\n",
    f"{POLICY}/scaling_governor": "performance\n",
    f"{ZONE}/type": "cpu-thermal\n",
    f"{FAN}/name": "pwmfan\n",
    f"{FAN}/pwm1": "255\n",
}


class VirtualPi:
    """A one-core Pi 4 that heats with its worker's CPU use, and slows it when its clock is lowered.

    The files exist from construction; they move while the context is entered. At the top clock
    the worker runs at this machine's speed. A real Pi 4's time constant is about 80 s.
    """

    def __init__(self, root: Path, *, time_constant_s: float = 10.0) -> None:
        self.root = root
        self.fan_on = True
        self.temperature_c = AMBIENT_C + FAN_ON_C_PER_W * POWER.idle_w
        self.load_ratio = 0.0
        self._time_constant_s = time_constant_s
        self._limit_khz = LEVELS_KHZ[-1]
        self._busy_s = self._idle_s = 0.0
        self._busy_clock: BusyClock | None = None
        self._brake = Brake()
        self._closing = threading.Event()
        self._thread = threading.Thread(target=self._run, name="virtual board", daemon=True)
        self._write(_FIXED_FILES | self._moving_files())

    @property
    def clock_khz(self) -> int:
        """The real clock, the firmware's throttling included."""
        start_c, end_c = FIRMWARE_THROTTLES_C
        excess = min(1.0, max(0.0, (self.temperature_c - start_c) / (end_c - start_c)))
        return min(self._limit_khz, LEVELS_KHZ[-1 - math.ceil(excess * (len(LEVELS_KHZ) - 1))])

    def __enter__(self) -> Self:
        self._thread.start()
        return self

    def __exit__(self, *_: object) -> None:
        self._closing.set()
        self._thread.join()

    def attach(self, worker_pid: int | None) -> None:
        """Say which process runs on this board now: `worker_pid` in the daemon's status."""
        if self._busy_clock and self._busy_clock.process.pid == worker_pid:
            return
        try:
            process = psutil.Process(worker_pid) if worker_pid else None
        except psutil.NoSuchProcess:
            process = None
        self._busy_clock = BusyClock(process) if process else None
        self._brake.attach(process)

    def step(self, elapsed_s: float, load_ratio: float) -> None:
        """Let time pass at a load, then take up the daemon's limit and show the new state."""
        self.load_ratio = load_ratio
        self._busy_s += elapsed_s * load_ratio
        self._idle_s += elapsed_s * (1 - load_ratio)
        power_w = POWER.power_w(self.clock_khz / LEVELS_KHZ[-1], load_ratio)
        steady_c = AMBIENT_C + power_w * (FAN_ON_C_PER_W if self.fan_on else FAN_OFF_C_PER_W)
        decay = math.exp(-elapsed_s / self._time_constant_s)
        self.temperature_c = steady_c + (self.temperature_c - steady_c) * decay
        self._read_limit()
        self._brake.speed_ratio = self.clock_khz / LEVELS_KHZ[-1]
        self._write(self._moving_files())

    def _run(self) -> None:
        with self._brake:
            before_s, stopped_before_s, unspent_s = time.monotonic(), 0.0, 0.0
            while not self._closing.wait(STEP_S):
                now_s, stopped_s, clock = time.monotonic(), self._brake.stopped_s, self._busy_clock
                # A worker that uses every moment that its clock grants is a fully loaded one.
                granted_s = max(1e-3, now_s - before_s - (stopped_s - stopped_before_s))
                # The kernel counts in coarse ticks, so what overflows a step goes to the next.
                busy_s = unspent_s + (clock.lap_s() if clock else 0.0)
                unspent_s = min(STEP_S, max(0.0, busy_s - granted_s))
                self.step(now_s - before_s, min(1.0, busy_s / granted_s))
                before_s, stopped_before_s = now_s, stopped_s

    def _read_limit(self) -> None:
        # Unlike a kernel's, this file is empty for a moment while the daemon writes it.
        with contextlib.suppress(ValueError):
            asked_khz = int((self.root / POLICY / "scaling_max_freq").read_text())
            allowed = (level for level in LEVELS_KHZ if level <= asked_khz)
            self._limit_khz = max(allowed, default=LEVELS_KHZ[0])

    def _moving_files(self) -> dict[str, str]:
        ticks_per_s = os.sysconf("SC_CLK_TCK")
        ticks = f"{self._busy_s * ticks_per_s:.0f} 0 0 {self._idle_s * ticks_per_s:.0f} 0 0 0 0 0 0"
        flags = FREQUENCY_CAPPED_FLAG if self.clock_khz < self._limit_khz else 0
        return {
            "proc/stat": f"cpu  {ticks}\ncpu0 {ticks}\n",
            f"{POLICY}/scaling_cur_freq": f"{self._limit_khz}\n",
            f"{ZONE}/temp": f"{1000 * self.temperature_c:.0f}\n",
            f"{FAN}/fan1_input": f"{FAN_RPM if self.fan_on else 0}\n",
            THROTTLED: f"{flags:x}\n",
        }

    def _write(self, files: dict[str, str]) -> None:
        """Replace each file whole, so that a reader never sees half of one."""
        for name, text in files.items():
            with replacing(self.root / name, sync=False) as draft:
                draft.write_text(text)
