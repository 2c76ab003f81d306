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

# A table's title and notes, above its heading.
MAX_TITLE_LINES = 10

_SEPARATORS = "\t;,|"
_NAME_COLUMNS = ("display_name", "name", "class_name", "label", "class", "category")
_NUMBER_COLUMNS = ("class_id", "label_id", "id", "index", "number", "class", "label")
# Comments at the top, and the fence around a text that was copied from Markdown.
_WRAPPING = re.compile(r"\A(?:(?:```\w*|#+ +\S.*)\n)+|^```\s*\Z", re.MULTILINE)
_NUMBERED = re.compile(r"""["']?(\d{1,9})["']?(?:\s*[:,;|]\s*|\s+)(\S.*)""")
_QUOTED = re.compile(r"""(["'])(.*)\1""")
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
    return _WRAPPING.sub("", text.replace("\r\n", "\n").replace("\r", "\n"))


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
    lines = [line.strip() for line in text.splitlines() if line.strip()]
    rows = [line for line in lines if line.strip(_SEPARATORS)]
    # Elsewhere a comma may be a class, as it is for a model that reads text.
    return _from_table(text) or _numbered(rows) or _listed(rows if suffix == ".csv" else lines)


def _from_table(text: str) -> dict[int, str]:
    """From the rows below a heading that has a column of names. Empty if there is no such line."""
    lines = text.splitlines(keepends=True)
    for start, line in enumerate(lines[:MAX_TITLE_LINES]):
        separator = max(_SEPARATORS, key=line.count)
        heading = [
            _unquoted(cell.strip()).lower().replace(" ", "_") for cell in line.split(separator)
        ]
        names = next((heading.index(name) for name in _NAME_COLUMNS if name in heading), None)
        others = (name for name in _NUMBER_COLUMNS if name in heading)
        numbers = next((at for at in map(heading.index, others) if at != names), None)
        if names is not None and numbers is not None:
            rows = csv.reader(lines[start + 1 :], delimiter=separator, skipinitialspace=True)
            return _from_rows([row for row in rows if "".join(row).strip()], numbers, names)
    return {}


def _from_rows(rows: list[list[str]], numbers: int, names: int) -> dict[int, str]:
    labels: dict[int, str] = {}
    for row in rows:
        cells = [cell.strip() for cell in row] + [""] * max(numbers, names)
        number = re.fullmatch(r"(\d{1,9})(?:[.,]0+)?", cells[numbers])
        if not number or int(number[1]) in labels or not cells[names]:
            raise ValueError(f"the row {str(row)[:80]} needs a name and a class number of its own")
        labels[int(number[1])] = cells[names]
    if not labels:
        raise ValueError("it holds no names")
    return labels


def _numbered(lines: list[str]) -> dict[int, str]:
    """Empty unless each line starts with a number of its own, below any title."""
    numbered = [match for line in lines if (match := _NUMBERED.fullmatch(line))]
    labels = {int(match[1]): _unquoted(match[2].rstrip(",;")) for match in numbered}
    # Speed signs ("30 km/h") also start with numbers, but not from 0.
    if len(labels) == len(lines):
        return labels if min(labels, default=0) <= 1 else {}
    title_count = len(lines) - len(labels)
    is_table = [match[0] for match in numbered] == lines[title_count:] and len(labels) > 1
    return labels if is_table and title_count <= MAX_TITLE_LINES and numbered[0][1] == "0" else {}


def _listed(lines: list[str]) -> dict[int, str]:
    """A line's place is its class, or a cell's if there is only one line."""
    if len(lines) == 1 and (separator := next((s for s in ";\t," if s in lines[0]), None)):
        (cells,) = csv.reader(lines, delimiter=separator, skipinitialspace=True)
        lines = [cell.strip() for cell in cells if cell.strip()]
    return dict(enumerate(_unquoted(line.rstrip(",;") or line) for line in lines))


def _unquoted(name: str) -> str:
    """Spreadsheets quote a name that holds a comma, and pasted lists quote them all."""
    quoted = _QUOTED.fullmatch(name)
    return quoted[2] if quoted else name
