"""The rows that all exports start from, within a trainer's limits."""

import logging
from collections import defaultdict
from collections.abc import Collection, Hashable, Iterable, Mapping, Sequence
from copy import deepcopy
from itertools import groupby
from os import PathLike
from typing import Any, Literal, TypedDict, get_args

from msgspec import Struct

from client_sdk.batch import Batch
from client_sdk.columns import LOGPROBS, MASK, Column, columns_of
from client_sdk.episode import Episode, Group
from client_sdk.errors import RolloutError
from client_sdk.export import credit
from client_sdk.export.choice import Baseline, choose
from client_sdk.export.extras import Extras, Omittable, cut, name_of, refuse, without
from client_sdk.formats.values import counted
from client_sdk.records import Trajectory
from client_sdk.rows.lazy import trained_count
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
    omit: Collection[Omittable]


class Limits(Struct, frozen=True):
    max_prompt_length: int | None = None
    max_response_length: int | None = None
    overlong: Overlong = "error"
    omit: Collection[Omittable] = ()

    def __post_init__(self) -> None:
        if self.overlong not in ("error", "truncate", "drop"):
            raise ValueError(f'overlong must be "error", "truncate" or "drop", not {self.overlong!r}')
        for name in ("max_prompt_length", "max_response_length"):
            if (limit := getattr(self, name)) is not None:
                require_count(limit, name)
        if not set(self.omit) <= set(get_args(Omittable)):
            raise ValueError(
                f"omit must be a list of names from {get_args(Omittable)}, not {self.omit!r:.80}"
            )

    def fit(self, row: Trajectory, episode: Episode) -> Trajectory | None:
        """A prompt is never cut: its tokens were sampled after all of it."""
        if row.stray_placeholder:
            return None
        row = without(row, self.omit)
        prompt_fits = self._fits("prompt", row.prompt_ids, self.max_prompt_length, episode)
        if prompt_fits and self._fits("response", row.response_ids, self.max_response_length, episode):
            return row
        if not prompt_fits or self.overlong == "drop":
            return None
        return cut(row, self.max_response_length or 0)

    def _fits(self, part: str, ids: list[int], limit: int | None, episode: Episode) -> bool:
        fits = limit is None or len(ids) <= limit
        if not fits and self.overlong == "error":
            raise RowTooLong(
                f"{name_of(episode)} has a {part} of {len(ids)} "
                f"tokens, and max_{part}_length is {limit}. Raise that, set max_context_tokens on the "
                'sessions, or pass overlong="truncate" or "drop".'
            )
        return fits


class TrainingRow(Struct, kw_only=True):
    """A row and all that a trainer is told of it.

    Trainers change what they get in place. So a row's lists are its own, to be handed out once, and
    whatever an export takes from `episode` or `trajectory` it must copy.
    """

    episode: Episode
    episode_index: int
    row_index: int
    """In its episode's `trajectories`, or -1 for a placeholder."""
    group: Hashable
    baseline: Baseline
    """Within its group. It is `None` on all rows of a group that has only one."""
    trajectory: Trajectory
    """What it was made from, within the limits."""
    prompt_ids: list[int]
    response_ids: list[int]
    columns: dict[Column, list[Any]]
    reward: float
    counts: bool
    """If not, it has no reward, and `reward` is the mean at its baseline, which leaves that as it is."""
    advantage: float | None
    is_last: bool
    """Of its episode's rows."""
    truncated: bool
    """Whether the token cap, or an export's limit, cut its end."""
    left_out: int
    """Its episode's tokens with mask 1 that are in none of the episode's training rows."""

    @property
    def ids(self) -> list[int]:
        return self.prompt_ids + self.response_ids

    @property
    def agent(self) -> str | None:
        return self.trajectory.agent

    @property
    def mask(self) -> list[int]:
        return self.columns[MASK]

    @property
    def logprobs(self) -> list[float]:
        return self.columns[LOGPROBS]

    @property
    def token_rewards(self) -> dict[int, float]:
        """Where `reward` lies, by position in the response."""
        return credit.token_rewards(self.trajectory, self.reward)

    @property
    def metadata(self) -> dict[str, Any]:
        return deepcopy(self.episode.metadata)

    @property
    def metrics(self) -> dict[str, float]:
        return dict(self.episode.reward_metrics)

    @property
    def is_placeholder(self) -> bool:
        return not self.trajectory.turns


def training_rows(
    source: Episodes,
    limits: Limits,
    *,
    main_only: bool,
    groups: Sequence[Hashable] | None = None,
    refused: Mapping[str, str] | None = None,
    required: Extras | None = None,
    warn: bool = True,
) -> list[TrainingRow]:
    """In order, at least one for each episode, if only a placeholder. With `main_only`, exactly one.

    `groups` names each episode's group, for trainers whose inputs come already repeated. `refused` has the
    extras that the trainer cannot take, with the reason, and `required` those that even a placeholder needs.
    A caller that gives its own account of what is left out turns `warn` off.
    """
    episodes = episodes_of(source)
    if groups is None:
        groups = [episode.group_id for episode in episodes]
    if len(groups) != len(episodes):
        raise ValueError(f"There are {len(groups)} ids for {len(episodes)} episodes. Give one for each.")
    members: dict[Hashable, list[Episode]] = defaultdict(list)
    for episode, group in zip(episodes, groups, strict=True):
        members[group].append(episode)
    by_group = {
        group: iter(choose(found, limits.fit, main_only=main_only)) for group, found in members.items()
    }
    choices = [next(by_group[group]) for group in groups]
    kept = [one.row for chosen in choices for one in chosen if one.row.turns]
    refuse(kept, refused or {})
    # Placeholders alone must still fit the batch that the trainer joins them to.
    models = kept or [without(row, limits.omit) for episode in episodes for row in episode.trajectories]
    extras = (required or Extras()).including(models)
    rows = []
    for index, (episode, group, chosen) in enumerate(zip(episodes, groups, choices, strict=True)):
        for one in chosen:
            one.row = extras.filled(one.row, episode)
        left_out = _trained(episode.trajectories) - _trained([one.row for one in chosen])
        rows += [
            TrainingRow(
                episode=episode,
                episode_index=index,
                row_index=one.row_index,
                group=group,
                baseline=one.baseline,
                trajectory=one.row,
                prompt_ids=list(one.row.prompt_ids),
                response_ids=list(one.row.response_ids),
                columns={column: column.copy(items) for column, items in columns_of(one.row).items()},
                reward=one.reward,
                counts=one.counts,
                advantage=credit.advantage_of(one.row, episode),
                is_last=one is chosen[-1],
                truncated=_is_truncated(one.row),
                left_out=left_out,
            )
            for one in chosen
        ]
    if not warn:
        return rows
    # Hooks export one episode at a time, and a single failure is no news.
    is_batch = isinstance(source, Batch | Group) or len(episodes) > 1
    if is_batch and not any(episode.scored for episode in episodes):
        logger.warning("No episode is scored, so the export has nothing to train on. Each needs a reward.")
    _warn_of_left_out(rows, main_only)
    return rows


def by_episode(rows: Iterable[TrainingRow]) -> list[list[TrainingRow]]:
    return [list(found) for _, found in groupby(rows, key=lambda row: row.episode_index)]


def episodes_of(source: Episodes) -> list[Episode]:
    if isinstance(source, str | PathLike):
        raise TypeError(f"An export takes episodes, not a path. Pass Batch.load({str(source)!r}).")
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


def _is_truncated(row: Trajectory) -> bool:
    return any(turn.finish_reason == "length" or turn.end > len(row.response_ids) for turn in row.turns[-1:])


def _trained(rows: list[Trajectory]) -> int:
    return sum(trained_count(row) for row in rows if row.kind != "frozen")


def _warn_of_left_out(rows: list[TrainingRow], main_only: bool) -> None:
    lost = [row for row in rows if row.is_last and row.episode.scored and row.left_out]
    if not lost:
        return
    cause = "rows are too long, or have no reward"
    if main_only:
        cause = "it takes only each one's main row, within the limits"
    if strays := sum(one.stray_placeholder for row in lost for one in row.episode.trajectories):
        cause = f"the model sampled an image's placeholder id in {counted(strays, 'row')}; otherwise {cause}"
    logger.warning(
        "The export leaves out %s of %s: %s.",
        counted(sum(row.left_out for row in lost), "sampled token"),
        counted(len(lost), "scored episode"),
        cause,
    )
