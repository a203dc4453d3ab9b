"""Episodes that are trained on, saved or shown together, and their numbers."""

import logging
from collections import Counter, defaultdict
from collections.abc import Iterable
from os import PathLike
from pathlib import Path
from statistics import mean, pstdev
from typing import Self

from msgspec import Struct, field

from client_sdk.episode import Episode, Group
from client_sdk.formats import jsonl
from client_sdk.formats.values import counted
from client_sdk.records import Vocabulary

logger = logging.getLogger(__name__)

COUNTS = (
    *("episodes", "ok", "failed", "timeout", "scored", "unfinished", "retries"),
    *("rows", "turns", "forks", "truncations", "tokens/total", "tokens/trained", "tokens/dropped"),
)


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
        lines = (jsonl.encode_line(episode, self.vocabulary) for episode in self.episodes)
        jsonl.replace_file(Path(path), lines)

    @classmethod
    def load(cls, path: str | PathLike[str]) -> Self:
        """Opens what `save`, `rollout-gateway run`, `session` or `demo` wrote."""
        episodes = []
        pieces: dict[int, str] = {}
        special_ids: set[int] = set()
        for where, _, line in jsonl.numbered_lines(Path(path)):
            if jsonl.is_torn(line):
                logger.warning("%s was cut short while it was written, and is left out.", where)
                break
            episode, vocabulary = jsonl.decode_line(line, where)
            episodes.append(episode)
            pieces |= vocabulary.pieces
            special_ids.update(vocabulary.special_ids)
        return cls(episodes, Vocabulary(pieces, sorted(special_ids)))

    def __repr__(self) -> str:
        return f"<Batch of {counted(len(self.episodes), 'episode')} in {counted(len(self.groups), 'group')}>"


def summarize(episodes: Iterable[Episode]) -> dict[str, float]:
    """One pass, holding no episode. Reward figures are absent when nothing was scored."""
    counts = Counter(dict.fromkeys(COUNTS, 0))
    rewards_by_group: dict[str, list[float]] = defaultdict(list)
    metrics: dict[str, list[float]] = defaultdict(list)
    for episode in episodes:
        counts.update(_counts(episode))
        if episode.reward_score is not None:
            rewards_by_group[episode.group_id].append(episode.reward_score)
        for name, value in episode.reward_metrics.items():
            metrics[name].append(value)
    means = {f"metrics/{name}": mean(values) for name, values in sorted(metrics.items())}
    return {**counts, **_reward_figures(list(rewards_by_group.values())), **means}


def _counts(episode: Episode) -> dict[str, int]:
    rows = episode.trajectories
    # Rows share the turns before a fork.
    turns = {turn.id: turn for row in rows for turn in row.turns}.values()
    return {
        "episodes": 1,
        episode.status: 1,
        "scored": episode.scored,
        "unfinished": episode.finished is False,
        "retries": episode.attempts - 1,
        "rows": len(rows),
        "turns": len(turns),
        "forks": sum(turn.fork is not None for turn in turns),
        "truncations": sum(turn.finish_reason == "length" for turn in turns),
        "tokens/total": sum(len(row.prompt_ids) + len(row.response_ids) for row in rows),
        "tokens/trained": sum(sum(row.response_mask) for row in rows) if episode.scored else 0,
        "tokens/dropped": sum(episode.dropped.values()),
    }


def _reward_figures(groups: list[list[float]]) -> dict[str, float]:
    rewards = [reward for group in groups for reward in group]
    if not rewards:
        return {}
    return {
        "reward/mean": mean(rewards),
        "reward/std": pstdev(rewards),
        "reward/min": min(rewards),
        "reward/max": max(rewards),
        "groups/scored": len(groups),
        "groups/mixed": sum(len(set(group)) > 1 for group in groups),
    }
