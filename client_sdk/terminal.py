"""Batches, rows and progress, for a terminal. What agents and models wrote is only ever shown as text."""

from collections.abc import Callable, Iterator, Mapping, Sequence
from contextlib import contextmanager
from io import TextIOWrapper
from itertools import compress, groupby
from statistics import fmean

from rich.console import Console
from rich.progress import BarColumn, MofNCompleteColumn, Progress, TextColumn, TimeElapsedColumn
from rich.table import Table
from rich.text import Text

from client_sdk.batch import Batch
from client_sdk.blobs import RowImage
from client_sdk.columns import SAMPLING_MASK
from client_sdk.episode import Episode
from client_sdk.formats.numbers import brief, decimal
from client_sdk.formats.values import counted, printable
from client_sdk.records import Trajectory, TurnSpan, Vocabulary
from client_sdk.rows.lazy import recorded_turns
from client_sdk.runners.command import crash_of
from client_sdk.thumbnails import thumbnail

LISTED_EPISODES = 32
CONTEXT_TOKENS_AT_EACH_END = 100
THUMBNAIL_PIXELS = (64, 36)
# Two shades, so that one can see where a token ends.
TRAINED_STYLES = ("black on green", "black on bright_green")


class Terminal:
    """Unless `full`, long lists and long stretches of context are shortened."""

    def __init__(self, *, stderr: bool = False, full: bool = False) -> None:
        self.console = Console(stderr=stderr, markup=False, emoji=False, highlight=False)
        self.full = full
        if isinstance(self.console.file, TextIOWrapper):
            # Tokens can be any character, and not every terminal takes UTF-8.
            self.console.file.reconfigure(errors="backslashreplace")

    def say(self, text: str = "", style: str = "") -> None:
        self.console.print(Text(printable(text), style), soft_wrap=True)

    def batch(self, batch: Batch) -> None:
        """The episodes, the best of them in full, and the summary."""
        self.episodes(batch)
        self.say()
        ranks = [_rank(episode) for episode in batch.episodes]
        self.episode(batch, ranks.index(max(ranks)))
        self.say()
        self.summary(batch.summary())

    def summary(self, figures: Mapping[str, float]) -> None:
        for name, text in _summary_lines(figures):
            self.say(f"{name:<9} {text}")

    def episodes(self, batch: Batch) -> None:
        headers = ("episode", "sample", "status", "reward", "advantage", "turns", "rows")
        table = Table(*headers, box=None, pad_edge=False)
        table.add_column("cause" if any(map(_cause, batch.episodes)) else "")
        listed = batch.episodes if self.full else batch.episodes[:LISTED_EPISODES]
        for index, episode in enumerate(listed):
            table.add_row(str(index), *_cells(episode))
        self.console.print(table)
        if rest := len(batch.episodes) - len(listed):
            self.say(f"... and {rest} more", "dim")

    def episode(self, batch: Batch, index: int) -> None:
        episode = batch.episodes[index]
        self.say(
            f"Episode {index}: sample {episode.sample_index}, {_ending(episode)}, "
            f"reward {_number(episode.reward_score)}, advantage {_number(episode.advantage, '+')}",
            "bold",
        )
        for line in (episode.error or crash_of(episode.result) or "").splitlines():
            self.say(f"error   │ {line}", "red")
        for remark in _remarks(episode):
            self.say(f"note    │ {_one_line(remark)}", "yellow")
        for row in episode.trajectories:
            self.trajectory(row, batch.vocabulary, scored=episode.scored)

    def trajectory(self, row: Trajectory, vocabulary: Vocabulary, *, scored: bool = True) -> None:
        """Each line starts with its kind, so the mask shows without colour too, and no text can fake it."""
        ids = row.prompt_ids + row.response_ids
        size = f"{counted(row.num_turns, 'turn')}, {counted(len(ids), 'token')}"
        owner = "" if row.agent is None else f" of {_one_line(row.agent)}"
        self.say(f"{row.kind} row{owner}: {size}, {_use(row, scored=scored)}", "bold")
        if row.stray_placeholder:
            self.say(
                "note    │ The model sampled an image's placeholder, so exports leave this row out.", "yellow"
            )
        if extras := _extras(row):
            self.say(f"has     │ {', '.join(extras)}")
        for number, turn in enumerate(row.turns, 1):
            if facts := _turn_facts(turn, full=self.full):
                self.say(f"{f'turn {number}':<7} │ {_one_line(', '.join(facts))}")
        for kind, run in groupby(zip(_token_kinds(row), ids, strict=True), key=lambda pair: pair[0]):
            if isinstance(kind, RowImage):
                self._image(kind)
                continue
            pieces = [_piece(token, vocabulary) for _, token in run]
            if kind == "trained":
                gutter = Text("trained ┃ ", "bold green")
                text = _trained_text(pieces)
            else:
                gutter = Text(f"{kind:<7} │ ", "dim")
                text = self._context_text(pieces)
            text.rstrip()
            for line in text.wrap(self.console, max(self.console.width - len(gutter), 10)):
                self.console.print(Text.assemble(gutter, line), soft_wrap=True)

    def _image(self, image: RowImage) -> None:
        gutter, console = Text("image   │ ", "dim"), self.console
        width, height = THUMBNAIL_PIXELS
        small = thumbnail(image.data, max(min(width, console.width - len(gutter)), 1), height)
        facts = [_one_line(image.media_type), counted(len(image.data), "byte")]
        if small:
            facts.append("{}x{} pixels".format(*small.size))
        facts.append(f"{counted(image.end - image.start, 'token')} at {image.start}:{image.end}")
        console.print(Text.assemble(gutter, printable(", ".join(facts))), soft_wrap=True)
        has_colours = console.color_system in ("256", "truecolor") and not console.no_color
        if small and has_colours and not console.options.ascii_only:
            for line in small.lines():
                console.print(Text.assemble(gutter, line), soft_wrap=True)

    def _context_text(self, pieces: Sequence[str]) -> Text:
        kept = CONTEXT_TOKENS_AT_EACH_END
        if self.full or len(pieces) <= 3 * kept:
            return Text("".join(pieces))
        gap = (f"\n... {len(pieces) - 2 * kept} more tokens ...\n", "dim")
        return Text.assemble("".join(pieces[:kept]), gap, "".join(pieces[-kept:]))


def _rank(episode: Episode) -> tuple[bool, bool, float]:
    return episode.main is not None, episode.finished is not False, episode.advantage or 0.0


def _ending(episode: Episode) -> str:
    if episode.stop_reason in (None, "done", episode.status):
        return episode.status
    return f"{episode.status} ({episode.stop_reason})"


def _cause(episode: Episode) -> str:
    error = (episode.error or "").partition("\n")[0]
    if episode.stop_reason in (None, "done") or (error and episode.stop_reason in ("error", "timeout")):
        return error
    return ": ".join(filter(None, (episode.stop_reason, error)))


def _remarks(episode: Episode) -> Iterator[str]:
    if episode.main_guessed:
        yield "Which row is main is a guess. Name it with agents or final_turn."
    if episode.incidents:
        yield "Incidents: " + ", ".join(f"{cause} {count}" for cause, count in episode.incidents.items())
    for attempt in episode.earlier_attempts:
        cause = (attempt.error or "").partition("\n")[0]
        yield f"An earlier attempt ended: {': '.join(filter(None, (attempt.stop_reason, cause)))}"


def _use(row: Trajectory, *, scored: bool) -> str:
    count = sum(row.response_mask)
    if row.kind == "frozen":
        return "none trained"
    if not scored:
        return f"{count} trainable, but the episode is unscored"
    if row.agent is None:
        return f"{count} trained"
    if row.reward_score is None:
        return "none trained, since its agent has no reward"
    return f"{count} trained, reward {_number(row.reward_score)}, advantage {_number(row.advantage, '+')}"


def _extras(row: Trajectory) -> list[str]:
    extras = []
    if row.images:
        extras.append(counted(len(row.images), "image"))
    if experts := row.packed_experts:
        extras.append(f"routed experts ({experts.per_token} a token in {counted(experts.layers, 'layer')})")
    if SAMPLING_MASK.name in row.columns:
        extras.append("sampling masks")
    if row.teacher_logprobs is not None:
        trained = list(compress(row.teacher_logprobs, row.response_mask))
        extras.append(f"teacher logprobs (mean {_number(fmean(trained) if trained else None)})")
    return extras


def _turn_facts(turn: TurnSpan, *, full: bool) -> list[str]:
    facts = []
    if turn.reward is not None:
        facts.append(f"reward {_number(turn.reward)}")
    if turn.advantage is not None:
        facts.append(f"advantage {_number(turn.advantage, '+')}")
    if full and turn.seconds is not None:
        facts.append(f"{decimal(turn.seconds)} s")
    if full and turn.cached_tokens is not None:
        facts.append(counted(turn.cached_tokens, "cached token"))
    return facts + [note for note in turn.notes if full or note == "malformed_call"]


def _token_kinds(row: Trajectory) -> list[str | RowImage]:
    kinds: list[str | RowImage] = ["trained" if mask else "context" for mask in row.response_mask]
    if row.kind == "frozen":
        for turn in row.turns:
            kinds[turn.start : turn.end] = ["frozen"] * len(kinds[turn.start : turn.end])
    kinds[:0] = ["context"] * len(row.prompt_ids)
    for image in row.images:
        kinds[image.start : image.end] = [image] * (image.end - image.start)
    return kinds


def _one_line(text: str) -> str:
    return text.replace("\n", "↵")


def _trained_text(pieces: Sequence[str]) -> Text:
    return Text.assemble(*((piece, TRAINED_STYLES[index % 2]) for index, piece in enumerate(pieces)))


def _piece(token: int, vocabulary: Vocabulary) -> str:
    return printable(vocabulary.pieces.get(token, f"<{token}>")).replace("\n", "↵\n")


def _number(value: float | None, sign: str = "") -> str:
    return "none" if value is None else (sign if value >= 0 else "") + decimal(value)


def _cells(episode: Episode) -> list[str]:
    turns = {turn.id for row in episode.trajectories for turn in recorded_turns(row)}
    return [
        str(episode.sample_index),
        episode.status,
        _number(episode.reward_score),
        _number(episode.advantage, "+"),
        str(len(turns)),
        str(len(episode.trajectories)),
        printable(_cause(episode)[:100]),
    ]


def _summary_lines(figures: Mapping[str, float]) -> Iterator[tuple[str, str]]:
    def listed(*names: str) -> str:
        return ", ".join(f"{name.rpartition('/')[2]} {brief(figures[name])}" for name in names)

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
            listed(f"{name}/median", f"{name}/p95") for name in ("model_seconds", "other_seconds")
        )
        yield "Seconds", f"waiting for the model: {model}; outside it: {other}"


@contextmanager
def counting_bar(label: str, total: int, *, shown: bool) -> Iterator[Callable[[str], None]]:
    """Gives the function that counts one more, with a note to show beside the bar."""
    columns = (label, BarColumn(), MofNCompleteColumn(), TimeElapsedColumn())
    bar = Progress(
        *columns,
        TextColumn("{task.description}"),
        console=Console(stderr=True, quiet=not shown),
        disable=not shown,
        refresh_per_second=4,
        # It would send what the program prints to standard error.
        redirect_stdout=False,
    )
    task = bar.add_task("", total=total)
    with bar:
        yield lambda note: bar.update(task, advance=1, description=note)


@contextmanager
def progress_bar(total: int, *, shown: bool) -> Iterator[Callable[[Episode], None]]:
    """Gives the function to call with each episode that ends."""
    reward_sum, scored, troubled = 0.0, 0, 0

    def advance(episode: Episode) -> None:
        nonlocal reward_sum, scored, troubled
        reward_sum += episode.reward_score or 0.0
        scored += episode.scored
        troubled += episode.status != "ok"
        notes = []
        if scored:
            notes.append(f"mean reward {decimal(reward_sum / scored)}")
        if troubled:
            notes.append(f"{troubled} failed or timed out")
        count(", ".join(notes))

    with counting_bar("Episodes", total, shown=shown) as count:
        yield advance
