"""The file in which `set` keeps what is to outlast a restart."""

import contextlib
from pathlib import Path
from typing import Any

import msgspec
from msgspec import Struct

from placerd.core.errors import PlacerdError
from placerd.core.names import BUILT_IN_POLICIES
from placerd.core.problem import Problem
from placerd.daemon.commands.commands import SET_KEYS, Set, given_keys
from placerd.daemon.commands.limits import BOARD_KEYS
from placerd.support.files import replacing

FILE_NAME = "overrides.json"
FORMAT_VERSION = 1

Changes = dict[str | None, dict[str, Any]]
"""The keys of `set`, by the model that their command named, or under None if it named none."""


class _Versioned(Struct):
    version: int


class _Content(_Versioned, forbid_unknown_fields=True):
    node: dict[str, Any] = {}
    models: dict[str, dict[str, Any]] = {}


class StoredOverrides:
    """A file that cannot be read counts as empty, and is set aside before it is replaced."""

    def __init__(self, state_dir: Path) -> None:
        self.changes: Changes = {}
        self.problem: Problem | None = None
        self._path = state_dir / FILE_NAME

    def load(self) -> None:
        try:
            self.changes = _decode(self._path.read_bytes())
        except (FileNotFoundError, NotADirectoryError):
            return
        except (OSError, ValueError, msgspec.DecodeError) as error:
            cause = error.strerror if isinstance(error, OSError) else error
            self.problem = Problem(
                code="overrides_unreadable",
                message=f"What `set` saved in {self._path} is not in force: {cause}.",
                fix="Set it again with persist=true, or give it up with `placerd ctl unset`.",
            )

    def save(self, changes: Changes) -> None:
        """Touches the disk only if there is something new to keep."""
        changes = {model: keys for model, keys in changes.items() if keys}
        if changes == self.changes and self.problem is None:
            return
        models = {model: keys for model, keys in changes.items() if model is not None}
        content = _Content(FORMAT_VERSION, changes.get(None, {}), models)
        try:
            with replacing(self._path) as draft:
                draft.write_bytes(msgspec.json.format(msgspec.json.encode(content)) + b"\n")
                if self.problem:
                    with contextlib.suppress(FileNotFoundError):
                        self._path.replace(self._path.with_suffix(".unreadable"))
        except OSError as error:
            raise PlacerdError(
                f"cannot write {self._path}: {error.strerror}; nothing is changed"
            ) from error
        self.changes, self.problem = changes, None


def _decode(file: bytes) -> Changes:
    text = file.decode("utf-8-sig")
    version = msgspec.json.decode(text, type=_Versioned).version
    if version != FORMAT_VERSION:
        raise ValueError(f"it has format {version}, and this placerd reads {FORMAT_VERSION}")
    content = msgspec.json.decode(text, type=_Content)
    stored = [(None, content.node), *content.models.items()]
    return {model: _checked(keys, model) for model, keys in stored if keys}


def _checked(keys: dict[str, Any], model: str | None) -> dict[str, Any]:
    for key in keys:
        if key not in SET_KEYS or (model is not None and key in BOARD_KEYS):
            place = "node" if model is None else "a model"
            raise ValueError(f"{key[:64]!r} cannot be set under {place}")
    if keys.get("policy", "dqn") not in BUILT_IN_POLICIES:
        raise ValueError("its policy is not a built-in one")
    return given_keys(msgspec.convert(keys, Set))
