"""A progress bar for episodes, on standard error."""

from collections.abc import Callable, Iterator
from contextlib import contextmanager

from rich.console import Console
from rich.progress import BarColumn, MofNCompleteColumn, Progress, TextColumn, TimeElapsedColumn

from client_sdk.episode import Episode


@contextmanager
def progress_bar(total: int, *, shown: bool) -> Iterator[Callable[[Episode], None]]:
    """Gives the function to call with each episode that ends."""
    columns = ("Episodes", BarColumn(), MofNCompleteColumn(), TimeElapsedColumn())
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
    reward_sum, scored, troubled = 0.0, 0, 0

    def advance(episode: Episode) -> None:
        nonlocal reward_sum, scored, troubled
        reward_sum += episode.reward_score or 0.0
        scored += episode.scored
        troubled += episode.status != "ok"
        notes = [f"mean reward {reward_sum / scored:.3f}"] if scored else []
        notes += [f"{troubled} failed or timed out"] if troubled else []
        bar.update(task, advance=1, description=", ".join(notes))

    with bar:
        yield advance
