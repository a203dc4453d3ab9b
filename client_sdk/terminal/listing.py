"""A batch at a glance: the table of its episodes, and its figures."""

from collections.abc import Iterator, Mapping, Sequence

from rich.table import Table

from client_sdk.episode import Episode
from client_sdk.formats.numbers import brief, fixed
from client_sdk.formats.values import counted, printable
from client_sdk.rows.lazy import recorded_turns
from client_sdk.terminal.screen import Screen, number, signed

LISTED_EPISODES = 32


def list_episodes(screen: Screen, episodes: Sequence[Episode]) -> None:
    headers = ("episode", "sample", "status", "reward", "advantage", "turns", "rows")
    table = Table(*headers, box=None, pad_edge=False)
    table.add_column("cause" if any(map(_cause, episodes)) else "")
    listed = episodes if screen.full else episodes[:LISTED_EPISODES]
    for index, episode in enumerate(listed):
        table.add_row(str(index), *_cells(episode))
    screen.console.print(table)
    if rest := len(episodes) - len(listed):
        screen.say(f"... and {rest} more", "dim")


def _cells(episode: Episode) -> list[str]:
    turns = {turn.id for row in episode.trajectories for turn in recorded_turns(row)}
    return [
        str(episode.sample_index),
        episode.status,
        number(episode.reward_score),
        signed(episode.advantage),
        str(len(turns)),
        str(len(episode.trajectories)),
        printable(_cause(episode)[:100]),
    ]


def _cause(episode: Episode) -> str:
    error = (episode.error or "").partition("\n")[0]
    if episode.stop_reason in (None, "done") or (error and episode.stop_reason in ("error", "timeout")):
        return error
    return ": ".join(filter(None, (episode.stop_reason, error)))


def summary_lines(figures: Mapping[str, float]) -> Iterator[tuple[str, str]]:
    def listed(*names: str) -> str:
        return ", ".join(f"{name.split('/', 1)[-1]} {brief(figures[name])}" for name in names)

    def occurring(prefix: str) -> list[str]:
        return [name for name in figures if name.startswith(prefix) and figures[name]]

    yield "Episodes", f"{figures['episodes']:,}: {listed('ok', 'failed', 'timeout', 'scored', 'unfinished')}"
    if set(stops := occurring("stop/")) - {"stop/done"}:
        yield "Stopped", listed(*stops)
    if earlier := occurring("earlier_attempts/"):
        yield "Run again", listed(*earlier)
    if figures.get("main_guessed"):
        yield "Guessed", f"the main row of {counted(int(figures['main_guessed']), 'episode')}"
    if "reward/mean" in figures:
        yield "Reward", listed("reward/mean", "reward/std", "reward/min", "reward/max")
        yield "Groups", f"{figures['groups/mixed']:,} of {figures['groups/scored']:,} have mixed rewards"
    if passes := [name for name in figures if name.startswith("pass@")]:
        yield "Passed", listed(*passes)
    if metrics := [name for name in figures if name.startswith("metrics/")]:
        yield "Metrics", listed(*metrics)
    yield (
        "Turns",
        f"{figures['turns']:,}: {listed('rows', 'forks', 'truncations', *occurring('malformed_calls'))}",
    )
    note = " (an unscored episode is not trained on)" if figures["scored"] < figures["episodes"] else ""
    yield "Tokens", listed("tokens/total", "tokens/trained", "tokens/dropped") + note
    if "model_seconds/median" in figures:
        model, other = (
            ", ".join(f"{at} {float(fixed(figures[f'{name}/{at}'], 3)):,}" for at in ("median", "p95"))
            for name in ("model_seconds", "other_seconds")
        )
        yield "Seconds", f"waiting for the model: {model}; outside it: {other}"
