"""Loads config.yaml and the environment's overrides. Each mistake is named with its place."""

import contextlib
import os
import re
from collections.abc import Collection, Iterator, Mapping
from dataclasses import dataclass, field
from pathlib import Path
from typing import Any

import msgspec
from msgspec import inspect as schema
from yaml import MappingNode, Node, ScalarNode

from placerd.core.errors import ConfigError
from placerd.daemon.config import rules
from placerd.daemon.config import yaml as config_yaml
from placerd.daemon.config.config import DEFAULT_CONFIG_PATH, Config, Entries
from placerd.daemon.config.models import MODEL_KEYS, models_of
from placerd.daemon.config.sources import SOURCE_KEYS
from placerd.daemon.config.values import (
    DECIMAL_COMMA_FIX,
    BadValueError,
    check_size,
    closest,
    is_null,
    read_value,
    suggest,
)
from placerd.support.uris import HIDDEN, shown

NAMED_SECTIONS = {"models": MODEL_KEYS, "sources": SOURCE_KEYS}
"""Sections of named entries. An entry's key is read like the `section.key` that it maps to."""
MAX_ENTRIES = 64

_SECTIONS = {
    section.name: section.type
    for section in msgspec.structs.fields(Config)
    if section.name not in NAMED_SECTIONS
}

KEYS: dict[str, schema.Type] = {
    f"{section}.{key.name}": schema.type_info(key.type)
    for section, struct in _SECTIONS.items()
    for key in msgspec.structs.fields(struct)
}
"""Each `section.key`, with its type."""

_COMMA_FIX = "between { and }, a comma ends a value; put the value in quotes"

_VARIABLES = {f"PLACERD_{key.replace('.', '_').upper()}": key for key in KEYS}
_VARIABLE_PREFIXES = tuple(f"PLACERD_{section.upper()}_" for section in _SECTIONS)


def load_config(
    path: Path | None,
    *,
    check_files: bool = False,
    isolate_models: bool = False,
    environ: Mapping[str, str] = os.environ,
) -> Config:
    """None means the default path, which may be absent.

    With `check_files`, the model, the secrets and the other files named must be usable too.
    `isolate_models` excepts the models' files if there are several, so that one stops no other.
    """
    draft = _Draft(path or DEFAULT_CONFIG_PATH)
    if path or DEFAULT_CONFIG_PATH.exists():
        draft.read(config_yaml.read_text(draft.path))
    draft.read_environment(environ)
    return draft.checked(files=check_files, isolate_models=isolate_models)


def parse_config(text: str, path: Path) -> Config:
    """What `text` would mean if it were saved at `path`, whatever the environment says."""
    draft = _Draft(path)
    draft.read(text)
    return draft.checked(files=False)


def salvage_config(path: Path | None) -> Config:
    """Whatever can still be read, for commands that must work beside a broken config."""
    draft = _Draft(path or DEFAULT_CONFIG_PATH)
    with contextlib.suppress(ConfigError):
        draft.read(config_yaml.read_text(draft.path))
    draft.read_environment(os.environ)
    return draft.build()


def changed_keys(old: Config, new: Config) -> list[str]:
    """Each `section.key` whose value differs, and each `section.name` whose entry does."""
    changed = [key for key in KEYS if _value(old, key) != _value(new, key)]
    for section in NAMED_SECTIONS:
        before, after = getattr(old, section), getattr(new, section)
        changed += [f"{section}.{n}" for n in before | after if before.get(n) != after.get(n)]
    return changed


def masked(config: Config) -> dict[str, Any]:
    """The config as plain values that are safe to show."""
    models = {name: model.as_keys() for name, model in models_of(config).items()}
    complete = msgspec.structs.replace(config, models=models)
    document: dict[str, Any] = msgspec.json.decode(msgspec.json.encode(complete, enc_hook=str))
    for source in (document["source"], *document["sources"].values()):
        if source.get("uri"):
            source["uri"] = shown(source["uri"], outline=True)
    return document


@dataclass
class _Draft:
    """The values read so far, where each came from, and what was wrong with the rest."""

    path: Path
    values: dict[str, object] = field(default_factory=dict)
    entries: dict[str, Entries] = field(default_factory=dict)
    places: dict[str, str] = field(default_factory=dict)
    errors: list[str] = field(default_factory=list)

    def read(self, text: str) -> None:
        root = config_yaml.parse(text, str(self.path))
        if root is None:
            return
        for section, body, _ in self._entries(root, None, [*_SECTIONS, *NAMED_SECTIONS]):
            if section in NAMED_SECTIONS:
                self._read_named(section, body)
                continue
            known = [each.name for each in msgspec.structs.fields(_SECTIONS[section])]
            for word, node, place in self._entries(body, section, known):
                self._set(f"{section}.{word}", node, place, self.path.absolute().parent)

    def read_environment(self, environ: Mapping[str, str]) -> None:
        for variable in sorted(name for name in environ if name.startswith(_VARIABLE_PREFIXES)):
            if variable not in _VARIABLES:
                [meant] = closest(variable, _VARIABLES, cutoff=0)
                self.errors.append(f"${variable}: names no config key; did you mean {meant}?")
                continue
            try:
                node = _environment_node(variable, environ[variable])
            except ConfigError as error:
                self.errors.append(str(error))
            else:
                self._set(_VARIABLES[variable], node, f"${variable}", Path.cwd())

    def build(self) -> Config:
        given: dict[str, dict[str, object]] = {section: {} for section in _SECTIONS}
        for key in self.values.keys() & KEYS.keys():
            section, name = key.split(".")
            given[section][name] = self.values[key]
        sections: dict[str, Any] = {
            name: struct(**given[name]) for name, struct in _SECTIONS.items()
        }
        sections.update(self.entries)
        return Config(**sections)

    def checked(self, *, files: bool, isolate_models: bool = False) -> Config:
        config = self.build()
        if not self.errors:
            self._blame(rules.conflicts(config))
        if files and not self.errors:
            self._blame(rules.file_faults(config, isolate_models=isolate_models))
        if self.errors:
            raise ConfigError("\n".join(self.errors))
        return config

    def _blame(self, faults: Iterator[rules.Fault]) -> None:
        for key, problem in faults:
            # An address in the place of a file's name may hold a password too.
            value = str(self.values.get(key))
            safe = problem.replace(value, shown(value))
            place = self.places.get(key) or self.places.get(key.rpartition(".")[0]) or self.path
            self.errors.append(f"{place}: {key}: {safe}")

    def _read_named(self, section: str, body: Node) -> None:
        keys, entries = NAMED_SECTIONS[section], self.entries.setdefault(section, {})
        if isinstance(body, MappingNode) and len(body.value) > MAX_ENTRIES:
            self.errors.append(f"{self._place(body)}: {section}: takes at most {MAX_ENTRIES}")
            return
        for name, entry, name_place in self._entries(body, section, known=None):
            parent, given = f"{section}.{name}", entries.setdefault(name, {})
            self.places[parent] = name_place
            if isinstance(entry, ScalarNode) and not is_null(entry):
                example = f"{name if name not in keys else 'a_name'}: {{{next(iter(keys))}: ...}}"
                self.errors.append(f"{name_place}: {parent}: needs a name and keys: `{example}`")
                continue
            for word, node, place in self._entries(entry, parent, keys):
                key = f"{parent}.{word}"
                self._set(key, node, place, self.path.absolute().parent, like=keys[word])
                if key in self.values:
                    given[word] = self.values[key]

    def _entries(
        self, node: Node, parent: str | None, known: Collection[str] | None
    ) -> Iterator[tuple[str, Node, str]]:
        """The word, value and place of each good entry. With no `known`, the words are names."""
        if is_null(node):
            return
        if not isinstance(node, MappingNode):
            self.errors.append(
                f"{self._place(node)}: {parent or 'the file'} must hold `key: value` lines, "
                "with a space after each colon and no dash in front"
            )
            return
        first_lines: dict[str, int] = {}
        for name_node, value in node.value:
            word = name_node.value if isinstance(name_node, ScalarNode) else ""
            name, place = f"{parent}.{word}" if parent else word, self._place(name_node)
            if known is None and (fault := rules.entry_name_fault(word)):
                self.errors.append(f"{place}: {parent}: {fault}")
            elif known is not None and word not in known:
                if node.flow_style and "uri" in first_lines and is_null(value):
                    # This word may be the rest of a password.
                    self.errors.append(f"{place}: {parent}: {_COMMA_FIX}")
                    continue
                self.errors.append(f"{place}: {_unknown(word or '?', parent, known)}")
            elif word in first_lines:
                self.errors.append(
                    f"{place}: {name}: repeated from line {first_lines[word]}; keep one"
                )
            else:
                first_lines[word] = name_node.start_mark.line + 1
                yield word, value, place

    def _place(self, node: Node) -> str:
        return f"{self.path}:{node.start_mark.line + 1}"

    def _set(self, key: str, node: Node, place: str, folder: Path, *, like: str = "") -> None:
        like = like or key
        kind = KEYS[like]
        self.places[key] = place
        try:
            check_size(node)
            if not is_null(node):
                self.values[key] = rules.refine(like, read_value(node, kind, folder), folder)
            elif isinstance(kind, schema.UnionType) and kind.includes_none:
                self.values[key] = None
            else:
                self.values.pop(key, None)
        except BadValueError as error:
            self.errors.append(f"{place}: {key}: {error}")


def _unknown(word: str, parent: str | None, known: Collection[str]) -> str:
    """Why this entry is not known, and what was probably meant."""
    if parent and word.isdigit():
        return f"{parent}: a comma splits a number in two; {DECIMAL_COMMA_FIX}"
    # What follows a colon with no space after it is a value, and might be a password.
    word, colon, _ = word.partition(":")
    if not re.fullmatch(r"[\w .-]*", word):
        word = HIDDEN
    name = f"{parent}.{word}" if parent else word
    homes = [key.split(".")[0] for key in KEYS if word in (key, key.split(".")[1])]
    if colon:
        fix = "put a space after the colon"
    elif word == "model" and "file" in known:
        fix = "did you mean file?"
    elif word in MODEL_KEYS and "uri" in known and parent != "source":
        fix = "it is the same for all of a model's sources, so put it under its model in `models`"
    elif homes:
        fix = f"indent `{word.split('.')[-1]}:` under the section {' or '.join(homes)}"
    elif word in _SECTIONS or word in NAMED_SECTIONS:
        fix = "it is a section, so it must not be indented"
    else:
        fix = suggest(word, known)
    return f"{name}: unknown {'key' if parent else 'section'}; {fix}"


def _environment_node(variable: str, text: str) -> Node:
    """Lists and mappings are written as in YAML; all else is taken as it stands."""
    text = text.strip()
    if text.startswith(("[", "{")) and text.endswith(("]", "}")):
        return config_yaml.parse(text, f"${variable}") or ScalarNode("", "")
    return ScalarNode("", text)


def _value(config: Config, key: str) -> object:
    section, name = key.split(".")
    return getattr(getattr(config, section), name)
