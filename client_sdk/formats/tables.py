"""CSV and TSV: a header and rows, in which every value is text."""

import csv
import re
from collections import Counter
from collections.abc import Iterator
from io import StringIO
from pathlib import Path
from typing import Any, NamedTuple

from client_sdk.errors import FormatError
from client_sdk.formats.values import counted

SEPARATORS = {".csv": ",", ".tsv": "\t"}
ANY_SEPARATOR = ",;\t|"
QUOTING = (
    'Put "quotes" around a cell that holds a separator, a line break or a quote, and double each quote in it.'
)


class Row(NamedTuple):
    line: int
    cells: list[str]


def table_rows(text: str, path: Path) -> Iterator[tuple[str, dict[str, str]]]:
    rows = _split(text, path)
    if not rows:
        return
    header, *body = rows
    _check_shape(header, body, path)
    columns = _columns(header, body, path)
    for row in body:
        yield f"Line {row.line} of {path}", {name: row.cells[index] for name, index in columns.items()}


def _split(text: str, path: Path) -> list[Row]:
    """The header says how the rows are written."""
    # Excel's note of the separator, which the header shows as well.
    text = re.sub(r"\Asep=.(?=[\r\n])", "", text)
    lines = enumerate(StringIO(text, newline=""), 1)
    header = next((Row(number, [line]) for number, line in lines if line.strip()), None)
    if header is None:
        return []
    (line,) = header.cells
    outside_quotes = re.sub('"[^"]*"', "name", line)
    separator = _separator(outside_quotes, header.line, path)
    is_spaced = f"{separator} " in outside_quotes
    if separator == "\t" and not line.startswith('"'):
        rows = _tab_separated(text, path)
    else:
        rows = _read(text, path, delimiter=separator, skipinitialspace=is_spaced)
    if rows and len(rows[0].cells) == 1 and not line.startswith('"'):
        _check_no_table_below(rows, separator, path)
    return rows


def _separator(header: str, number: int, path: Path) -> str:
    named = SEPARATORS[path.suffix.lower()]
    found = [separator for separator in ANY_SEPARATOR if separator in header]
    if not found or (named == "\t" and named in found):
        return named
    if len(found) > 1:
        raise FormatError(
            f"Line {number} of {path} has both {found[0]!r} and {found[1]!r} between its names. "
            'Separate them with one, and put "quotes" around a name that holds the other.'
        )
    return found[0]


def _read(text: str, path: Path, **dialect: Any) -> list[Row]:
    """Without the blank rows."""
    reader = csv.reader(StringIO(text, newline=""), strict=True, **dialect)
    rows = []
    line = 1
    # The limit is the whole process's. Putting it back could fail another thread in the middle of a file.
    csv.field_size_limit(max(csv.field_size_limit(), len(text)))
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
    return rows


def _tab_separated(text: str, path: Path) -> list[Row]:
    """Spreadsheets and pandas quote cells as in CSV, while to other programs a quote is only text."""
    plain = _read(text, path, delimiter="\t", quoting=csv.QUOTE_NONE)
    opening = [(row.line, cell) for row in plain for cell in row.cells if cell.startswith('"')]
    if not opening:
        return plain
    may_be_plain = len({len(row.cells) for row in plain}) == 1
    # Only a writer that quotes would double a quote.
    has_doubled = any(re.fullmatch(r'"[^"]*+(""[^"]*+)++"', cell) for _, cell in opening)
    try:
        quoted = _read(text, path, delimiter="\t")
    except FormatError:
        if may_be_plain and not has_doubled:
            return plain
        raise
    had_to_quote = any(re.search("[\t\r\n]", cell) for row in quoted for cell in row.cells)
    is_one_column = len(plain[0].cells) == 1
    # Excel also quotes for a comma.
    only_commas = all("," in cell and cell.endswith('"') for _, cell in opening)
    if not may_be_plain or has_doubled or only_commas or (had_to_quote and is_one_column):
        return quoted
    line, cell = opening[0]
    raise FormatError(
        f"Line {line} of {path} has the cell {cell!r:.60}, whose quotes may or may not belong to its text. "
        'If they do, write it as """text""". If not, remove them, or put "quotes" around the first name too.'
    )


def _check_no_table_below(rows: list[Row], default: str, path: Path) -> None:
    """A title has no separator, so rows that have another than the default would each pass for one cell."""
    header, *body = rows
    if len(body) < 2:
        return
    for separator in ANY_SEPARATOR.replace(default, ""):
        names = body[0].cells[0].split(separator)
        is_header = len(names) > 1 and all(re.fullmatch(r'[\w"][\w" .-]*', name) for name in names)
        if is_header and all(separator in row.cells[0] for row in body):
            raise FormatError(
                f"Line {header.line} of {path} has one name, and each row below it has {separator!r}. "
                'If it is a title, delete it. If it names the only column, put "quotes" around it.'
            )


def _check_shape(header: Row, body: list[Row], path: Path) -> None:
    names = _names(header)
    for row in body:
        if len(row.cells) != len(names):
            advice = QUOTING
            if row is body[0] or len(names) == 1:
                title = " ".join(names)
                advice = f"If that line, {title!r:.60}, is a title, delete all above the header. {QUOTING}"
            raise FormatError(
                f"Line {row.line} of {path} has {counted(len(row.cells), 'cell')}, and the header on line "
                f"{header.line} has {len(names)}. {advice}"
            )
        if _names(row) == names:
            raise FormatError(f"Line {row.line} of {path} repeats the header. Delete it.")


def _names(row: Row) -> list[str]:
    return [cell.removeprefix("\ufeff").strip() for cell in row.cells]


def _columns(header: Row, body: list[Row], path: Path) -> dict[str, int]:
    """The place of each name. A column with none may be empty, or be the row numbers of pandas or R."""
    names = _names(header)
    where = f"Line {header.line} of {path}"
    if repeated := [name for name, count in Counter(names).items() if name and count > 1]:
        raise FormatError(f"{where} has two columns named {repeated[0]!r:.80}. Rename one.")
    for index, name in enumerate(names):
        if name or (index == 0 and all(row.cells[0].isdecimal() for row in body)):
            continue
        if used := next((row for row in body if row.cells[index].strip()), None):
            raise FormatError(
                f"{where} has no name for column {index + 1}, which has a value on line {used.line}. "
                f"Name it, or if line {header.line} is a title, delete all above the header."
            )
    return {name: index for index, name in enumerate(names) if name}
