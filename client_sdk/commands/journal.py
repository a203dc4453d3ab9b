"""A saved batch that grows as episodes end, and that a later run takes up where this one stopped."""

import fcntl
import os
from collections import defaultdict
from collections.abc import Iterator, Sequence
from contextlib import contextmanager
from pathlib import Path
from typing import Any, BinaryIO
from uuid import uuid4

from msgspec import Struct, structs

from client_sdk.episode import Episode
from client_sdk.errors import FormatError, RolloutError
from client_sdk.formats import jsonl
from client_sdk.formats.values import to_jsonable
from client_sdk.records import Vocabulary
from client_sdk.running.rollout import Job
from client_sdk.running.scheduler import completed_group


class Entry(Struct):
    """Rows stay on disk, so a run may be larger than memory."""

    offset: int
    outline: Episode


class Journal:
    def __init__(self, path: Path, file: BinaryIO, tasks: Sequence[dict[str, Any]]) -> None:
        self.path = path
        self._file = file
        self._tasks = tasks
        self._entries: dict[tuple[int, int], Entry] = {}
        self._read()

    def remaining_jobs(self, n: int) -> list[Job]:
        """Those that have not run, and those that failed."""
        group_ids = {key[0]: entry.outline.group_id for key, entry in self._entries.items()}
        done = {key for key, entry in self._entries.items() if entry.outline.status != "failed"}
        jobs = []
        for index, task in enumerate(self._tasks):
            group_id = group_ids.get(index) or uuid4().hex
            jobs += [Job(group_id, index, repeat, task) for repeat in range(n) if (index, repeat) not in done]
        return jobs

    def append(self, episode: Episode, vocabulary: Vocabulary) -> None:
        offset = self._file.seek(0, os.SEEK_END)
        self._file.write(jsonl.encode_line(episode, vocabulary))
        self._file.flush()
        self._index(episode, offset)

    def finish(self) -> None:
        """Writes the file again: in order, with advantages, and without failures that were run again."""
        groups: dict[int, list[Episode]] = defaultdict(list)
        for entry in self._entries.values():
            groups[entry.outline.sample_index].append(entry.outline)
        for outlines in groups.values():
            completed_group(outlines)
        jsonl.replace_file(self.path, (self._final_line(self._entries[key]) for key in sorted(self._entries)))

    def _final_line(self, entry: Entry) -> bytes:
        self._file.seek(entry.offset)
        episode, vocabulary = jsonl.decode_line(self._file.readline(), str(self.path))
        episode.advantage = entry.outline.advantage
        for row in episode.trajectories:
            row.advantage = episode.advantage
        return jsonl.encode_line(episode, vocabulary)

    def _read(self) -> None:
        line = b"\n"
        for where, offset, line in jsonl.numbered_lines(self.path):
            if jsonl.is_torn(line):
                self._file.truncate(offset)
                return
            episode, _ = jsonl.decode_line(line, where)
            self._check(episode, where)
            self._index(episode, offset)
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
        if earlier and earlier.outline.status != "failed":
            raise FormatError(
                f"{where} repeats an episode, so the file is not from one run. Choose another --out."
            )

    def _index(self, episode: Episode, offset: int) -> None:
        outline = structs.replace(episode, trajectories=[], sample={}, metadata={}, result=None)
        self._entries[episode.sample_index, episode.repeat_index] = Entry(offset, outline)


@contextmanager
def open_journal(path: Path, tasks: Sequence[dict[str, Any]]) -> Iterator[Journal]:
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
            journal.finish()
