"""Parses a config file into YAML nodes, which keep their line numbers and their spelling."""

import re
from pathlib import Path

import yaml

from placerd.core.errors import ConfigError
from placerd.support.text import decode_text

_MAX_BYTES = 1 << 20

# The line's own text stays out of every message: it may hold a password.
_SYNTAX_FIXES = (
    (r"^```", "remove the ``` lines, which came along when the text was pasted"),
    (r"\t", "it holds a tab; YAML takes only spaces"),
    (r"\[[0-9a-fA-F:]*:[^\]]*\]:", 'put an IPv6 address in quotes, as in "[::]:10847"'),
    (r":\s+[*&!%@`]", "put a value that starts with a symbol in quotes"),
    (r"^\s*\w+\s*=", "write `key: value`, not `key = value`"),
    (r"^\s*\w+:[^\s:]", "put a space after the colon"),
)


def read_text(path: Path) -> str:
    """The file's text, however an editor saved it."""
    try:
        with path.open("rb") as file:
            data = file.read(_MAX_BYTES + 1)
    except OSError as error:
        raise ConfigError(f"cannot read the config file {path}: {error.strerror}") from None
    if len(data) > _MAX_BYTES:
        raise ConfigError(f"{path} is over 1 MB, so it is not a config file")
    # Another encoding is harmless in a comment. In a value, its replacement mark is refused.
    text = decode_text(data, otherwise="utf-8-sig")
    # Text pasted from a web page is often indented with no-break spaces.
    lines = text.replace("\N{NO-BREAK SPACE}", " ").splitlines()
    return "\n".join(line.rstrip() for line in lines)


def parse(text: str, origin: str) -> yaml.Node | None:
    """The document's root, or None if it is empty. Nothing is constructed from it."""
    try:
        root: yaml.Node | None = yaml.compose(text, Loader=yaml.BaseLoader)
    except yaml.MarkedYAMLError as error:
        line, problem = _explain(error, text.split("\n"))
        raise ConfigError(f"{origin}:{line + 1}: not valid YAML: {problem}") from None
    except (yaml.YAMLError, RecursionError):
        raise ConfigError(f"{origin}: not a YAML text file") from None
    return root


def _explain(error: yaml.MarkedYAMLError, lines: list[str]) -> tuple[int, str]:
    """The line to blame, from 0, and what to do about it."""
    noticed = error.problem_mark.line if error.problem_mark else 0
    began = error.context_mark.line if error.context_mark else noticed
    for line in (noticed, began, max(noticed - 1, 0)):
        for pattern, fix in _SYNTAX_FIXES:
            if re.search(pattern, lines[line]):
                return line, fix
    problem = " ".join(filter(None, (error.context, error.problem)))
    unclosed = "quoted" in problem or "flow" in problem or "simple key" in problem
    return began if unclosed else noticed, f"{problem}; check the indentation, colons and quotes"
