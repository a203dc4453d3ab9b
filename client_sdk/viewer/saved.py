"""A batch as one HTML file.

Each record is a line of base64, so no text in it can end its element. The page unpacks an episode only
when it is opened. Each image is there once, however many episodes have it.
"""

import zlib
from base64 import b64encode
from collections.abc import Container, Iterable, Iterator
from os import PathLike
from pathlib import Path
from statistics import mean

import msgspec
from msgspec.structs import replace

from client_sdk.batch import Batch
from client_sdk.blobs import blob_digest
from client_sdk.episode import Episode
from client_sdk.formats import jsonl
from client_sdk.formats.values import to_jsonable
from client_sdk.records import Trajectory, Vocabulary
from client_sdk.viewer.listings import listings
from client_sdk.viewer.page import Page

EPISODES_PER_BLOCK = 16


def save_html(batch: Batch, path: str | PathLike[str], *, title: str = "batch") -> None:
    """Writes the viewer and all of `batch` to one file, which needs no server and no network."""
    jsonl.replace_file(Path(path), Page(live=False).html(_blocks(batch, title)))


def _blocks(batch: Batch, title: str) -> Iterator[bytes]:
    files = (image.data for one in batch.episodes for row in one.trajectories for image in row.images)
    images = {blob_digest(file): file for file in dict.fromkeys(files)}
    for file in images.values():
        yield from _block("image", [file], compress=False)
    for start in range(0, len(batch.episodes), EPISODES_PER_BLOCK):
        episodes = batch.episodes[start : start + EPISODES_PER_BLOCK]
        yield from _block("episodes", (_line(episode, images) for episode in episodes))
    index = {
        "title": title,
        "episodes_per_block": EPISODES_PER_BLOCK,
        "images": list(images),
        "summary": batch.summary(),
        # The page could not add them up exactly, as the summary does.
        "group_means": [mean(group.rewards) if group.rewards else None for group in batch.groups],
        **listings(batch.episodes),
    }
    yield from _block("vocabulary", [msgspec.json.encode(batch.vocabulary)])
    yield from _block("index", [msgspec.json.encode(to_jsonable(index))])


def _line(episode: Episode, images: Container[str]) -> bytes:
    rows = [_without_experts(row) for row in episode.trajectories]
    return jsonl.encode_line(replace(episode, trajectories=rows), Vocabulary(), images)


def _without_experts(row: Trajectory) -> Trajectory:
    """The page shows only their shape."""
    return replace(row, packed_experts=row.packed_experts and replace(row.packed_experts, data=b""))


def _block(name: str, records: Iterable[bytes], *, compress: bool = True) -> Iterator[bytes]:
    yield f'<script type="text/plain" data-block="{name}">'.encode()
    for record in records:
        yield b64encode(zlib.compress(record, 3) if compress else record) + b"\n"
    yield b"</script>\n"
