"""Class names, from the kinds of file that models come with."""

import csv
import json
import re
from pathlib import Path

import yaml

from placerd.core.errors import PlacerdError
from placerd.pipeline.model.class_names import class_names
from placerd.pipeline.model.literals import parse_literal
from placerd.support.text import decode_text

MAX_FILE_BYTES = 16 << 20
# Each line or list item takes memory once parsed: up to 100 bytes in JSON, and 1,000 in YAML.
MAX_ITEMS = 500_000
MAX_YAML_ITEMS = 60_000

_NUMBERED = re.compile(r"""["']?(\d{1,9})["']?(?:\s*[:,;|]\s*|\s+)(\S.*)""")
_QUOTED = re.compile(r"""(["'])(.*)\1,?""")
# A name may start with a bracket too, as "[unknown]" does.
_LITERAL = re.compile(r"""\s*(?:\w+\s*=\s*)?(\{\s*["'\d].*|[\[(]\s*["'\[].*)""", re.DOTALL)
_YAML = re.compile(r"^names:|\A\s*\[[^\]\n]*,[^\]\n]*\]\s*\Z", re.MULTILINE)


def read_labels(path: Path) -> dict[int, str]:
    """Names by class number, from text with one a line, JSON, YAML or a Python literal."""
    try:
        labels = _parse(_read_text(path), path.suffix.lower())
        if not labels:
            raise ValueError("it holds no names")
    except OSError as error:
        raise PlacerdError(f"cannot read the labels in {path}: {error.strerror}") from error
    except (ValueError, csv.Error, yaml.YAMLError, RecursionError) as error:
        raise PlacerdError(f"cannot read the labels in {path}: {error}") from error
    return labels


def _read_text(path: Path) -> str:
    if path.stat().st_size > MAX_FILE_BYTES:
        raise ValueError("it is too large to be a list of names")
    if not path.is_file():
        raise ValueError("it is not a file")
    text = decode_text(path.read_bytes())
    if "\0" in text or "\N{REPLACEMENT CHARACTER}" in text:
        raise ValueError("it is not text; save it as UTF-8")
    return text.replace("\r\n", "\n").replace("\r", "\n")


def _parse(text: str, suffix: str) -> dict[int, str]:
    is_yaml = suffix in (".yaml", ".yml") or _YAML.search(text)
    marks = ("\n", ",", "[", "{", "- ")
    if sum(map(text.count, marks)) > (MAX_YAML_ITEMS if is_yaml else MAX_ITEMS):
        raise ValueError("it is too large to be a list of names")
    if suffix == ".json":
        return class_names(json.loads(text))
    if suffix not in (".yaml", ".yml") and (literal := _LITERAL.fullmatch(text)):
        return class_names(parse_literal(literal[1]))
    if is_yaml:
        # BaseLoader keeps a class called "no" or "007" as it is written.
        return class_names(yaml.load(text, yaml.BaseLoader))
    return _from_lines([line.strip() for line in text.splitlines() if line.strip(" \t\xa0,;")])


def _from_lines(lines: list[str]) -> dict[int, str]:
    """A line's place is its class, unless every line starts with a number of its own."""
    numbered = [match for line in lines if (match := _NUMBERED.fullmatch(line))]
    labels = {int(match[1]): _unquoted(match[2]) for match in numbered}
    # Speed signs ("30 km/h") also start with numbers, but not from 0.
    if len(labels) == len(lines) and min(labels, default=0) <= 1:
        return labels
    if len(labels) > 1 and [match[0] for match in numbered] == lines[1:] and numbered[0][1] == "0":
        # The first line is a table's heading.
        return _from_lines(lines[1:])
    if len(lines) == 1 and (separator := next((s for s in ";\t," if s in lines[0]), None)):
        (cells,) = csv.reader(lines, delimiter=separator, skipinitialspace=True)
        lines = [cell.strip() for cell in cells if cell.strip()]
    return dict(enumerate(map(_unquoted, lines)))


def _unquoted(name: str) -> str:
    """Spreadsheets quote a name that holds a comma, and pasted lists quote them all."""
    quoted = _QUOTED.fullmatch(name)
    return quoted[2] if quoted else name
