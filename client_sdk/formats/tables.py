"""CSV and TSV: a header and rows, in which every value is text."""

import csv
import re
from collections import Counter
from collections.abc import Iterable, Iterator
from io import StringIO
from pathlib import Path
from threading import Lock
from typing import Any, NamedTuple

from client_sdk.errors import FormatError
from client_sdk.formats.values import counted

SEPARATORS = {".csv": ",", ".tsv": "\t"}
ANY_SEPARATOR = ",;\t"
QUOTED = '"[^"]*+(?:""[^"]*+)*+"'
ROW_NUMBER = re.compile("0?|[1-9][0-9]*")
QUOTING = (
    'Put "quotes" around a cell that holds a separator, a line break or a quote, and double each quote in it.'
)

_field_limit = Lock()


class Row(NamedTuple):
    line: int
    cells: list[str]


def table_rows(text: str, path: Path) -> Iterator[tuple[str, dict[str, str]]]:
    # Excel's note of the separator, which the header shows as well.
    text = re.sub(r"\Asep=.(?=[\r\n])", "", text)
    errors = []
    for separator in _separators(text, SEPARATORS[path.suffix.lower()]):
        try:
            return _table(text, separator, path)
        except FormatError as error:
            errors.append(error)
    raise errors[0]


def _separators(text: str, named: str) -> list[str]:
    """Those in the header, the most frequent first, since a name may hold another: `id;task;cost, net`."""
    header = _first_line(re.sub(_quoted_cell(ANY_SEPARATOR), "name", text))
    found = [separator for separator in dict.fromkeys(named + ANY_SEPARATOR) if separator in header]
    return sorted(found, key=lambda one: header.count(f"{one} ") - header.count(one)) or [named]


def _first_line(text: str) -> str:
    return next((line for line in StringIO(text, newline="") if line.strip()), "")


def _quoted_cell(separators: str) -> str:
    return rf"(?<![^{separators}\r\n]){QUOTED}(?![^{separators}\r\n])"


def _table(text: str, separator: str, path: Path) -> Iterator[tuple[str, dict[str, str]]]:
    quoting: int = csv.QUOTE_MINIMAL
    if separator != "\t":
        text = _without_typed_spaces(text, separator)
        _check_spaces(text, separator, path)
    elif quoted := list(re.finditer(_quoted_cell(separator), text)):
        _check_quotes(text, quoted, path)
    else:
        quoting = csv.QUOTE_NONE
    rows = _read(text, separator, quoting, path)
    if not rows:
        return iter(())
    header, *body = rows
    _check_shape(header, body, path)
    columns = _columns(header, body, path).items()
    return ((f"Line {line} of {path}", {name: cells[i] for name, i in columns}) for line, cells in body)


def _masked(text: str, separator: str) -> str:
    """With the quoted cells blanked out to the same length, so that a place in one is that in the other."""
    return re.sub(_quoted_cell(separator), lambda cell: "_" * len(cell[0]), text)


def _without_typed_spaces(text: str, separator: str) -> str:
    """Where every separator has just one space after it, as in `a, b`, none of them belongs to a cell."""
    quoted = rf"(?:(?<![^\r\n])|(?<={separator} )){QUOTED}(?![^{separator}\r\n])"
    cells_and_gaps = re.compile(rf"{quoted}|({separator} ++|{separator}(?=[^\r\n]))")
    if any(found[1] not in (None, f"{separator} ") for found in cells_and_gaps.finditer(text)):
        return text
    return cells_and_gaps.sub(lambda found: separator if found[1] else found[0], text)


def _check_spaces(text: str, separator: str, path: Path) -> None:
    """In `a, b` as people type it the space is not part of the cell, and in what programs write it is."""
    masked = _masked(text, separator)
    header = _first_line(masked)
    pattern = re.compile(f"{separator} " if f"{separator} " in header else f'{separator} +"')
    if space := pattern.search(masked, masked.index(header) + len(header)):
        raise FormatError(
            f"{_place(text, space, path)} has a space after {separator!r}, which may or may not belong to "
            'the cell. Remove such spaces, also in the header, or put them inside "quotes".'
        )


def _check_quotes(text: str, quoted: list[re.Match[str]], path: Path) -> None:
    """People type quotes in TSV as text, so they are taken off only if a program could have put them all."""
    masked = _masked(text, "\t")
    # Some programs quote every text, and all quote an empty cell that is alone on its line.
    quotes_all = _first_line(text).startswith('"')
    plain = re.compile(r'"[^",;\t\r\n]*"' if "\t" in masked else r'"[^",;\t\r\n]+"')
    needless = (cell for cell in quoted if not quotes_all and plain.fullmatch(cell[0]))
    if stray := re.search('"', masked) or next(needless, None):
        raise FormatError(
            f"{_place(text, stray, path)} has a quote that no spreadsheet would write, so those of "
            f"{quoted[0][0]!r:.60} may or may not belong to its text. {QUOTING} Quote no other cell."
        )


def _place(text: str, found: re.Match[str], path: Path) -> str:
    return f"Line {len(StringIO(text[: found.start() + 1], newline='').readlines())} of {path}"


def _read(text: str, separator: str, quoting: Any, path: Path) -> list[Row]:
    """Without the blank rows."""
    reader = csv.reader(StringIO(text, newline=""), strict=True, delimiter=separator, quoting=quoting)
    rows = []
    line = 1
    with _field_limit:
        limit = csv.field_size_limit(max(csv.field_size_limit(), len(text)))
        try:
            for cells in reader:
                if any(cell.strip() for cell in cells):
                    rows.append(Row(line, cells))
                line = reader.line_num + 1
        except csv.Error as error:
            raise FormatError(
                f"Line {line} of {path} opens a quote that is not closed at the end of its cell "
                f"({error}, on line {reader.line_num}). {QUOTING}"
            ) from None
        finally:
            csv.field_size_limit(limit)
    return rows


def _check_shape(header: Row, body: list[Row], path: Path) -> None:
    names = _names(header)
    for row in body:
        if len(row.cells) != len(names):
            advice = QUOTING
            if row is body[0] or len(names) == 1:
                advice += f" If line {header.line} is a title, delete all above the header."
            raise FormatError(
                f"Line {row.line} of {path} has {counted(len(row.cells), 'cell')}, and the header on line "
                f"{header.line} has {len(names)}. {advice}"
            )
        if len(names) > 1 and _names(row) == names:
            raise FormatError(f"Line {row.line} of {path} repeats the header. Delete it.")


def _names(row: Row) -> list[str]:
    return [cell.removeprefix("\ufeff").strip() for cell in row.cells]


def require_distinct(names: Iterable[str], where: str) -> None:
    if repeated := [name for name, count in Counter(names).items() if count > 1]:
        raise FormatError(f"{where} has two columns named {repeated[0]!r:.80}. Rename one.")


def _columns(header: Row, body: list[Row], path: Path) -> dict[str, int]:
    """The place of each name. pandas and R give none to the first column, their index."""
    names = _names(header)
    where = f"Line {header.line} of {path}"
    require_distinct(filter(None, names), where)
    for index, name in enumerate(names):
        if name or index == 0:
            continue
        if used := next((row for row in body if row.cells[index].strip()), None):
            raise FormatError(
                f"{where} has no name for column {index + 1}, which has a value on line {used.line}. "
                f"Name it, or if line {header.line} is a title, delete all above the header."
            )
    has_ids = not all(ROW_NUMBER.fullmatch(row.cells[0]) for row in body)
    return {name: index for index, name in enumerate(names) if name or (index == 0 and has_ids)}
