"""All of a board's sensors, read as one."""

import contextlib
import os
from collections.abc import Sequence
from pathlib import Path
from typing import Self

from msgspec.structs import replace

from placerd.controllers.clocks.domains import Domain
from placerd.controllers.sensors import firmware, meters
from placerd.controllers.sensors.fans import Fans
from placerd.controllers.sensors.firmware import Firmware, FirmwareState
from placerd.controllers.sensors.meters import model_for
from placerd.controllers.sensors.poller import Poller
from placerd.controllers.sensors.temperature import Thermometer
from placerd.controllers.sensors.usage import Usage
from placerd.core.board import BoardSpec, Clocks, Reading
from placerd.core.problem import Problem
from placerd.support import sysfs

_MODEL_FILES = (
    "proc/device-tree/model",
    "sys/firmware/devicetree/base/model",
    "sys/class/dmi/id/product_name",
)


class Sensors:
    """A context manager, because slow sensors are read by threads. It writes and locks nothing."""

    def __init__(
        self,
        root: Path,
        domains: Sequence[Domain],
        *,
        temperature_sensors: Sequence[str] | None,
        vcgencmd: str | None,
    ) -> None:
        model = next(filter(None, (sysfs.read_text(root / f) for f in _MODEL_FILES)), "unknown")
        self.spec = _describe(model, domains)
        """With every domain that can be seen, whether or not it can be set."""
        self.thermometer = Thermometer(root, temperature_sensors)
        self.fans = Fans(root)
        self.meter = meters.find_meter(root)
        self.firmware = Firmware(root, model, vcgencmd) if firmware.is_raspberry_pi(model) else None
        self._domains = domains
        self._usage = Usage(root)
        self._firmware_poller: Poller[FirmwareState] | None = None
        self._meter_poller: Poller[float] | None = None
        self._firmware_state = FirmwareState()
        self._threads = contextlib.ExitStack()

    def __enter__(self) -> Self:
        if self.firmware:
            poller = Poller("firmware", firmware.POLL_PERIOD_S, self.firmware.read)
            self._firmware_poller = self._threads.enter_context(poller)
        if self.meter:
            meter_poller = Poller("power meter", meters.POLL_PERIOD_S, self.meter.read_w)
            self._meter_poller = self._threads.enter_context(meter_poller)
        return self

    def __exit__(self, *_: object) -> None:
        self._threads.close()

    def watch(self, domains: Sequence[Domain]) -> None:
        """Read these domains from now on."""
        self._domains, self.spec = domains, _describe(self.spec.model, domains)

    def read(self, now_s: float) -> Reading:
        self._usage.update(now_s)
        load_ratio = self._usage.load_ratio
        temperature_c = self.thermometer.read(now_s, load_ratio)
        state = self._firmware_state = self._read_firmware(temperature_c)
        actual_khz, limit_khz = self._read_clocks(state.held_at_khz)
        # A meter on the supply sees more of the board than the Pi 5's own does.
        measured_w = (self._meter_poller.latest if self._meter_poller else None) or state.power_w
        clock_ratio = min(1.0, self.spec.clock_ratio(actual_khz))
        return Reading(
            temperature_c=temperature_c,
            actual_khz=actual_khz,
            limit_khz=limit_khz,
            throttled=state.throttled,
            load_ratio=load_ratio,
            memory_available_bytes=self._usage.memory_available_bytes,
            power_w=measured_w or self.spec.power.power_w(clock_ratio, load_ratio),
            power_source="measured" if measured_w else "estimated",
            fans=self.fans.read(now_s),
        )

    @property
    def problems(self) -> list[Problem]:
        of_firmware = self.firmware.problems(self._firmware_state) if self.firmware else []
        return self.thermometer.problems + self.fans.problems + of_firmware

    def _read_firmware(self, temperature_c: float | None) -> FirmwareState:
        if not (self.firmware and self._firmware_poller):
            return FirmwareState()
        state = self._firmware_poller.latest or FirmwareState()
        return self.firmware.with_soft_limit(state, temperature_c)

    def _read_clocks(self, held_at_khz: int | None) -> tuple[Clocks, Clocks]:
        """A domain that is offline is in neither."""
        actual_khz, limit_khz = {}, {}
        for domain in self._domains:
            if ceiling_khz := domain.policy.ceiling_khz():
                requested_khz = domain.policy.current_khz() or ceiling_khz
                actual_khz[domain.spec.name] = min(requested_khz, held_at_khz or requested_khz)
                limit_khz[domain.spec.name] = ceiling_khz
        return actual_khz, limit_khz


def _describe(model: str, domains: Sequence[Domain]) -> BoardSpec:
    cpu_count = sum(domain.spec.cpu_count for domain in domains) or os.cpu_count() or 1
    power = model_for(model, cpu_count)
    spec = BoardSpec(model=model, domains=tuple(domain.spec for domain in domains), power=power)
    # The model is for the hardware's top clock, and a cap may end the levels below that.
    hardware_khz = {d.spec.name: khz[-1] for d in domains if (khz := d.policy.levels_khz())}
    top_ratio = min(1.0, 1 / spec.clock_ratio(hardware_khz))
    return replace(spec, power=replace(power, busy_w=power.power_w(top_ratio, 1.0)))
