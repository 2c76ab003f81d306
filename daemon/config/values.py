"""Reads one YAML value as the type that its key has in the schema.

Going by the schema, not by how the value looks, is what keeps `id: 007` and `commands: off` text
and makes `port: "1883"` a number.
"""

import math
import re
from collections.abc import Iterable
from pathlib import Path

from msgspec import inspect as schema
from yaml import MappingNode, Node, ScalarNode, SequenceNode

from placerd.support.uris import may_hold_password, shown

DECIMAL_COMMA_FIX = "write a decimal point, not a decimal comma, and no thousands separator"

_NULLS = ("", "~", "null")
_BOOLEANS = {
    **dict.fromkeys(("true", "yes", "on", "1"), True),
    **dict.fromkeys(("false", "no", "off", "0"), False),
}
# Characters and items in one key's value. An alias counts each time that it is used.
_MAX_VALUE_SIZE = 100_000


class BadValueError(ValueError):
    """What is wrong with a value. The caller adds the file, the line and the key."""


def quote(text: str) -> str:
    """A value as an error may show it."""
    return repr((shown(text, outline=True) if may_hold_password(text) else text)[:80])


def closest(word: str, known: Iterable[str], *, cutoff: float) -> list[str]:
    """The most similar of `known`, if any is similar enough."""
    import difflib  # A daemon whose config is right never needs its 0.2 MB.

    return difflib.get_close_matches(word, known, n=1, cutoff=cutoff)


def suggest(word: str, known: Iterable[str]) -> str:
    """The likeliest of `known` as a question, or else all of them."""
    choices = list(known)
    plain = word.lower().replace("-", "_")
    close = [choice for choice in choices if choice.startswith(f"{plain}_")]
    close += closest(plain, choices, cutoff=0.7)
    return f"did you mean {close[0]}?" if close else f"choose from {', '.join(choices)}"


def is_null(node: Node) -> bool:
    if not isinstance(node, ScalarNode):
        return False
    return not node.value or (not node.style and node.value.lower() in _NULLS)


def check_size(node: Node) -> None:
    """Refuse a value that YAML's aliases blow up: a few kilobytes can stand for gigabytes."""
    pending, size = [node], 0
    while pending:
        node = pending.pop()
        size += len(node.value)
        if size > _MAX_VALUE_SIZE:
            raise BadValueError(
                f"is too large: over {_MAX_VALUE_SIZE:,} characters once its aliases (*name) "
                "are written out"
            )
        if isinstance(node, SequenceNode):
            pending += node.value
        elif isinstance(node, MappingNode):
            pending += (part for entry in node.value for part in entry)


def resolve_path(text: str, folder: Path) -> Path:
    try:
        return folder / Path(text).expanduser()
    except RuntimeError:
        raise BadValueError(f"{quote(text)} starts with the home of an unknown user") from None


def read_value(node: Node, kind: schema.Type, folder: Path) -> object:
    """The value of a node that is not null. Relative paths start at `folder`."""
    match kind:
        case schema.UnionType():
            return _read_either(node, kind, folder)
        case schema.VarTupleType():
            return _read_list(node, kind, folder)
        case schema.TupleType():
            return _read_tuple(node, kind, folder)
        case schema.DictType():
            return _read_mapping(node, kind, folder)
        case schema.IntType() | schema.FloatType():
            return _read_number(_text(node), kind)
        case schema.BoolType():
            return _read_boolean(_text(node))
        case schema.LiteralType():
            return read_choice(_text(node), map(str, kind.values))
        case schema.CustomType():
            return resolve_path(_text(node), folder)
    return _text(node)


def read_choice(text: str, choices: Iterable[str]) -> str:
    known = list(choices)
    if text.lower() not in known:
        raise BadValueError(f"{quote(text)} is not a choice; {suggest(text, known)}")
    return text.lower()


def _text(node: Node) -> str:
    if not isinstance(node, ScalarNode):
        raise BadValueError("takes one value, not a list or a mapping; put text in quotes")
    text: str = node.value.strip()
    if node.tag.startswith("!") or "python" in node.tag:
        raise BadValueError("YAML tags are not supported; write the value itself")
    if "\N{REPLACEMENT CHARACTER}" in text:
        raise BadValueError("is not UTF-8; save the file as UTF-8")
    if re.match("[\u2018\u2019\u201c\u201d\u201e]", text):
        raise BadValueError('starts with a curly quote; use a straight one (")')
    if not text or not text.isprintable():
        raise BadValueError("must be one line of printable text")
    return text


def _read_either(node: Node, kind: schema.UnionType, folder: Path) -> object:
    words = [w for k in kind.types if isinstance(k, schema.LiteralType) for w in k.values]
    if words and _text(node).lower() in words:
        return _text(node).lower()
    main = next(k for k in kind.types if not isinstance(k, schema.NoneType))
    try:
        return read_value(node, main, folder)
    except BadValueError as error:
        if not words or isinstance(main, schema.LiteralType):
            raise
        raise BadValueError(f"{error} (or write {words[0]})") from None


def _items(node: Node) -> list[Node]:
    """A list's items. Plain text counts as a list with commas between them."""
    if isinstance(node, SequenceNode):
        return list(node.value)
    return [ScalarNode(node.tag, item) for item in _text(node).split(",")]


def _read_list(node: Node, kind: schema.VarTupleType, folder: Path) -> tuple[object, ...]:
    items = _items(node)
    if kind.min_length and not items:
        raise BadValueError("needs at least one item")
    return tuple(read_value(item, kind.item_type, folder) for item in items)


def _read_tuple(node: Node, kind: schema.TupleType, folder: Path) -> tuple[object, ...]:
    items, wanted = _items(node), len(kind.item_types)
    if len(items) != wanted:
        fix = f"; {DECIMAL_COMMA_FIX}" if len(items) > wanted else ""
        raise BadValueError(f"takes {wanted} numbers, not {len(items)}{fix}")
    return tuple(
        read_value(item, item_kind, folder)
        for item, item_kind in zip(items, kind.item_types, strict=True)
    )


def _read_mapping(node: Node, kind: schema.DictType, folder: Path) -> dict[str, object]:
    if not isinstance(node, MappingNode):
        raise BadValueError("takes a mapping, such as {input: [1, 3, 224, 224]}")
    mapping = {}
    for key, value in node.value:
        if (name := _text(key)) in mapping:
            raise BadValueError(f"{quote(name)} is repeated; keep one")
        mapping[name] = read_value(value, kind.value_type, folder)
    return mapping


def _read_boolean(text: str) -> bool:
    if text.lower() not in _BOOLEANS:
        raise BadValueError(f"{quote(text)} is neither true nor false")
    return _BOOLEANS[text.lower()]


def _read_number(text: str, kind: schema.IntType | schema.FloatType) -> float:
    number = _parse_number(text)
    if isinstance(kind, schema.IntType) and not number.is_integer():
        raise BadValueError(f"{text} is not a whole number")
    if kind.gt is not None and number <= kind.gt:
        raise BadValueError(f"{text} is too low; it must be above {kind.gt:g}")
    if kind.ge is not None and number < kind.ge:
        raise BadValueError(f"{text} is too low; the least is {kind.ge:g}")
    if kind.le is not None and number > kind.le:
        raise BadValueError(f"{text} is too high; the most is {kind.le:g}")
    return int(number) if isinstance(kind, schema.IntType) else number


def _parse_number(text: str) -> float:
    try:
        number = float(text)
    except ValueError:
        number = math.nan
    if math.isfinite(number):
        return number
    fix = ""
    if re.match(r"[-+]?[\d.]*\d,\d", text):
        fix = f"; {DECIMAL_COMMA_FIX}"
    elif re.fullmatch(r"[-+]?[\d.]+\s*[^\d\s.]+", text):
        fix = "; leave the unit out, since the key's name gives it"
    raise BadValueError(f"{quote(text)} is not a number{fix}")
