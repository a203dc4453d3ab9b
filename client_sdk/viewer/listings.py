"""What a saved page's lists know of each episode before it is unpacked."""

from collections.abc import Sequence
from typing import Any

from msgspec.structs import replace

from client_sdk.episode import Episode
from client_sdk.formats.values import to_jsonable
from client_sdk.summary import summarize
from client_sdk.viewer.previews import opening_of, outcome_of, shared_lines, task_of

TEXT_BUDGET = 4_000_000
"""Characters for one column of text. The page loads them all at once, so the episodes share them out."""
FEWEST_CHARS = 200


def listings(episodes: Sequence[Episode]) -> dict[str, Any]:
    chars = max(TEXT_BUDGET // max(len(episodes), 1), FEWEST_CHARS)
    lines, tasks = [], []
    for episode in episodes:
        opening, outcome = opening_of(episode), outcome_of(episode)
        tasks.append(task_of(episode, opening))
        texts = {"outcome": outcome[:chars], "metadata": _shortened(to_jsonable(episode.metadata), chars)}
        lines.append(_figures(episode) | texts | {"opening": len(opening), "is_cut": len(outcome) > chars})
    shared = shared_lines(tasks)
    prompts: dict[str, int] = {}
    for line, task in zip(lines, tasks, strict=True):
        own = task.removeprefix(shared)
        line["prompt"] = prompts.setdefault(own[:chars], len(prompts))
        line["prompt_is_cut"] = len(own) > chars
        line["is_cut"] |= line["prompt_is_cut"]
    return {"episodes": lines, "prompts": list(prompts), "shared_prompt": shared, "text_chars": chars}


def _figures(episode: Episode) -> dict[str, Any]:
    # Without its times, whose percentiles would cost more than all the rest.
    figures = summarize([replace(episode, model_seconds=None, other_seconds=None)])
    return {
        "group_id": episode.group_id,
        "session_id": episode.session_id,
        "run": episode.run_id,
        "sample": episode.sample_index,
        "repeat": episode.repeat_index,
        "status": episode.status,
        "stop": episode.stop_reason,
        "agents": sorted({row.agent for row in episode.trajectories if row.agent}),
        "main_guessed": int(episode.main_guessed),
        "incidents": episode.incidents,
        # A run that was resumed counts its attempts from 1 again.
        "attempts": max(episode.attempts, len(episode.earlier_attempts) + 1),
        "reward": episode.reward_score,
        "advantage": episode.advantage,
        "has_signal": _has_signal(episode),
        "metrics": episode.reward_metrics,
        "turns": figures["turns"],
        "rows": figures["rows"],
        "forks": figures["forks"],
        "cut_replies": figures["truncations"],
        "malformed_calls": figures["malformed_calls"],
        "tokens": figures["tokens/total"],
        "trained": figures["tokens/trained"],
        "seconds": episode.seconds,
        "model_seconds": episode.model_seconds,
        "other_seconds": episode.other_seconds,
    }


def _has_signal(episode: Episode) -> bool:
    """An agent or a turn can have an advantage in a group whose episodes all have one reward."""
    rows = episode.trajectories
    return any(row.advantage or any(turn.advantage for turn in row.turns) for row in rows)


def _shortened(value: Any, chars: int) -> Any:
    """Metadata may hold a whole log. The mark keeps a part of a text from passing for all of it."""
    if isinstance(value, dict):
        return {key: _shortened(item, chars) for key, item in value.items()}
    if isinstance(value, list):
        return [_shortened(item, chars) for item in value]
    return f"{value[:chars]}…" if isinstance(value, str) and len(value) > chars else value
