"""The config, and what operators have changed since the start."""

import math
from collections.abc import Callable, Collection
from typing import Any, NamedTuple

import msgspec

from placerd.core.board import Caps
from placerd.core.errors import PlacerdError
from placerd.core.names import main_model
from placerd.core.observation import Goal
from placerd.core.plan import Pin
from placerd.core.problem import Problem
from placerd.daemon.commands.commands import SET_KEYS, Set, SetPin, given_keys
from placerd.daemon.commands.limits import BOARD_KEYS, check_limits, tightest
from placerd.daemon.commands.stored_overrides import Changes, StoredOverrides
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
        self._changes: Changes = {}
        self._stored = StoredOverrides(config.node.state_dir)

    def adopt(self, config: Config) -> None:
        """Take a reloaded config. A model that has gone keeps only what was persisted."""
        added = self._stored_for(models_of(config).keys() - self.models.keys())
        self.config, self.models = config, models_of(config)
        self.reloads += 1
        kept = {None, *self.models}
        self._pins = {key: pinned for key, pinned in self._pins.items() if pinned.model in kept}
        self._changes = added | {key: own for key, own in self._changes.items() if key in kept}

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
        return self._changes.get(None, {}) | self._changes.get(model, {})

    # A reload may have put a configured limit below an operator's, so the tighter one counts.

    @property
    def temperature_limit_c(self) -> float:
        limit_c = self.config.control.temperature_limit_c
        return min(limit_c, float(self.changes(None).get("temperature_limit_c", limit_c)))

    @property
    def caps(self) -> Caps:
        """The guard's thread reads this too."""
        hardware, changes = self.config.hardware, self.changes(None)
        max_mhz = tightest(hardware.max_frequency_mhz, changes.get("max_frequency_mhz"))
        return Caps(
            max_power_w=tightest(hardware.max_power_w, changes.get("max_power_w")),
            max_frequency_khz=max_mhz and max(1, _khz(max_mhz)),
        )

    def max_fps(self, model: str | None) -> float | None:
        own = self.models.get(model or "")
        return tightest(own.pipeline.max_fps, self.changes(model).get("max_fps")) if own else None

    @property
    def overrides(self) -> dict[str, Any]:
        return self._by_model(self._shown)

    @property
    def persisted(self) -> dict[str, Any]:
        """What the next start will begin with, in the form of `overrides`."""
        return self._by_model(lambda model: self._stored.changes.get(model, {}))

    @property
    def problems(self) -> list[Problem]:
        return [self._stored.problem] if self._stored.problem else []

    def restore(self) -> None:
        """Begin with what earlier runs were told to keep."""
        self._stored.load()
        self._changes = self._stored_for({None, *self.models})

    def checked_changes(self, command: Set) -> dict[str, Any]:
        changes, model = given_keys(command), command.model
        if not changes:
            raise PlacerdError("set needs a key, such as objective or target_fps")
        _check_scope(changes, model)
        models = {name: own for name, own in self.models.items() if model in (None, name)}
        check_limits(changes, self.config, models)
        return changes

    def change(self, changes: dict[str, Any], model: str | None = None) -> None:
        """With no model, the changes hold for all, also those that had a value of their own."""
        self._changes = _with(self._changes, changes, model)

    def persist(self, changes: dict[str, Any], model: str | None) -> None:
        self._stored.save(_with(self._stored.changes, changes, model))

    def unset(self, keys: Collection[str], model: str | None) -> None:
        """Back to the config, now and after a restart. With no model, for every one."""
        if unknown := [key for key in keys if key not in SET_KEYS]:
            raise PlacerdError(f"unset takes {', '.join(SET_KEYS)}; not {unknown[0][:64]!r}")
        is_everything = model is None and len(keys) == len(SET_KEYS)
        if len(keys) < len(SET_KEYS):
            _check_scope(keys, model)
            self._check_own(keys, model)
        if is_everything or not self._stored.problem:
            self._stored.save(_without(self._stored.changes, keys, model))
        self._changes = _without(self._changes, keys, model)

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

    def _check_own(self, keys: Collection[str], model: str | None) -> None:
        """Taking from one model what was set for all would seem to work, and change nothing."""
        own = self._changes.get(model, {}) | self._stored.changes.get(model, {})
        if for_all := [
            key for key in self._changes.get(None, {}) if key in keys and key not in own
        ]:
            raise PlacerdError(f"{for_all[0]} was set for every model; leave `model` out")

    def _stored_for(self, models: Collection[str | None]) -> Changes:
        return {model: keys for model, keys in self._stored.changes.items() if model in models}

    def _by_model(self, keys_of: Callable[[str | None], dict[str, Any]]) -> dict[str, Any]:
        named = {name: keys for name in self.models if (keys := keys_of(name))}
        return keys_of(None) | ({"models": named} if named else {})

    def _shown(self, model: str | None) -> dict[str, Any]:
        shown = dict(self._changes.get(model, {}))
        if pinned := self._pins.get(model):
            shown["pin"] = {k: v for k, v in given_keys(pinned.command).items() if v is not None}
        return shown


def clocks_only(pin: Pin) -> Pin:
    return Pin(frequency_khz=pin.frequency_khz, clocks=pin.clocks, governor=pin.governor)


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
        governor=command.governor,
    )
    if pin.governor == "as-found" and (pin.frequency_khz or pin.clocks):
        raise PlacerdError("governor=as-found sets no clock, so it does not go with a frequency")
    if pin == Pin():
        raise PlacerdError("pin needs split, frequency_mhz, routes, clocks_mhz or governor")
    return pin


def _khz(frequency_mhz: float) -> int:
    return round(1000 * frequency_mhz)


def _check_scope(keys: Collection[str], model: str | None) -> None:
    if model is not None and (of_board := [key for key in BOARD_KEYS if key in keys]):
        name = of_board[0].replace("temperature_limit_c", "the temperature limit")
        raise PlacerdError(f"{name} is the whole board's; leave `model` out")


def _with(before: Changes, changes: dict[str, Any], model: str | None) -> Changes:
    others = _without(before, changes, model)
    return others | {model: others.get(model, {}) | changes}


def _without(before: Changes, keys: Collection[str], model: str | None) -> Changes:
    return {
        name: {k: value for k, value in own.items() if k not in keys or model not in (None, name)}
        for name, own in before.items()
    }
