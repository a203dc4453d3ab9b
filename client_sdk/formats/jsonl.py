"""The saved form of episodes: JSON Lines, where each line stands alone but for images that it shares."""

import os
import re
import secrets
import shutil
from collections import ChainMap
from collections.abc import Container, Iterable, Iterator
from contextlib import contextmanager
from pathlib import Path
from typing import Annotated, Any, BinaryIO

import msgspec
from msgspec import Meta, Struct, structs

from client_sdk.blobs import Blobs
from client_sdk.columns import columns_of
from client_sdk.episode import Episode
from client_sdk.errors import FormatError
from client_sdk.formats.saved_blobs import LineBlobs, SavedRow, check_digests, encoded_blobs
from client_sdk.formats.values import to_jsonable
from client_sdk.records import Trajectory, TurnSpan, Vocabulary
from client_sdk.result import is_scalar
from client_sdk.rewards import RESERVED_KEYS
from client_sdk.rows.lazy import built_copy, peek

TEXT_VERSION = 1
FORMAT_VERSION = 2
"""Of a line with more than ids, masks and logprobs, which a reader of the first would drop in silence."""
BOM = b"\xef\xbb\xbf"
LINE_OPENING = b'{"format_version":'

# Left out where they have no value, so that a line that lacked them is saved again as it was.
OPTIONAL_FIELDS = frozenset(
    [
        *("stop_reason", "main_guessed", "incidents", "earlier_attempts", "run_id"),
        *("model_seconds", "other_seconds", "base_reward"),
        *("metrics", "agent_rewards", "turn_rewards", "final_turn"),
    ]
)
OPTIONAL_ROW_FIELDS = frozenset(
    ["columns", "agent", "images", "packed_experts", "stray_placeholder", "advantage"]
)
OPTIONAL_TURN_FIELDS = frozenset(
    ["message_index", "began_at", "seconds", "cached_tokens", "adapter", "reward", "advantage"]
)
FORK_FIELDS_WITHOUT_CHANGE = ("cause", "other_id", "message_index", "before", "after")


class Stamp(Struct):
    format_version: Annotated[int, Meta(ge=1)]


class SavedEpisode(Episode, kw_only=True):
    trajectories: list[SavedRow] = msgspec.field(default_factory=list)  # type: ignore[assignment]
    vocabulary: Vocabulary = msgspec.field(default_factory=Vocabulary)
    blobs: dict[str, bytes] = msgspec.field(default_factory=dict)

    def filled(self, earlier: Blobs) -> Episode:
        check_digests(self.blobs)
        blobs = ChainMap(self.blobs, earlier)  # type: ignore[arg-type]
        fields = {name: getattr(self, name) for name in Episode.__struct_fields__}
        fields["trajectories"] = [row.filled(blobs) for row in self.trajectories]
        return Episode(**fields)


def used_vocabulary(episodes: Iterable[Episode], vocabulary: Vocabulary) -> Vocabulary:
    ids: set[int] = set()
    for episode in episodes:
        for row in episode.trajectories:
            ids.update(peek(row, "prompt_ids"), peek(row, "response_ids"))
    pieces = {token: vocabulary.pieces[token] for token in sorted(ids) if token in vocabulary.pieces}
    return Vocabulary(pieces, sorted(ids.intersection(vocabulary.special_ids)))


def encode_lines(episodes: Iterable[tuple[Episode, Vocabulary]]) -> Iterator[bytes]:
    written: set[str] = set()
    for episode, vocabulary in episodes:
        line = encode_line(episode, vocabulary, written)
        if any(row.images for row in episode.trajectories):
            written.update(encoded_blobs(line))
        yield line


def encode_line(episode: Episode, vocabulary: Vocabulary, written: Container[str] = ()) -> bytes:
    """It leaves out the images whose digests are in `written`."""
    blobs = LineBlobs()
    fields = _fields(episode, OPTIONAL_FIELDS)
    fields |= {name: to_jsonable(fields[name]) for name in ("sample", "metadata", "error")}
    if episode.earlier_attempts:
        fields["earlier_attempts"] = [to_jsonable(structs.asdict(one)) for one in episode.earlier_attempts]
    fields["trajectories"] = [_encoded_row(built_copy(row), blobs) for row in episode.trajectories]
    if episode.result is not None:
        # The metadata is what passed the limits on `extra_info`.
        extra_info = {key: value for key, value in fields["metadata"].items() if key not in RESERVED_KEYS}
        fields["result"] = _fields(episode.result, OPTIONAL_FIELDS) | {"extra_info": extra_info}
    fields["vocabulary"] = used_vocabulary([episode], vocabulary)
    images = {digest: data for digest, data in blobs.images.items() if digest not in written}
    if images or blobs.experts:
        fields["blobs"] = images | blobs.experts
    line = {"format_version": _version_of(episode), **fields}
    return msgspec.json.encode(line, enc_hook=to_jsonable) + b"\n"


def _version_of(episode: Episode) -> int:
    beyond_text = "columns", "images", "packed_experts", "stray_placeholder"
    if any(peek(row, name) for row in episode.trajectories for name in beyond_text):
        return FORMAT_VERSION
    return TEXT_VERSION


def _encoded_row(row: Trajectory, blobs: LineBlobs) -> msgspec.Raw:
    fields = _fields(structs.replace(row, **blobs.named(row)), OPTIONAL_ROW_FIELDS)
    if row.tools is None:
        del fields["tools"]
    if row.packed_experts:
        fields["routed_experts"] = fields.pop("packed_experts")
    fields["turns"] = [_turn_fields(turn) for turn in row.turns]
    return msgspec.Raw(msgspec.json.encode(fields, enc_hook=to_jsonable))


def _turn_fields(turn: TurnSpan) -> dict[str, Any]:
    fields = _fields(turn, OPTIONAL_TURN_FIELDS)
    if turn.fork and turn.fork.change is None:
        fields["fork"] = {name: getattr(turn.fork, name) for name in FORK_FIELDS_WITHOUT_CHANGE}
    return fields


def _fields(record: Struct, optional: frozenset[str]) -> dict[str, Any]:
    fields = structs.asdict(record)
    return {name: value for name, value in fields.items() if name not in optional or _has_value(value)}


def _has_value(value: object) -> bool:
    return (is_scalar(value) and value is not False) or bool(value)


def decode_line(line: bytes, where: str, earlier: Blobs) -> tuple[Episode, Vocabulary]:
    """`earlier` has the images of the lines before it."""
    line = line.removeprefix(BOM)
    try:
        version = msgspec.json.decode(line, type=Stamp).format_version
        if version <= FORMAT_VERSION:
            saved = msgspec.json.decode(line, type=SavedEpisode)
            for row in saved.trajectories:
                _check_columns(row)
            return saved.filled(earlier), saved.vocabulary
    except (ValueError, msgspec.DecodeError, RecursionError) as error:
        raise FormatError(
            f"{where} is not an episode as rollout-gateway saves it, in UTF-8: {error}"
        ) from None
    raise FormatError(f"{where} has format version {version}. Upgrade rollout-gateway to read it.")


def _check_columns(row: Trajectory) -> None:
    for column, items in columns_of(row).items():
        if len(items) != len(row.response_ids):
            raise ValueError(f"a row's ids and its {column.name} differ in length")
        if column.name in row.columns:
            try:
                msgspec.convert(items, list[list[float]] if column.ragged else list[float])
            except msgspec.ValidationError as error:
                raise ValueError(f"a row's {column.name} is damaged: {error}") from None


def numbered_lines(path: Path) -> Iterator[tuple[str, int, bytes]]:
    with path.open("rb") as file:
        yield from lines_of(file)


def lines_of(file: BinaryIO) -> Iterator[tuple[str, int, bytes]]:
    """Each line that is not blank, after its name for messages and its offset."""
    offset = 0
    for number, line in enumerate(file, 1):
        if line.removeprefix(BOM).strip():
            yield f"Line {number} of {file.name}", offset, line
        offset += len(line)


def is_torn(line: bytes) -> bool:
    """Whether this is the last line of a file whose writer was killed in the middle of it."""
    if line.endswith(b"\n") or not (line.startswith(LINE_OPENING) or LINE_OPENING.startswith(line)):
        return False
    if re.search(rb"}\s*" + re.escape(LINE_OPENING), line):
        # Episodes that no newline parts: taking them for one torn line would lose them all.
        return False
    try:
        msgspec.json.decode(line, type=msgspec.Raw)
    except (msgspec.DecodeError, RecursionError):
        return True
    return False


def replace_file(path: Path, lines: Iterable[bytes]) -> None:
    with replacing(path) as file:
        file.writelines(lines)


@contextmanager
def replacing(path: Path) -> Iterator[BinaryIO]:
    """Whatever goes wrong, `path` holds either all that it held or all that was written."""
    if path.exists() and not path.is_file():
        # A rename would put a file in the place of a pipe or of /dev/null.
        with path.open("wb") as stream:
            yield stream
        return
    path = path.resolve()
    path.parent.mkdir(parents=True, exist_ok=True)
    draft = path.with_name(f".{secrets.token_hex(8)}.tmp")
    try:
        with draft.open("xb") as file:
            if path.exists():
                shutil.copymode(path, draft)
            yield file
            file.flush()
            os.fsync(file.fileno())
        draft.replace(path)
    finally:
        draft.unlink(missing_ok=True)
