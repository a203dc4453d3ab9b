"""`rollout-gateway show`"""

from pathlib import Path

import click

from gateway_service.cli.client_options import one_line_errors
from gateway_service.cli.numbers import Whole


@click.command("show", short_help="Look at a saved batch, token by token.")
@click.argument("path", metavar="BATCH", type=click.Path(exists=True, dir_okay=False, path_type=Path))
@click.option("--episode", type=Whole(0), help="Show only this episode. They count from 0.")
@click.option("--row", type=Whole(0), help="Show only this row of --episode. They count from 0.")
@click.option("--full", is_flag=True, help="List every episode, print every row, and shorten no context.")
@click.option(
    "--html",
    metavar="FILE",
    type=click.Path(dir_okay=False, path_type=Path),
    help="Write the whole batch as one web page, and print only its address.",
)
def command(path: Path, episode: int | None, full: bool, html: Path | None, row: int | None = None) -> None:
    """Print the rewards in BATCH, and one episode with its trained tokens marked.

    BATCH is a file from `run`, `session`, `demo` or `Batch.save`. No gateway or tokenizer is needed.
    """
    from client_sdk import Batch
    from client_sdk.terminal import Terminal
    from client_sdk.viewer import save_html

    if html and html.exists() and html.samefile(path):
        raise click.BadParameter("that is BATCH itself. Name another file.", param_hint="--html")
    if row is not None and episode is None:
        raise click.BadParameter("name its episode with --episode.", param_hint="--row")
    with one_line_errors():
        batch = Batch.load(path)
    if not batch.episodes:
        raise click.ClickException(f"{path} has no episodes.")
    if episode is not None and episode >= len(batch.episodes):
        raise click.BadParameter(f"the last episode is {len(batch.episodes) - 1}.", param_hint="--episode")
    if episode is not None and row is not None and row >= (rows := len(batch.episodes[episode].trajectories)):
        problem = f"the last row is {rows - 1}." if rows else "that episode has no rows."
        raise click.BadParameter(problem, param_hint="--row")
    if html:
        with one_line_errors():
            save_html(batch, html, title=path.name)
        place = ("" if episode is None else f"#episode={episode}") + ("" if row is None else f"&row={row}")
        click.echo(html.absolute().as_uri() + place, err=True)
    elif episode is None:
        Terminal(full=full).batch(batch)
    else:
        Terminal(full=full).episode(batch, episode, row=row)
