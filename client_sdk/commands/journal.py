"""A saved batch that grows as episodes end, and that a later run takes up where this one stopped."""

import fcntl
import os
from collections.abc import Iterator, Sequence
from contextlib import contextmanager
from itertools import groupby
from operator import itemgetter
from pathlib import Path
from typing import Any, BinaryIO
from uuid import uuid4

from msgspec import Struct, structs

from client_sdk.calling import describe
from client_sdk.episode import Advantage, Episode, attempts_of, failed_unscored
from client_sdk.errors import FormatError, RolloutError
from client_sdk.formats import jsonl
from client_sdk.formats.saved_blobs import BlobsOnDisk
from client_sdk.formats.values import to_jsonable
from client_sdk.records import Vocabulary
from client_sdk.running.rollout import Job
from client_sdk.running.scheduler import completed_group


class Entry(Struct):
    """Rows stay on disk, but for one group's at a time, so a run may be larger than memory."""

    offset: int
    outline: Episode


class Journal:
    def __init__(self, path: Path, file: BinaryIO, tasks: Sequence[dict[str, Any]]) -> None:
        self.path = path
        self._file = file
        self._tasks = tasks
        self._entries: dict[tuple[int, int], Entry] = {}
        self._blobs = BlobsOnDisk(file)
        self._read()

    def remaining_jobs(self, n: int) -> list[Job]:
        """Those that have not run, and those that failed with no reward."""
        outlines = [entry.outline for entry in self._entries.values()]
        group_ids = {outline.sample_index: outline.group_id for outline in outlines}
        run_id = next((outline.run_id for outline in outlines if outline.run_id), "")
        jobs = []
        for index, task in enumerate(self._tasks):
            group_id = group_ids.get(index) or uuid4().hex
            for repeat in range(n):
                entry = self._entries.get((index, repeat))
                if entry is None:
                    jobs.append(Job(group_id, index, repeat, task, run_id))
                elif failed_unscored(entry.outline):
                    jobs.append(Job(group_id, index, repeat, task, run_id, attempts_of(entry.outline)))
        return jobs

    def append(self, episode: Episode, vocabulary: Vocabulary) -> None:
        offset = self._file.seek(0, os.SEEK_END)
        line = jsonl.encode_line(episode, vocabulary, self._blobs)
        self._file.write(line)
        self._file.flush()
        self._index(episode, line, offset)

    def finish(self, advantage: Advantage) -> None:
        """Writes the file again: in order, with advantages, and without failures that were run again."""
        jsonl.replace_file(self.path, jsonl.encode_lines(self._completed(advantage)))

    def _completed(self, advantage: Advantage) -> Iterator[tuple[Episode, Vocabulary]]:
        for _, keys in groupby(sorted(self._entries), key=itemgetter(0)):
            saved = [self._load(self._entries[key]) for key in keys]
            try:
                completed_group([episode for episode, _ in saved], advantage)
            except Exception as error:
                message = f"The advantages failed, and the episodes are saved without. {describe(error)}"
                raise RolloutError(message) from None
            yield from saved

    def _load(self, entry: Entry) -> tuple[Episode, Vocabulary]:
        self._file.seek(entry.offset)
        return jsonl.decode_line(self._file.readline(), str(self.path), self._blobs)

    def _read(self) -> None:
        line = b"\n"
        for where, offset, line in jsonl.numbered_lines(self.path):
            if jsonl.is_torn(line):
                self._file.truncate(offset)
                return
            episode, _ = jsonl.decode_line(line, where, self._blobs)
            self._check(episode, where)
            self._index(episode, line, offset)
        if not line.endswith(b"\n"):
            self._file.write(b"\n")

    def _check(self, episode: Episode, where: str) -> None:
        index = episode.sample_index
        if not 0 <= index < len(self._tasks) or to_jsonable(self._tasks[index]) != episode.sample:
            raise FormatError(
                f"{where} is an episode of another task than task {index + 1}. "
                "To resume, keep the tasks in their order; to start anew, choose another --out."
            )
        earlier = self._entries.get((index, episode.repeat_index))
        if earlier and not failed_unscored(earlier.outline):
            raise FormatError(
                f"{where} repeats an episode, so the file is not from one run. Choose another --out."
            )

    def _index(self, episode: Episode, line: bytes, offset: int) -> None:
        self._blobs.add(line, offset)
        outline = structs.replace(episode, trajectories=[], sample={}, metadata={}, result=None)
        self._entries[episode.sample_index, episode.repeat_index] = Entry(offset, outline)


def saved_episodes(path: Path) -> Iterator[Episode]:
    """One at a time, holding none."""
    with path.open("rb") as file:
        blobs = BlobsOnDisk(file)
        for where, offset, line in jsonl.numbered_lines(path):
            yield jsonl.decode_line(line, where, blobs)[0]
            blobs.add(line, offset)


@contextmanager
def open_journal(
    path: Path, tasks: Sequence[dict[str, Any]], advantage: Advantage = "mean"
) -> Iterator[Journal]:
    if path.exists() and not path.is_file():
        raise RolloutError(f"{path} is not a regular file, so a run could not resume from it.")
    path.parent.mkdir(parents=True, exist_ok=True)
    with path.open("a+b") as file:
        try:
            fcntl.flock(file, fcntl.LOCK_EX | fcntl.LOCK_NB)
        except BlockingIOError:
            raise RolloutError(
                f"Another run is writing {path}. Wait for it, or choose another --out."
            ) from None
        journal = Journal(path, file, tasks)
        try:
            yield journal
        finally:
            journal.finish(advantage)
