"""Limits that a command may tighten, but never loosen beyond the config's."""

import math
from collections.abc import Iterator, Mapping
from typing import Any

from placerd.core.errors import PlacerdError
from placerd.daemon.config.config import Config
from placerd.daemon.config.models import ModelConfig

BOARD_KEYS = ("temperature_limit_c", "max_power_w", "max_frequency_mhz")
# Outside this range, a clock was given in GHz or kHz.
_PLAUSIBLE_MHZ = (20, 20_000)


def tightest(*limits: float | None) -> float | None:
    """None is no limit."""
    return min((limit for limit in limits if limit is not None), default=None)


def check_limits(
    changes: Mapping[str, Any], config: Config, models: Mapping[str, ModelConfig]
) -> None:
    """`models` are those that the changes are for."""
    for key, name, configured, unit in _configured(config, models):
        if configured is not None and (changes.get(key, configured) or math.inf) > configured:
            raise PlacerdError(f"{name} cannot be set above the config's {configured:g} {unit}")
    if "max_fps" in changes and not models:
        raise PlacerdError(f"max_fps is a model's, and {config.node.id} has none; ask the head")
    if (clock_mhz := changes.get("max_frequency_mhz")) is None:
        return
    if not _PLAUSIBLE_MHZ[0] <= clock_mhz <= _PLAUSIBLE_MHZ[1]:
        raise PlacerdError(f"max_frequency_mhz is in MHz, such as 1500; not {clock_mhz:g}")
    if clock_mhz < (lowest_mhz := config.hardware.min_frequency_mhz or 0):
        raise PlacerdError(
            f"max_frequency_mhz cannot be set below the config's min_frequency_mhz, {lowest_mhz:g}"
        )


def _configured(
    config: Config, models: Mapping[str, ModelConfig]
) -> Iterator[tuple[str, str, float | None, str]]:
    """Each limit's key, its name in a message, its value and its unit."""
    yield "temperature_limit_c", "the temperature limit", config.control.temperature_limit_c, "°C"
    yield "max_power_w", "max_power_w", config.hardware.max_power_w, "W"
    yield "max_frequency_mhz", "max_frequency_mhz", config.hardware.max_frequency_mhz, "MHz"
    for name, model in models.items():
        yield "max_fps", f"max_fps of the model {name}", model.pipeline.max_fps, "frames/s"
