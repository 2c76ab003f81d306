"""The config, and what operators have changed since the start."""

import math
from typing import Any, NamedTuple

import msgspec

from placerd.core.errors import PlacerdError
from placerd.core.names import main_model
from placerd.core.observation import Goal
from placerd.core.plan import Pin
from placerd.daemon.commands.commands import Set, SetPin
from placerd.daemon.config.config import Config
from placerd.daemon.config.models import models_of

_GOAL_KEYS = ("objective", "target_fps", "max_latency_ms")


class _Pinned(NamedTuple):
    pin: Pin
    command: SetPin
    ends_s: float
    model: str | None
    """The one that its split or routes are for."""


class Settings:
    """Overrides are kept by the model that their command named, or under None if it named none."""

    def __init__(self, config: Config) -> None:
        self.config = config
        self.models = models_of(config)
        self.reloads = 0
        self.paused = False
        self._pins: dict[str | None, _Pinned] = {}
        self._changes: dict[str | None, dict[str, Any]] = {None: {}}

    def adopt(self, config: Config) -> None:
        """Take a reloaded config. A model that has gone takes its overrides with it."""
        self.config, self.models = config, models_of(config)
        self.reloads += 1
        kept = {None, *self.models}
        self._pins = {key: pinned for key, pinned in self._pins.items() if pinned.model in kept}
        self._changes = {key: changes for key, changes in self._changes.items() if key in kept}

    def goal(self, model: str | None) -> Goal:
        own = self.models.get(model or "")
        pipeline = own.pipeline if own else self.config.pipeline
        configured = Goal(
            objective=own.objective if own else self.config.control.objective,
            target_fps=pipeline.target_fps,
            max_latency_ms=pipeline.max_latency_ms,
            transfer_precision=pipeline.transfer_precision,
            keep_input_local=pipeline.keep_input_local,
        )
        changes = {key: value for key, value in self.changes(model).items() if key in _GOAL_KEYS}
        return msgspec.structs.replace(configured, **changes)

    def policy(self, model: str | None, config: Config | None = None) -> str:
        return str(self.changes(model).get("policy", (config or self.config).control.policy))

    def pin(self, model: str | None) -> Pin:
        """A model's own pin, or else its part of the node's. None asks for the node's clocks."""
        pinned = self._pins.get(model) or self._pins.get(None)
        if pinned is None:
            return Pin()
        return pinned.pin if pinned.model == model else clocks_only(pinned.pin)

    def changes(self, model: str | None) -> dict[str, Any]:
        """What `set` has changed for this model."""
        return self._changes[None] | self._changes.get(model, {})

    @property
    def temperature_limit_c(self) -> float:
        # A reload may have put the configured limit below an operator's.
        limit_c = self.config.control.temperature_limit_c
        return min(limit_c, float(self._changes[None].get("temperature_limit_c", limit_c)))

    @property
    def overrides(self) -> dict[str, Any]:
        named = {name: shown for name in self.models if (shown := self._shown(name))}
        return self._shown(None) | ({"models": named} if named else {})

    def checked_changes(self, command: Set) -> dict[str, Any]:
        changes = _given(command)
        configured_c = self.config.control.temperature_limit_c
        if not changes:
            raise PlacerdError("set needs a key, such as objective or target_fps")
        if command.model is not None and "temperature_limit_c" in changes:
            raise PlacerdError("the temperature limit is the whole board's; leave `model` out")
        if changes.get("temperature_limit_c", configured_c) > configured_c:
            raise PlacerdError(
                f"the temperature limit cannot be set above the config's {configured_c:g} °C"
            )
        return changes

    def change(self, changes: dict[str, Any], model: str | None = None) -> None:
        """With no model, the changes hold for all, also those that had a value of their own."""
        if model is None:
            self._changes = {
                name: {key: value for key, value in before.items() if key not in changes}
                for name, before in self._changes.items()
            }
        self._changes[model] = self._changes.get(model, {}) | changes

    def set_pin(self, command: SetPin, now_s: float) -> None:
        """A pin that names no model replaces every earlier one."""
        pin, model = pin_from(command), command.model
        if model is None:
            self._pins.clear()
            model = None if pin == clocks_only(pin) else main_model(self.models)
        ends_s = now_s + (command.duration_s or math.inf)
        self._pins[command.model] = _Pinned(pin, command, ends_s, model)

    def unpin(self, model: str | None = None) -> None:
        """With no model, every pin ends."""
        self._pins = {key: p for key, p in self._pins.items() if model not in (None, p.model)}

    def expire_pins(self, now_s: float) -> None:
        self._pins = {key: pinned for key, pinned in self._pins.items() if now_s < pinned.ends_s}

    def _shown(self, model: str | None) -> dict[str, Any]:
        shown = dict(self._changes.get(model, {}))
        if pinned := self._pins.get(model):
            shown["pin"] = {k: v for k, v in _given(pinned.command).items() if v is not None}
        return shown


def clocks_only(pin: Pin) -> Pin:
    return Pin(frequency_khz=pin.frequency_khz, clocks=pin.clocks)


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


def _given(command: Set | SetPin) -> dict[str, Any]:
    fields = msgspec.structs.asdict(command).items()
    return {k: v for k, v in fields if k not in ("id", "model") and v is not msgspec.UNSET}
