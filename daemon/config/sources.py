"""A node's sources: `source`, and each entry of `sources`."""

from collections.abc import Iterator
from typing import Any

from msgspec import Struct
from msgspec.structs import replace

from placerd.core.names import DEFAULT_NAME, UnknownModelError, pick_model
from placerd.daemon.config.config import Config, SourceConfig
from placerd.daemon.config.models import models_of
from placerd.pipeline.protocol.description import TaskSettings

OWN_KEYS = tuple(
    key for key in SourceConfig.__struct_fields__ if key not in TaskSettings.__struct_fields__
)
"""The keys of `source` that are not a model's."""
LIMIT_KEYS = ("top_k", "min_score", "max_overlap")
"""A model's keys that one source may set differently."""
SOURCE_KEYS = {key: f"source.{key}" for key in (*OWN_KEYS, *LIMIT_KEYS)}


class NamedSource(Struct, frozen=True, kw_only=True):
    name: str
    uri: str
    model: str
    keys: SourceConfig
    """Only `OWN_KEYS` are filled in."""
    limits: dict[str, Any] = {}
    """Those of `LIMIT_KEYS` that it sets."""


def sources_of(config: Config) -> dict[str, NamedSource]:
    """Of a config that has no conflicts, by name. `source.uri` comes first, as `default`."""
    sources = {}
    for name, (_, given) in _entries(config).items():
        keys = _own(given)
        sources[name] = NamedSource(
            name=name,
            uri=str(keys.uri),
            model=pick_model(models_of(config), keys.model),
            keys=keys,
            limits={key: given[key] for key in LIMIT_KEYS if key in given},
        )
    return sources


def source_conflicts(config: Config) -> Iterator[tuple[str, str]]:
    """Each key that is wrong beside the others, with what is wrong."""
    if config.source.uri and DEFAULT_NAME in config.sources:
        yield "source.uri", "is short for sources.default.uri; keep only one of the two"
    models = models_of(config)
    for section, given in _entries(config).values():
        keys = _own(given)
        if not keys.uri:
            yield section, "has nothing to read; add `uri:`"
        elif not models:
            yield f"{section}.uri", "has no model to feed; set pipeline.model"
        else:
            try:
                pick_model(models, keys.model)
            except UnknownModelError as error:
                yield f"{section}.model", str(error)
        if keys.watch and keys.loop:
            yield f"{section}.watch", f"reads each file once, so it does not go with {section}.loop"


def _entries(config: Config) -> dict[str, tuple[str, dict[str, Any]]]:
    """Each source's section and keys. Without a `uri`, `source` holds what the others leave out."""
    shared = {key: getattr(config.source, key) for key in OWN_KEYS}
    entries = {DEFAULT_NAME: ("source", shared)} if config.source.uri else {}
    defaults = {} if config.source.uri else shared
    return entries | {
        name: (f"sources.{name}", defaults | given) for name, given in config.sources.items()
    }


def _own(given: dict[str, Any]) -> SourceConfig:
    return replace(SourceConfig(), **{key: given[key] for key in OWN_KEYS if key in given})
