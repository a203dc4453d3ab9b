"""The records of an exported file, in a form that `datasets` loads without changing them.

Arrow gives a column one type, and takes it from the first rows. So every record of a file has the same keys,
and what differs in shape from row to row is JSON.
"""

from collections import Counter
from collections.abc import Collection, Iterator
from typing import Any, Protocol

import msgspec
import numpy as np
from msgspec import structs

from client_sdk.blobs import data_url
from client_sdk.earnings import rewarded_rows
from client_sdk.episode import Episode
from client_sdk.export.arrays import arrays_of
from client_sdk.export.extras import Extras, Omittable, without
from client_sdk.export.messages import arguments_of, caveats_of, check_messages, messages_of, spelled
from client_sdk.export.rows import Limits, TrainingRow, training_rows
from client_sdk.export.selection import Kept, Selection
from client_sdk.records import Trajectory

Record = dict[str, Any]

IGNORED_LABEL = -100
REWARD_ARRAYS = ("rewards", "advantages", "token_rewards", "token_advantages")
READABLE_INTEGERS = range(-(2**63), 2**64)


class Dataset(Protocol):
    """Is shown every episode before it is asked for the records of any."""

    def survey(self, episode: Episode, selection: Selection) -> list[Kept]:
        """The rows that it will give."""

    def records(self, episode: Episode, episode_index: int, rows: Collection[int]) -> Iterator[Record]: ...

    def notes(self) -> list[str]: ...


class MessagesDataset:
    def __init__(self) -> None:
        self._has_images = False
        self._caveats: Counter[str] = Counter()

    def survey(self, episode: Episode, selection: Selection) -> list[Kept]:
        rows = []
        for kept in selection.rows(episode):
            check_messages(kept.row)
            numbers = list(_numbers_in_calls(kept.row))
            if any(isinstance(number, int) and number not in READABLE_INTEGERS for number in numbers):
                # One such row would spoil the whole file.
                selection.leave_out("with an integer over 64 bits in a call, which `datasets` cannot read")
                continue
            if any(isinstance(number, float) and not number.is_integer() for number in numbers):
                self._caveats["a call with a decimal number, which `datasets` may round"] += 1
            self._caveats.update(caveats_of(kept.row))
            self._has_images |= bool(kept.row.images)
            rows.append(kept)
        return rows

    def records(self, episode: Episode, episode_index: int, rows: Collection[int]) -> Iterator[Record]:
        rewards = {id(row): reward for row, reward in rewarded_rows(episode)}
        for index in rows:
            row = episode.trajectories[index]
            record = {
                "messages": messages_of(row),
                "tools": msgspec.json.encode(row.tools).decode(),
                "episode_index": episode_index,
                "row_index": index,
            }
            if episode.scored:
                record["reward"] = float(rewards[id(row)])
            if self._has_images:
                record["images"] = []
            yield record

    def notes(self) -> list[str]:
        return spelled(self._caveats)


class ArraysDataset:
    """The arrays of `to_arrays`, a row at a time, so that none is padded."""

    def __init__(self, omit: Collection[Omittable]) -> None:
        self._limits = Limits(omit=omit)
        self._has_images = False
        self._extras = Extras()
        self._agents: set[str] = set()

    def survey(self, episode: Episode, selection: Selection) -> list[Kept]:
        rows = selection.rows(episode)
        self._has_images |= any(kept.row.images for kept in rows)
        self._extras = self._extras.including(without(kept.row, self._limits.omit) for kept in rows)
        # Also of the rows that are left out, so that no filter changes an agent's number.
        trained = [row for row, _ in rewarded_rows(episode)] + [kept.row for kept in rows]
        self._agents.update(row.agent for row in trained if row.agent is not None)
        return rows

    def records(self, episode: Episode, episode_index: int, rows: Collection[int]) -> Iterator[Record]:
        for row in self._training_rows(episode, rows):
            record = self._record(row) | {"episode_index": episode_index}
            yield {name: record[name] for name in record if episode.scored or name not in REWARD_ARRAYS}

    def notes(self) -> list[str]:
        names = ", ".join(f"{index} is {name!r}" for index, name in enumerate(sorted(self._agents)))
        return [f"In agent_index, {names}."] if names else []

    def _training_rows(self, episode: Episode, wanted: Collection[int]) -> Iterator[TrainingRow]:
        if not episode.scored:
            # Only so that it has rows. The arrays that this reward goes into are not written.
            episode = structs.replace(episode, reward_score=0.0, advantage=0.0)
        for row in training_rows([episode], self._limits, main_only=False, warn=False):
            if row.row_index in wanted:
                # Raises if the row lacks a column of the file.
                self._extras.filled(row.trajectory, episode)
                yield row

    def _record(self, row: TrainingRow) -> Record:
        arrays = arrays_of([row], pad_token_id=0, agents=sorted(self._agents))
        # Of all the arrays, only this one has no axis of rows.
        record = {name: array if name == "sampling_mask_ids" else array[0] for name, array in arrays.items()}
        if self._has_images:
            record["images"] = list(map(data_url, row.trajectory.images))
            record.setdefault("mm_token_type_ids", np.zeros_like(record["input_ids"]))
        # Without it, transformers and TRL would train on the prompt and on tools' results too.
        record["labels"] = np.where(record["loss_mask"], record["input_ids"], IGNORED_LABEL)
        return record


def _numbers_in_calls(row: Trajectory) -> Iterator[float]:
    calls = (call for message in row.messages for call in message.get("tool_calls") or ())
    values: list[Any] = list(map(arguments_of, calls))
    while values:
        value = values.pop()
        if isinstance(value, dict):
            values += value.values()
        elif isinstance(value, list):
            values += value
        elif isinstance(value, int | float):
            yield value
