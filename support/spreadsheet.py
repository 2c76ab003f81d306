"""Reads CSV files as people and spreadsheets save them, and names the line when it cannot."""

import csv
import io
import math
import re
import unicodedata
from collections.abc import Collection, Iterable, Iterator
from pathlib import Path

from msgspec import Struct

from placerd.core.errors import PlacerdError
from placerd.support.text import decode_text

_DELIMITERS = ",;\t|"
# 1,234 and 1.234 each mean a thousand in some countries and a little over one in others.
_AMBIGUOUS = re.compile(r"[+-]?[1-9]\d{0,2}[.,]\d{3}")
_GROUP_SPACING = re.compile(r"(?<=\d)[ '\u2019](?=\d{3}(?!\d))")
# A comment or a total. #DIV/0! and its like are cells that went wrong, and must be reported.
_NOT_A_ROW = re.compile(r"#(?![A-Z/0]+[!?]?$)|(?i:(grand |sub)?totals?:?$)")

_Line = tuple[int, list[str]]


class Row(Struct, frozen=True):
    line: int
    numbers: dict[str, float]
    texts: dict[str, str]


def read_rows(
    path: Path,
    *,
    numbers: Collection[str],
    texts: Collection[str] = (),
    optional: Collection[str] = (),
) -> list[Row]:
    """The named columns of each row. Those in `optional` are left out where absent or empty."""
    wanted = (*numbers, *texts)
    required = [name for name in wanted if name not in optional]
    delimiter, header, lines = _find_table(path, _read_text(path), required)
    for name in wanted:
        if header.count(name) > 1:
            raise PlacerdError(f"{path} has two columns named {name}; remove one")
    records = [(line, _record(path, line, header, cells)) for line, cells in lines]
    if not records:
        raise PlacerdError(f"{path} has a header but no rows")
    cells = (record.get(name, "") for _, record in records for name in numbers)
    decimal_mark = _decimal_mark(cells) or ("." if delimiter == "," else None)

    rows = []
    for line, record in records:
        where = f"{path}, line {line}"
        if empty := [name for name in required if not record.get(name)]:
            raise PlacerdError(f"{where}: {empty[0]} is empty; fill it in or remove the line")
        parsed = {
            name: _number(record[name], decimal_mark, f"{where}: {name}")
            for name in numbers
            if record.get(name)
        }
        rows.append(Row(line, parsed, {name: record[name] for name in texts if record.get(name)}))
    return rows


def _read_text(path: Path) -> str:
    try:
        content = path.read_bytes()
    except OSError as error:
        raise PlacerdError(f"cannot read {path}: {error.strerror}") from error
    if content.startswith((b"PK\x03\x04", b"\xd0\xcf\x11\xe0")):
        raise PlacerdError(f"{path} is a workbook or an archive; save the sheet as CSV")
    text = decode_text(content)
    if "\N{REPLACEMENT CHARACTER}" in text and "\N{REPLACEMENT CHARACTER}".encode() not in content:
        raise PlacerdError(f"{path} is not text; save it as CSV in UTF-8")
    # Ctrl-Z ends the files of some old Windows programs.
    return text.replace("\ufeff", "").rstrip("\x1a")


def _find_table(path: Path, text: str, required: list[str]) -> tuple[str, list[str], list[_Line]]:
    """The delimiter, header and rows, wherever a line names every required column."""
    missing = required
    for delimiter in _DELIMITERS:
        lines = _lines(path, text, delimiter)
        for _, cells in lines:
            header = _as_header(cells)
            missing = min(missing, [name for name in required if name not in header], key=len)
            if not missing:
                # Files that were joined end to end repeat their header.
                return delimiter, header, [row for row in lines if _as_header(row[1]) != header]
    raise PlacerdError(
        f"{path} has no column {missing[0]}; its header must name {', '.join(required)}"
    )


def _lines(path: Path, text: str, delimiter: str) -> Iterator[_Line]:
    """Without empty ones, comments and totals."""
    reader = csv.reader(io.StringIO(text, newline=None), delimiter=delimiter, skipinitialspace=True)
    try:
        for raw_cells in reader:
            cells = [_clean(cell) for cell in raw_cells]
            if any(cells) and not _NOT_A_ROW.match(cells[0]):
                yield reader.line_num, cells
    except csv.Error as error:
        raise PlacerdError(f"{path}, line {reader.line_num}: this is not CSV: {error}") from error


def _clean(cell: str) -> str:
    return unicodedata.normalize("NFKC", cell).strip(" \t\n\0\u200b")


def _as_header(cells: list[str]) -> list[str]:
    return [re.sub(r"[\W_]+", "_", cell.casefold()).strip("_") for cell in cells]


def _record(path: Path, line: int, header: list[str], cells: list[str]) -> dict[str, str]:
    if any(cells[len(header) :]):
        raise PlacerdError(
            f"{path}, line {line}: {len(cells)} cells under {len(header)} column names; "
            "put quotes round any cell that holds the separator"
        )
    return dict(zip(header, cells, strict=False))


def _decimal_mark(cells: Iterable[str]) -> str | None:
    """The first that a number gives away."""
    for cell in cells:
        marks: list[str] = re.findall(r"[.,]", cell)
        if marks and not _AMBIGUOUS.fullmatch(cell):
            only_groups = marks.count(marks[-1]) > 1
            return {".": ",", ",": "."}[marks[-1]] if only_groups else marks[-1]
    return None


def _number(cell: str, decimal_mark: str | None, where: str) -> float:
    if decimal_mark is None and _AMBIGUOUS.fullmatch(cell):
        raise PlacerdError(
            f"{where} is {cell}, which may have decimals or thousands; "
            "save the file with commas between cells and points before decimals"
        )
    group_mark = "." if decimal_mark == "," else ","
    plain = _GROUP_SPACING.sub("", cell).replace("\u2212", "-")
    grouped = re.fullmatch(rf"[+-]?[1-9]\d{{0,2}}(\{group_mark}\d{{3}})+([.,]\d*)?", plain)
    plain = plain.replace(group_mark, "" if grouped else "?").replace(",", ".")
    try:
        value = float(plain)
    except ValueError:
        value = math.nan
    if not math.isfinite(value):
        raise PlacerdError(f"{where} must be a number, not {cell[:40]!r}")
    return value
