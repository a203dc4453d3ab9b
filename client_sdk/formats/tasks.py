"""A set of tasks, in any of the forms that people have."""

import json
from collections.abc import Iterator
from io import BytesIO
from os import PathLike
from pathlib import Path
from typing import Any

from client_sdk.errors import FormatError
from client_sdk.formats.harbor_tasks import read_harbor_tasks
from client_sdk.formats.jsonl import BOM
from client_sdk.formats.parquet_tasks import MAGIC, parquet_rows
from client_sdk.formats.tables import SEPARATORS, table_rows
from client_sdk.layouts import is_messages

ONE_A_LINE = "Put one whole object on each line."
AS_UTF_8 = (
    'Save the file as UTF-8 ("CSV UTF-8" in Excel). '
    "If it is compressed, unpack it; Parquet is the only binary format that is read."
)
OTHER_FORMATS = "Tasks can also be a JSON array, Parquet, or a table whose name ends in .csv or .tsv."

Located = Iterator[tuple[str, Any]]
"""Each task, after the name of its place for messages."""


def load_tasks(path: str | PathLike[str]) -> list[dict[str, Any]]:
    """The samples in JSON Lines, a JSON array, CSV, TSV, Parquet or a folder of Harbor tasks, as stored."""
    return [task for _, task in located_tasks(Path(path), as_json=False)]


def located_tasks(path: Path, as_json: bool) -> Located:
    """With `as_json`, Parquet's bytes, times and decimals come as text, for a command or a service."""
    is_empty = True
    for where, task in _values(path, as_json):
        if not isinstance(task, dict):
            raise FormatError(f'{where} must be a mapping such as {{"raw_prompt": "..."}}, not {task!r:.80}')
        is_empty = False
        yield where, task
    if is_empty:
        raise FormatError(f'{path} has no tasks. Give each a line or a row, such as {{"raw_prompt": "..."}}')


def _values(path: Path, as_json: bool) -> Located:
    if path.is_dir():
        return ((f"The task {task['task']}", task) for task in read_harbor_tasks(path))
    # Whole and only once, since it may be a pipe.
    data = path.read_bytes()
    suffix = path.suffix.lower()
    lines = (line for _, line in _lines(data))
    first_line = next(lines, b"")
    if (first := _object(first_line)) is not None:
        if not any(lines) and _is_whole_set(first, suffix):
            raise FormatError(
                f"{path} is one object, which seems to hold all the tasks under {list(first)!r:.80}. Save an "
                'array of them, as pandas does with orient="records". If it is one task, put [ ] around it.'
            )
        return _json_lines(data, path)
    if suffix in SEPARATORS:
        return table_rows(_text(data, path), path)
    if suffix == ".parquet" or data.startswith(MAGIC):
        return parquet_rows(data, path, as_json)
    if first_line.lstrip().startswith(b"["):
        return _json_array(_text(data, path), path)
    if first_line.strip() == b"{" and _object(data.removeprefix(BOM)) is not None:
        raise FormatError(f"{path} is one object over several lines. Save the tasks as an array: [{{...}}].")
    if b"\t" in first_line.strip() and not first_line.lstrip().startswith(b"{") and first_line.isascii():
        raise FormatError(f"{path} seems to be a table with tabs. Give it a name that ends in .tsv.")
    return _json_lines(data, path)


def _lines(data: bytes) -> Iterator[tuple[int, bytes]]:
    """Files that were joined with `cat` have a byte order mark each."""
    lines = (line.removeprefix(BOM) for line in BytesIO(data))
    return ((number, line) for number, line in enumerate(lines, 1) if line.strip())


def _object(line: bytes) -> dict[str, Any] | None:
    try:
        return dict(json.loads(line.decode())) if line.lstrip().startswith(b"{") else None
    except (ValueError, RecursionError):
        return None


def _is_whole_set(only: dict[str, Any], suffix: str) -> bool:
    """Columns, or a wrapper such as {"data": [...]}. pandas keys each column by row number."""
    values = only.values()
    if suffix == ".json":
        return bool(only) and all(isinstance(one, list | dict) and not is_messages(one) for one in values)
    return bool(only) and all(isinstance(one, dict) and "".join(one).isdecimal() for one in values)


def _text(data: bytes, path: Path, first_line: int = 1) -> str:
    try:
        text = data.decode("utf-8-sig")
    except UnicodeDecodeError as error:
        number = first_line + error.object.count(b"\n", 0, error.start)
        raise FormatError(f"Line {number} of {path} is not UTF-8. {AS_UTF_8}") from None
    if "\0" in text[:4]:
        raise FormatError(f"Line {first_line} of {path} has zero bytes, as UTF-16 does. {AS_UTF_8}")
    return text


def _json_lines(data: bytes, path: Path) -> Located:
    advice = f"{ONE_A_LINE} {OTHER_FORMATS}"
    for number, line in _lines(data):
        where = f"Line {number} of {path}"
        try:
            value = _parsed(_text(line, path, number), where)
        except json.JSONDecodeError as error:
            if b"}\r{" in line:
                advice = "End each line with LF or CRLF, not with CR alone."
            raise FormatError(f"{where} is not JSON ({_cause(error, error.pos + 1)}). {advice}") from None
        yield where, _whole_characters(value, where)
        advice = ONE_A_LINE


def _json_array(text: str, path: Path) -> Located:
    try:
        items = _parsed(text, str(path))
    except json.JSONDecodeError as error:
        raise FormatError(
            f"Line {error.lineno} of {path} is not JSON ({_cause(error, error.colno)}). "
            "A file that starts with [ must be one array of objects."
        ) from None
    for number, item in enumerate(items, 1):
        where = f"Item {number} of {path}"
        yield where, _whole_characters(item, where)


def _cause(error: json.JSONDecodeError, column: int) -> str:
    before, after = error.doc[: error.pos].rstrip()[-20:], error.doc[error.pos : error.pos + 20].rstrip()
    place = f"after {before!r}" if before else f"which has {after!r}"
    return f"{error.msg.removesuffix(' at')} at column {column}, {place}"


def _parsed(text: str, where: str) -> Any:
    try:
        return json.loads(text)
    except json.JSONDecodeError:
        raise
    except RecursionError:
        raise FormatError(f"{where} is nested too deeply.") from None
    except ValueError as error:
        raise FormatError(f"{where}: {error}") from None


def _whole_characters(value: Any, where: str) -> Any:
    try:
        json.dumps(value, ensure_ascii=False).encode()
    except UnicodeEncodeError:
        raise FormatError(f"{where} holds half of a surrogate pair, such as \\ud83d alone.") from None
    except RecursionError:
        raise FormatError(f"{where} is nested too deeply.") from None
    return value
