"""Sets a key in a config file's text, and leaves its comments and its layout alone."""

import json

from yaml import MappingNode, Node

from placerd.daemon.config import yaml as config_yaml


def with_value(text: str, key: str, value: str | int) -> str:
    """`text` must be a valid config, and `key` a `section.key`."""
    section, name = key.split(".")
    written = json.dumps(value, ensure_ascii=False)
    root = config_yaml.parse(text, "the config")
    if not isinstance(root, MappingNode):
        return f"{text.rstrip()}\n{section}:\n  {name}: {written}\n".lstrip()
    if (body := _find(root, section)) is None:
        return _insert(text, root, f"{section}: {{{name}: {written}}}")
    if not isinstance(body, MappingNode):
        return _replace(text, body, f"{{{name}: {written}}}")
    if (old := _find(body, name)) is None:
        return _insert(text, body, f"{name}: {written}")
    return _replace(text, old, written)


def _find(mapping: MappingNode, name: str) -> Node | None:
    return next((value for key, value in mapping.value if key.value == name), None)


def _replace(text: str, node: Node, written: str) -> str:
    before, after = text[: node.start_mark.index], text[node.end_mark.index :]
    if after.lstrip(" ").startswith("#"):
        width = node.end_mark.index - node.start_mark.index + after.index("#")
        written, after = written.ljust(width - 1) + " ", after.lstrip(" ")
    gap = "" if before.endswith(" ") else " "
    return f"{before}{gap}{written}{after}"


def _insert(text: str, mapping: MappingNode, entry: str) -> str:
    """As the first entry, where the indentation is known."""
    if mapping.flow_style:
        start, separator = mapping.start_mark.index + 1, ", "
    else:
        mark = mapping.value[0][0].start_mark
        start, separator = mark.index, "\n" + " " * mark.column
    return f"{text[:start]}{entry}{separator}{text[start:]}"
