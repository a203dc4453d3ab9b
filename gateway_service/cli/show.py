"""`rollout-gateway show`"""

from pathlib import Path

import click

from gateway_service.cli.client_options import one_line_errors


@click.command("show", short_help="Look at a saved batch, token by token.")
@click.argument("path", metavar="BATCH", type=click.Path(exists=True, dir_okay=False, path_type=Path))
@click.option("--episode", type=click.IntRange(0), help="Show only this episode. They count from 0.")
@click.option("--full", is_flag=True, help="List every episode, and shorten no context.")
@click.option(
    "--html",
    metavar="FILE",
    type=click.Path(dir_okay=False, path_type=Path),
    help="Write the whole batch as one web page, and print only its address.",
)
def command(path: Path, episode: int | None, full: bool, html: Path | None) -> None:
    """Print the rewards in BATCH, and one episode with its trained tokens marked.

    BATCH is a file from `run`, `session`, `demo` or `Batch.save`. No gateway or tokenizer is needed.
    """
    from client_sdk import Batch
    from client_sdk.terminal import Terminal
    from client_sdk.viewer import save_html

    if html and html.exists() and html.samefile(path):
        raise click.BadParameter("that is BATCH itself. Name another file.", param_hint="--html")
    with one_line_errors():
        batch = Batch.load(path)
    if not batch.episodes:
        raise click.ClickException(f"{path} has no episodes.")
    if episode is not None and episode >= len(batch.episodes):
        raise click.BadParameter(f"the last episode is {len(batch.episodes) - 1}.", param_hint="--episode")
    if html:
        with one_line_errors():
            save_html(batch, html, title=path.name)
        click.echo(html.absolute().as_uri() + ("" if episode is None else f"#episode={episode}"), err=True)
    elif episode is None:
        Terminal(full=full).batch(batch)
    else:
        Terminal(full=full).episode(batch, episode)
