"""The rules that all exports share: which rows an episode gives, and what stands in when it gives none."""

import logging
from collections import defaultdict
from collections.abc import Hashable, Iterable, Sequence
from statistics import mean
from typing import Literal, TypedDict

from msgspec import Struct, structs

from client_sdk.batch import Batch
from client_sdk.episode import Episode, Group
from client_sdk.errors import RolloutError
from client_sdk.formats.values import counted
from client_sdk.records import Trajectory
from client_sdk.running.options import require_count

Episodes = Batch | Group | Iterable[Episode]
Overlong = Literal["error", "truncate", "drop"]

logger = logging.getLogger(__name__)


class RowTooLong(RolloutError, ValueError):
    """A row is longer than the trainer takes, and `overlong` is "error"."""


class LimitKeywords(TypedDict, total=False):
    max_prompt_length: int | None
    max_response_length: int | None
    overlong: Overlong


class Limits(Struct, frozen=True):
    max_prompt_length: int | None = None
    max_response_length: int | None = None
    overlong: Overlong = "error"

    def __post_init__(self) -> None:
        if self.overlong not in ("error", "truncate", "drop"):
            raise ValueError(f'overlong must be "error", "truncate" or "drop", not {self.overlong!r}')
        for name in ("max_prompt_length", "max_response_length"):
            if (limit := getattr(self, name)) is not None:
                require_count(limit, name)

    def fit(self, row: Trajectory, episode: Episode) -> Trajectory | None:
        """A prompt is never cut: its tokens were sampled after all of it."""
        prompt_fits = self._fits("prompt", row.prompt_ids, self.max_prompt_length, episode)
        if prompt_fits and self._fits("response", row.response_ids, self.max_response_length, episode):
            return row
        if not prompt_fits or self.overlong == "drop":
            return None
        kept = slice(self.max_response_length)
        return structs.replace(
            row,
            response_ids=row.response_ids[kept],
            response_mask=row.response_mask[kept],
            response_logprobs=row.response_logprobs[kept],
        )

    def _fits(self, part: str, ids: list[int], limit: int | None, episode: Episode) -> bool:
        fits = limit is None or len(ids) <= limit
        if not fits and self.overlong == "error":
            raise RowTooLong(
                f"Sample {episode.sample_index}, repeat {episode.repeat_index} has a {part} of {len(ids)} "
                f"tokens, and max_{part}_length is {limit}. Raise that, set max_context_tokens on the "
                'sessions, or pass overlong="truncate" or "drop".'
            )
        return fits


class Entry(Struct):
    """What an episode gives to a trainer: at least one row, `main` last. The rows may be a placeholder."""

    episode: Episode
    rows: list[Trajectory]
    reward: float
    """The episode's, or else the mean of its group's scored episodes, which leaves the baseline as it is."""
    left_out: int
    """Its tokens with mask 1 that are not in `rows`."""


def entries_of(
    source: Episodes, limits: Limits, *, main_only: bool, groups: Sequence[Hashable] | None = None
) -> list[Entry]:
    """`groups` names each episode's group, for trainers whose inputs come already repeated."""
    episodes = episodes_of(source)
    groups = [episode.group_id for episode in episodes] if groups is None else groups
    if len(groups) != len(episodes):
        raise ValueError(f"There are {len(groups)} ids for {len(episodes)} episodes. Give one for each.")
    rewards = with_stand_ins([episode.reward_score for episode in episodes], groups)
    entries = [_entry(*pair, limits, main_only) for pair in zip(episodes, rewards, strict=True)]
    # Hooks export one episode at a time, and a single failure is no news.
    is_batch = isinstance(source, Batch | Group) or len(episodes) > 1
    if is_batch and not any(episode.scored for episode in episodes):
        logger.warning("No episode is scored, so the export has nothing to train on. Each needs a reward.")
    if lost := [entry.left_out for entry in entries if entry.episode.scored and entry.left_out]:
        logger.warning(
            "The export leaves out %s of %s: %s.",
            counted(sum(lost), "sampled token"),
            counted(len(lost), "scored episode"),
            "it takes only each one's main row, within the limits" if main_only else "rows are too long",
        )
    return entries


def episodes_of(source: Episodes) -> list[Episode]:
    episodes = source.episodes if isinstance(source, Batch | Group) else list(source)
    if not episodes:
        raise ValueError("There are no episodes to export.")
    for episode in episodes:
        if not isinstance(episode, Episode):
            raise TypeError(
                f"An export takes a Batch, a Group or a list of episodes, not a list of "
                f"{type(episode).__name__}. For several groups, pass Batch.from_groups(groups)."
            )
    return episodes


def with_stand_ins(values: Sequence[float | None], groups: Sequence[Hashable]) -> list[float]:
    """Each missing value becomes the mean of its group's others, or 0 when there are none."""
    known: dict[Hashable, list[float]] = defaultdict(list)
    for value, group in zip(values, groups, strict=True):
        if value is not None:
            known[group].append(value)
    # Unlike `fmean`, this is exact, so a group of equal rewards does not come to look mixed.
    means = {group: mean(found) for group, found in known.items()}
    pairs = zip(values, groups, strict=True)
    return [means.get(group, 0.0) if value is None else value for value, group in pairs]


def is_truncated(row: Trajectory) -> bool:
    """Whether the token cap, or an export's limit, cut the row's end."""
    return any(turn.finish_reason == "length" or turn.end > len(row.response_ids) for turn in row.turns[-1:])


def placeholder() -> Trajectory:
    """Trainers refuse an empty response. Every vocabulary has the id 0."""
    return Trajectory(
        prompt_ids=[0],
        response_ids=[0],
        response_mask=[0],
        response_logprobs=[0.0],
        num_turns=0,
        kind="main",
        messages=[],
        turns=[],
    )


def _entry(episode: Episode, reward: float, limits: Limits, main_only: bool) -> Entry:
    offered = episode.trajectories if episode.scored else []
    chosen = [row for row in offered if row.response_ids and (row.kind == "main" or not main_only)]
    rows = [fitted for row in chosen if (fitted := limits.fit(row, episode))]
    # verl and SkyRL take an episode's advantage from its last row, and get 0 if that row is all masked.
    rows.sort(key=lambda row: (1 in row.response_mask, row.kind == "main"))
    return Entry(episode, rows or [placeholder()], reward, _trained(episode.trajectories) - _trained(rows))


def _trained(rows: list[Trajectory]) -> int:
    return sum(row.response_mask.count(1) for row in rows)
