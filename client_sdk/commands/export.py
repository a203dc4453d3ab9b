"""The work of `rollout-gateway export`: a saved batch in, a data set out.

The batch is read twice, since its last row can add a column to the first. Only one group is held at a time.
"""

from collections import defaultdict
from collections.abc import Collection, Iterator
from pathlib import Path
from typing import BinaryIO, Literal

from msgspec import Struct

from client_sdk.earnings import rewarded_rows
from client_sdk.episode import Episode, Group
from client_sdk.errors import FormatError, RolloutError
from client_sdk.export.credit import advantage_of
from client_sdk.export.extras import Omittable
from client_sdk.export.file_records import ArraysDataset, Dataset, MessagesDataset, Record
from client_sdk.export.file_writers import writer_for
from client_sdk.export.selection import Filter, Selection
from client_sdk.formats import jsonl
from client_sdk.formats.saved_blobs import BlobsOnDisk
from client_sdk.formats.values import counted


def export(
    path: Path,
    out: Path,
    to: Literal["messages", "arrays"],
    wanted: Filter,
    omit: Collection[Omittable] = (),
) -> list[str]:
    """Gives the lines of its report."""
    write = writer_for(out)
    _refuse_to_replace_a_batch(out)
    if not path.is_file():
        raise RolloutError(f"{path} is not a regular file, and an export reads its batch twice.")
    dataset = MessagesDataset() if to == "messages" else ArraysDataset(omit)
    with path.open("rb") as file:
        work = _Export(file, dataset, wanted)
        if to == "arrays":
            work.plan_advantages()
        with jsonl.replacing(out) as draft:
            notes = write(work.records(), draft)
    return work.report(out) + notes


def _refuse_to_replace_a_batch(out: Path) -> None:
    if out.is_file():
        with out.open("rb") as file:
            if jsonl.LINE_OPENING in file.read(64):
                raise RolloutError(
                    f"{out} is a saved batch, which an export would replace. Name another file."
                )


class _Entry(Struct, frozen=True):
    index: int
    offset: int
    rows: list[int]
    """Those to write."""
    lacks_advantage: bool


class _Export:
    """Making one reads and checks the whole batch."""

    def __init__(self, file: BinaryIO, dataset: Dataset, wanted: Filter) -> None:
        self._file, self._dataset = file, dataset
        self._blobs = BlobsOnDisk(file)
        self._groups: dict[str, list[_Entry]] = defaultdict(list)
        self._without_advantages: set[str] = set()
        self._torn = ""
        self._graded = any(episode.scored for _, _, episode in self._episodes())
        self._selection = Selection(wanted, graded=self._graded)
        self._survey()

    def plan_advantages(self) -> None:
        """The saved ones stand, unless a group lacks some."""
        for name, entries in self._groups.items():
            if any(entry.lacks_advantage for entry in entries):
                self._without_advantages.add(name)

    def records(self) -> Iterator[Record]:
        for name, entries in self._groups.items():
            chosen = [entry for entry in entries if entry.rows]
            if chosen and name in self._without_advantages:
                # Of the whole group, whatever the filter leaves of it.
                group = {entry.index: self._load(entry) for entry in entries}
                Group(list(group.values())).assign_advantages("mean")
                episodes = iter([group[entry.index] for entry in chosen])
            else:
                episodes = map(self._load, chosen)
            for entry, episode in zip(chosen, episodes, strict=True):
                yield from self._dataset.records(episode, entry.index, entry.rows)

    def report(self, out: Path) -> list[str]:
        counts = [len(entry.rows) for entries in self._groups.values() for entry in entries]
        episodes = f"{sum(map(bool, counts))} of {counted(len(counts), 'episode')}"
        lines = [f"Wrote {counted(sum(counts), 'row')} from {episodes} to {out}.", self._selection.account()]
        if not self._graded:
            lines.append("No episode has a reward, so the file has no rewards or advantages.")
        lines.append(self._torn)
        if self._without_advantages:
            lines.append(
                f"The batch lacks the advantages of {counted(len(self._without_advantages), 'group')}, "
                "so they are rewards minus the group's mean."
            )
        return [line for line in (*lines, *self._dataset.notes()) if line]

    def _survey(self) -> None:
        for index, (where, offset, episode) in enumerate(self._episodes()):
            try:
                rows = [kept.index for kept in self._dataset.survey(episode, self._selection)]
            except ValueError as error:
                raise FormatError(f"{where}: {error}") from None
            lacks_advantage = any(advantage_of(row, episode) is None for row, _ in rewarded_rows(episode))
            self._groups[episode.group_id].append(_Entry(index, offset, rows, lacks_advantage))
        if not self._groups:
            raise RolloutError(f"{self._file.name} has no episodes. {self._torn}".strip())
        if not any(entry.rows for entries in self._groups.values() for entry in entries):
            raise RolloutError(
                f"No row is left to export, so nothing was written. {self._selection.account()}"
            )

    def _episodes(self) -> Iterator[tuple[str, int, Episode]]:
        self._file.seek(0)
        for where, offset, line in jsonl.lines_of(self._file):
            if jsonl.is_torn(line):
                self._torn = f"{where} was cut short while it was written, and is left out."
                return
            episode, _ = jsonl.decode_line(line, where, self._blobs)
            self._blobs.add(line, offset)
            yield where, offset, episode

    def _load(self, entry: _Entry) -> Episode:
        self._file.seek(entry.offset)
        return jsonl.decode_line(self._file.readline(), self._file.name, self._blobs)[0]
