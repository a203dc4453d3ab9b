"""The rows of a Parquet file, as plain Python values."""

import json
import re
from collections.abc import Iterator
from pathlib import Path
from typing import Any

import msgspec

from client_sdk.errors import FormatError
from client_sdk.formats.tables import require_distinct
from client_sdk.optional import extra, needing

MAGIC = b"PAR1"
UNNAMED_INDEX = re.compile(r"__index_level_\d+__")
"""What pandas adds to a frame that was filtered or shuffled."""
JSON_TYPE = "arrow.json"
ROWS_AT_ONCE = 1024


def parquet_rows(data: bytes, path: Path, as_json: bool) -> Iterator[tuple[str, dict[str, Any]]]:
    number = 0
    for batch in _batches(data, path):
        names = [name for name in batch.schema.names if not UNNAMED_INDEX.fullmatch(name)]
        require_distinct(names, str(path))
        columns = {name: _values(batch[name], name, number, path, as_json) for name in names}
        for cells in zip(*columns.values(), strict=True):
            number += 1
            yield f"Row {number} of {path}", dict(zip(names, cells, strict=True))


def _batches(data: bytes, path: Path) -> Iterator[Any]:
    with needing("Reading Parquet", extra("parquet")):
        import pyarrow
        import pyarrow.parquet
    try:
        file = pyarrow.parquet.ParquetFile(pyarrow.BufferReader(data), page_checksum_verification=True)
        # A pool of threads can hang a process that later forks, and saves little beside making the objects.
        yield from file.iter_batches(ROWS_AT_ONCE, use_threads=False)
    except (pyarrow.ArrowException, OSError, ValueError) as error:
        raise FormatError(f"{path} is not a whole Parquet file: {str(error).strip()}") from None


def _values(column: Any, name: str, rows_before: int, path: Path, as_json: bool) -> list[Any]:
    values: list[Any] = []
    kind = column.type
    holds_json = JSON_TYPE in str(kind)
    try:
        for cell in column:
            value = cell.as_py(maps_as_pydicts="strict")
            if holds_json:
                value = _with_json_read(value, kind)
            if as_json:
                value = msgspec.to_builtins(value, str_keys=True, enc_hook=_nanoseconds_as_text)
            values.append(value)
    except (ValueError, KeyError, TypeError, OverflowError, RecursionError) as error:
        where = f"Row {rows_before + len(values) + 1} of {path}"
        raise FormatError(f"{where} has a value in {name!r:.80} that cannot be read: {error}") from None
    return values


def _with_json_read(value: Any, kind: Any) -> Any:
    """`datasets` stores values of mixed types as JSON text, and marks them so."""
    if value is None:
        return None
    if getattr(kind, "extension_name", None) == JSON_TYPE:
        return json.loads(value)
    if isinstance(value, list):
        return [_with_json_read(item, getattr(kind, "value_type", None)) for item in value]
    if isinstance(value, dict) and hasattr(kind, "item_type"):
        return {key: _with_json_read(item, kind.item_type) for key, item in value.items()}
    if isinstance(value, dict):
        return {field.name: _with_json_read(value[field.name], field.type) for field in kind}
    return value


def _nanoseconds_as_text(value: Any) -> str:
    """pyarrow gives such times as pandas' own types."""
    if not hasattr(value, "isoformat"):
        raise TypeError(f"JSON has no form for a {type(value).__name__}")
    return str(value.isoformat())
