"""Progress bars, on standard error."""

from collections.abc import Callable, Iterator
from contextlib import contextmanager

from rich.console import Console
from rich.progress import BarColumn, MofNCompleteColumn, Progress, TextColumn, TimeElapsedColumn

from client_sdk.episode import Episode
from client_sdk.formats.numbers import decimal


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
