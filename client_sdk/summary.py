"""The numbers of a batch that are worth logging."""

from collections import Counter, defaultdict
from collections.abc import Iterable
from statistics import mean, pstdev

from client_sdk.episode import Episode

COUNTS = (
    *("episodes", "ok", "failed", "timeout", "scored", "unfinished", "retries"),
    *("rows", "turns", "forks", "truncations", "tokens/total", "tokens/trained", "tokens/dropped"),
)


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
    if not (rewards := [reward for group in groups for reward in group]):
        return {}
    return {
        "reward/mean": mean(rewards),
        "reward/std": pstdev(rewards),
        "reward/min": min(rewards),
        "reward/max": max(rewards),
        "groups/scored": len(groups),
        "groups/mixed": sum(len(set(group)) > 1 for group in groups),
    }
