"""Episodes that are trained on, saved or shown together, and their numbers."""

import logging
from collections import defaultdict
from collections.abc import Iterable
from os import PathLike
from pathlib import Path
from typing import Self

from msgspec import Struct, field

from client_sdk.episode import Episode, Group
from client_sdk.formats import jsonl
from client_sdk.formats.values import counted
from client_sdk.records import Vocabulary
from client_sdk.summary import summarize

logger = logging.getLogger(__name__)


class Batch(Struct):
    """`vocabulary` holds the text of the token ids in the episodes' rows."""

    episodes: list[Episode]
    vocabulary: Vocabulary = field(default_factory=Vocabulary)

    @classmethod
    def from_groups(cls, groups: Iterable[Group], vocabulary: Vocabulary | None = None) -> Self:
        episodes = [episode for group in groups for episode in group.episodes]
        return cls(episodes, jsonl.used_vocabulary(episodes, vocabulary or Vocabulary()))

    @property
    def groups(self) -> list[Group]:
        by_id: dict[str, list[Episode]] = defaultdict(list)
        for episode in self.episodes:
            by_id[episode.group_id].append(episode)
        return [Group(episodes) for episodes in by_id.values()]

    def summary(self) -> dict[str, float]:
        """Flat names and numbers, as `wandb.log` and its kin take them."""
        return summarize(self.episodes)

    def save(self, path: str | PathLike[str]) -> None:
        lines = jsonl.encode_lines((episode, self.vocabulary) for episode in self.episodes)
        jsonl.replace_file(Path(path), lines)

    @classmethod
    def load(cls, path: str | PathLike[str]) -> Self:
        """Opens what `save`, `rollout-gateway run`, `session` or `demo` wrote."""
        episodes = []
        pieces: dict[int, str] = {}
        special_ids: set[int] = set()
        images: dict[str, bytes] = {}
        for where, _, line in jsonl.numbered_lines(Path(path)):
            if jsonl.is_torn(line):
                logger.warning("%s was cut short while it was written, and is left out.", where)
                break
            episode, vocabulary = jsonl.decode_line(line, where, images)
            episodes.append(episode)
            images |= {image.digest: image.data for row in episode.trajectories for image in row.images}
            pieces |= vocabulary.pieces
            special_ids.update(vocabulary.special_ids)
        return cls(episodes, Vocabulary(pieces, sorted(special_ids)))

    def __repr__(self) -> str:
        return f"<Batch of {counted(len(self.episodes), 'episode')} in {counted(len(self.groups), 'group')}>"
