"""Records as JSON Lines or Parquet, written as they come."""

from collections.abc import Callable, Iterable, Iterator
from itertools import chain
from math import prod
from pathlib import Path
from typing import Any, BinaryIO

import msgspec
import numpy as np

from client_sdk.export.file_records import Record
from client_sdk.formats.values import counted
from client_sdk.optional import extra, needing

Writer = Callable[[Iterable[Record], BinaryIO], list[str]]
"""Gives what the user should know of the file."""

HEAD_BYTES = 16 * 2**10
"""Far less than the first block of a file, from which `datasets` takes the types."""
LONGEST_LINE_BYTES = 10**6
"""Of those that the JSON reader of pyarrow 27 takes."""
ROW_GROUP_BYTES = 16 * 2**20

_encode = msgspec.json.Encoder(enc_hook=lambda array: array.tolist()).encode


def writer_for(path: Path) -> Writer:
    suffix = path.suffix.lower()
    if suffix == ".jsonl":
        return _write_json_lines
    if suffix == ".parquet":
        with needing("Writing Parquet", extra("parquet")):
            import pyarrow.parquet  # noqa: F401
        return _write_parquet
    raise ValueError(f"The name of {path} must end in .jsonl or .parquet, which picks the format.")


def _write_json_lines(records: Iterable[Record], file: BinaryIO) -> list[str]:
    rest, head, size = iter(records), [], 0
    for record in rest:
        head.append(record)
        if (size := size + len(_encode(record))) >= HEAD_BYTES:
            break
    _keep_messages_apart(head, is_whole=size < HEAD_BYTES)
    long = 0
    for record in chain(head, rest):
        long += file.write(_encode(record) + b"\n") > LONGEST_LINE_BYTES
    if not long:
        return []
    return [f"In {counted(long, 'row')}: a line of over 1 MB, on which `datasets` can fail. Write Parquet."]


def _keep_messages_apart(head: list[Record], *, is_whole: bool) -> None:
    """`datasets` takes each message as it is only if the first ones differ in their keys.

    Otherwise it fails on a later call, or reads the text "42" beside an image as a number. So one reply
    gets the weight that it has by default.
    """
    messages = [message for record in head for message in record.get("messages", ())]
    is_plain = is_whole and all(isinstance(message["content"], str) for message in messages)
    if not is_plain and len({frozenset(message) for message in messages}) == 1:
        head[0]["messages"][-1]["weight"] = 1


def _write_parquet(records: Iterable[Record], file: BinaryIO) -> list[str]:
    import pyarrow.parquet as pq

    tables = _row_groups(records)
    first = next(tables)
    with pq.ParquetWriter(file, first.schema, compression="zstd") as writer:
        for table in chain([first], tables):
            writer.write_table(table)
    return []


def _row_groups(records: Iterable[Record]) -> Iterator[Any]:
    import pyarrow as pa

    rows, size = [], 0
    for record in records:
        rows.append(pa.record_batch({name: _cell(name, value) for name, value in record.items()}))
        if (size := size + rows[-1].nbytes) >= ROW_GROUP_BYTES:
            yield pa.Table.from_batches(rows)
            rows, size = [], 0
    if rows:
        yield pa.Table.from_batches(rows)


def _cell(name: str, value: Any) -> Any:
    """A column of one row, whose type is the same in every row."""
    import pyarrow as pa

    if name == "messages":
        items = pa.array([_encode(message) for message in value], pa.string()).cast(pa.json_())
        return pa.ListArray.from_arrays([0, len(items)], items)
    if name == "images":
        return pa.array([value], pa.list_(pa.string()))
    if isinstance(value, str):
        return pa.array([value], pa.string())
    if name == "routed_experts":
        value = value.astype(np.int32)
    array = np.asarray(value)
    cell = pa.array(array.ravel())
    for axis in reversed(range(array.ndim)):
        offsets = np.arange(prod(array.shape[:axis]) + 1, dtype=np.int32) * array.shape[axis]
        cell = pa.ListArray.from_arrays(offsets, cell)
    return cell
