"""The numbers of many episodes."""

from collections import Counter, defaultdict
from collections.abc import Iterable
from math import comb
from statistics import mean, pstdev
from typing import get_args

import numpy as np

from client_sdk.earnings import Signal, are_mixed, signals
from client_sdk.episode import Episode, StopReason
from client_sdk.rows.lazy import recorded_turns, token_count, trained_count

COUNTS = (
    *("episodes", "ok", "failed", "timeout", "scored", "unfinished", "retries"),
    *("rows", "turns", "forks", "truncations", "tokens/total", "tokens/trained", "tokens/dropped"),
    *("main_guessed", "malformed_calls", "earlier_attempts", "stray_placeholders"),
    *(f"stop/{reason}" for reason in get_args(StopReason)),
)
TIMES = ("model_seconds", "other_seconds")
OWN_FAILURES = ("context_overflow", "max_turns", "timeout", "error")


def summarize(episodes: Iterable[Episode]) -> dict[str, float]:
    """One pass, holding no episode. A figure is absent where no episode has what it takes."""
    counts = Counter(dict.fromkeys(COUNTS, 0))
    rewards_by_group: dict[str, list[float]] = defaultdict(list)
    signals_by_group: dict[str, set[Signal]] = defaultdict(set)
    passes_by_group: dict[str, list[bool]] = defaultdict(list)
    metrics: dict[str, list[float]] = defaultdict(list)
    times: dict[str, list[float]] = defaultdict(list)
    for episode in episodes:
        counts.update(_counts(episode))
        counts.update(_reasons(episode))
        counts.update(f"incidents/{cause}" for cause in episode.incidents)
        if episode.reward_score is not None:
            rewards_by_group[episode.group_id].append(episode.reward_score)
            signals_by_group[episode.group_id] |= signals(episode)
        if (passed := _passed(episode)) is not None:
            passes_by_group[episode.group_id].append(passed)
        for name, value in episode.reward_metrics.items():
            metrics[name].append(value)
        for name in TIMES:
            if (seconds := getattr(episode, name)) is not None:
                times[name].append(seconds)
    return {
        **counts,
        **_reward_figures(list(rewards_by_group.values()), signals_by_group.values()),
        **_pass_at_k(list(passes_by_group.values())),
        **_time_figures(times),
        **{f"metrics/{name}": mean(values) for name, values in sorted(metrics.items())},
    }


def _counts(episode: Episode) -> dict[str, int]:
    rows = episode.trajectories
    # Rows share the turns before a fork.
    turns = {turn.id: turn for row in rows for turn in recorded_turns(row)}.values()
    strays = [row for row in rows if row.stray_placeholder]
    # No export holds those rows.
    lost = sum(map(trained_count, strays))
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
        "tokens/total": sum(map(token_count, rows)),
        "tokens/trained": sum(map(trained_count, rows)) - lost if episode.scored else 0,
        "tokens/dropped": sum(episode.dropped.values()) + lost,
        "main_guessed": episode.main_guessed,
        "malformed_calls": sum("malformed_call" in turn.notes for turn in turns),
        "earlier_attempts": len(episode.earlier_attempts),
        "stray_placeholders": len(strays),
    }


def _reasons(episode: Episode) -> list[str]:
    """An earlier release saved no reason."""
    earlier = [f"earlier_attempts/{one.stop_reason or 'unknown'}" for one in episode.earlier_attempts]
    return [f"stop/{episode.stop_reason}", *earlier] if episode.stop_reason else earlier


def _passed(episode: Episode) -> bool | None:
    """None where the episode says nothing of the policy."""
    if episode.stop_reason == "infrastructure":
        return None
    if "acc" in episode.reward_metrics:
        return episode.reward_metrics["acc"] == 1
    if episode.reward_score is not None:
        return _before_turn_rewards(episode, episode.reward_score) >= 1
    # An earlier release saved only the status.
    if (episode.stop_reason or episode.status) in OWN_FAILURES:
        return False
    return None


def _before_turn_rewards(episode: Episode, reward: float) -> float:
    if episode.result is None or not episode.result.turn_rewards:
        return reward
    if episode.base_reward is not None:
        return episode.base_reward
    named = episode.result.agent_rewards
    return next((named[row.agent] for row in episode.trajectories if row.agent in named), 0.0)


def _pass_at_k(groups: list[list[bool]]) -> dict[str, float]:
    """The chance that k of a group's episodes hold a pass, over the groups that have so many."""
    if not groups:
        return {}
    size = max(map(len, groups))
    sizes = sorted({2**power for power in range(size.bit_length())} | {size})
    return {
        f"pass@{k}": mean(
            1 - comb(group.count(False), k) / comb(len(group), k) for group in groups if len(group) >= k
        )
        for k in sizes
    }


def _time_figures(times: dict[str, list[float]]) -> dict[str, float]:
    return {
        f"{name}/{label}": float(np.percentile(seconds, percent))
        for name, seconds in times.items()
        for label, percent in (("median", 50), ("p95", 95))
    }


def _reward_figures(groups: list[list[float]], of_groups: Iterable[set[Signal]]) -> dict[str, float]:
    rewards = [reward for group in groups for reward in group]
    if not rewards:
        return {}
    return {
        "reward/mean": mean(rewards),
        "reward/std": pstdev(rewards),
        "reward/min": min(rewards),
        "reward/max": max(rewards),
        "groups/scored": len(groups),
        "groups/mixed": sum(map(are_mixed, of_groups)),
    }
