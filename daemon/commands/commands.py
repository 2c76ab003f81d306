"""Operator commands and their replies, as JSON."""

from typing import Annotated, Any, get_args

import msgspec
from msgspec import UNSET, Meta, Struct, UnsetType

from placerd.core.observation import Objective
from placerd.core.plan import MAX_ROUTES, Governor, Route, Split
from placerd.core.signing import MessageError, decode
from placerd.daemon.config.config import Positive

CommandId = Annotated[str, Meta(max_length=128)] | int | None


class _Command(Struct, frozen=True, kw_only=True, tag_field="command", forbid_unknown_fields=True):
    id: CommandId = None


class _ModelCommand(_Command, frozen=True, kw_only=True):
    model: str | None = None


class ShowStatus(_Command, frozen=True, tag="status"):
    pass


class Observe(_ModelCommand, frozen=True, tag="observe"):
    pass


class Pause(_Command, frozen=True, tag="pause"):
    pass


class Resume(_Command, frozen=True, tag="resume"):
    pass


class SetPin(_ModelCommand, frozen=True, tag="pin"):
    split: Split | None = None
    frequency_mhz: Positive | None = None
    routes: Annotated[tuple[Route, ...], Meta(min_length=1, max_length=MAX_ROUTES)] | None = None
    clocks_mhz: dict[str, dict[str, Positive]] | None = None
    governor: Governor | None = None
    duration_s: Positive | None = None


class Unpin(_ModelCommand, frozen=True, tag="unpin"):
    pass


class Set(_ModelCommand, frozen=True, tag="set"):
    objective: Objective | UnsetType = UNSET
    target_fps: Positive | UnsetType | None = UNSET
    max_latency_ms: Positive | UnsetType | None = UNSET
    policy: str | UnsetType = UNSET
    temperature_limit_c: Annotated[float, Meta(ge=30)] | UnsetType = UNSET
    max_fps: Positive | UnsetType | None = UNSET
    max_power_w: Positive | UnsetType | None = UNSET
    max_frequency_mhz: Positive | UnsetType | None = UNSET
    persist: bool = False


class Unset(_ModelCommand, frozen=True, tag="unset"):
    key: str | Annotated[tuple[str, ...], Meta(min_length=1)] | UnsetType = UNSET
    """One or several of `SET_KEYS`. Left out: all."""


class Stop(_Command, frozen=True, tag="stop"):
    source: str | None = None
    """None is all of them."""


class Start(_Command, frozen=True, tag="start"):
    source: str | None = None


class Reload(_Command, frozen=True, tag="reload"):
    pass


class SaveCheckpoint(_Command, frozen=True, tag="save_checkpoint"):
    pass


Command = (
    ShowStatus
    | Observe
    | Pause
    | Resume
    | SetPin
    | Unpin
    | Set
    | Unset
    | Stop
    | Start
    | Reload
    | SaveCheckpoint
)

COMMANDS: dict[str, type[Command]] = {
    kind.__struct_config__.tag: kind for kind in get_args(Command)
}


_NOT_OVERRIDES = ("id", "model", "persist")
SET_KEYS = tuple(key for key in Set.__struct_fields__ if key not in _NOT_OVERRIDES)


class Reply(Struct, frozen=True, kw_only=True):
    id: CommandId
    ok: bool
    result: Any = UNSET
    error: str | UnsetType = UNSET


class _Identified(Struct):
    id: CommandId = None
    body: "_Identified | None" = None
    """A signed command is wrapped in one."""


def given_keys(command: Set | SetPin) -> dict[str, Any]:
    fields = msgspec.structs.asdict(command).items()
    return {k: value for k, value in fields if k not in _NOT_OVERRIDES and value is not UNSET}


def refusal(command_id: CommandId, error: object) -> Reply:
    return Reply(id=command_id, ok=False, error=str(error))


def id_in(payload: bytes) -> CommandId:
    """The id of a command that may be wrong in other ways, so that its refusal can carry it."""
    try:
        found = decode(payload, _Identified)
    except MessageError:
        return None
    return (found.body or found).id


def parse_command(payload: bytes) -> Command:
    """Read a JSON object, or a command's bare name."""
    payload = payload.removeprefix(b"\xef\xbb\xbf").strip()
    if payload.startswith(b"{"):
        fields = decode(payload, dict[str, Any])
    else:
        fields = {"command": payload[:64].strip(b'"').decode(errors="replace")}

    name = str(fields.get("command", "")).lower()
    if name not in COMMANDS:
        raise MessageError(f"unknown command {name[:64]!r}; use one of {', '.join(COMMANDS)}")
    for key in ("model", "source"):
        if isinstance(fields.get(key), int | float):
            fields[key] = str(fields[key])  # A name such as 2024, typed without quotes.
    try:
        # Not strict: automation tools often send numbers in quotes.
        return msgspec.convert(fields | {"command": name}, COMMANDS[name], strict=False)
    except msgspec.ValidationError as error:
        keys = ", ".join(key for key in COMMANDS[name].__struct_fields__ if key != "id")
        raise MessageError(f"{str(error)[:300]}; {name} takes {keys or 'no keys'}") from error
