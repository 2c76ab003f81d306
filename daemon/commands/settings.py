"""The config, and what operators have changed since the start."""

import math
from typing import Any

import msgspec

from placerd.core.errors import PlacerdError
from placerd.core.observation import Goal
from placerd.core.plan import Pin
from placerd.daemon.commands.commands import Set, SetPin
from placerd.daemon.config.config import Config

_GOAL_KEYS = ("objective", "target_fps", "max_latency_ms")


class Settings:
    def __init__(self, config: Config) -> None:
        self.config = config
        self.paused = False
        self.pin = Pin()
        self._pin_command: SetPin | None = None
        self._pin_ends_s = math.inf
        self._changes: dict[str, Any] = {}

    @property
    def goal(self) -> Goal:
        pipeline = self.config.pipeline
        configured = Goal(
            objective=self.config.control.objective,
            target_fps=pipeline.target_fps,
            max_latency_ms=pipeline.max_latency_ms,
            transfer_precision=pipeline.transfer_precision,
            keep_input_local=pipeline.keep_input_local,
        )
        changes = {key: self._changes[key] for key in _GOAL_KEYS if key in self._changes}
        return msgspec.structs.replace(configured, **changes)

    @property
    def policy(self) -> str:
        return str(self._changes.get("policy", self.config.control.policy))

    @property
    def temperature_limit_c(self) -> float:
        # A reload may have put the configured limit below an operator's.
        configured_c = self.config.control.temperature_limit_c
        return min(configured_c, float(self._changes.get("temperature_limit_c", configured_c)))

    @property
    def overrides(self) -> dict[str, Any]:
        if self._pin_command is None:
            return dict(self._changes)
        pinned = {key: value for key, value in _given(self._pin_command) if value is not None}
        return self._changes | {"pin": pinned}

    def checked_changes(self, command: Set) -> dict[str, Any]:
        changes = dict(_given(command))
        configured_c = self.config.control.temperature_limit_c
        if not changes:
            raise PlacerdError("set needs a key, such as objective or target_fps")
        if changes.get("temperature_limit_c", configured_c) > configured_c:
            raise PlacerdError(
                f"the temperature limit cannot be set above the config's {configured_c:g} °C"
            )
        return changes

    def change(self, changes: dict[str, Any]) -> None:
        self._changes |= changes

    def set_pin(self, command: SetPin, now_s: float) -> None:
        self.pin, self._pin_command = pin_from(command), command
        self._pin_ends_s = now_s + (command.duration_s or math.inf)

    def unpin(self) -> None:
        self.pin, self._pin_command, self._pin_ends_s = Pin(), None, math.inf

    def expire_pin(self, now_s: float) -> None:
        if now_s >= self._pin_ends_s:
            self.unpin()


def pin_from(command: SetPin) -> Pin:
    clocks = {
        node: {domain: _khz(level_mhz) for domain, level_mhz in levels_mhz.items()}
        for node, levels_mhz in (command.clocks_mhz or {}).items()
    }
    pin = Pin(
        split=command.split,
        routes=command.routes,
        frequency_khz=_khz(command.frequency_mhz) if command.frequency_mhz else None,
        clocks=clocks or None,
    )
    if pin == Pin():
        raise PlacerdError("pin needs split, frequency_mhz, routes or clocks_mhz")
    return pin


def _khz(frequency_mhz: float) -> int:
    return round(1000 * frequency_mhz)


def _given(command: Set | SetPin) -> list[tuple[str, Any]]:
    fields = msgspec.structs.asdict(command).items()
    return [(key, value) for key, value in fields if key != "id" and value is not msgspec.UNSET]
