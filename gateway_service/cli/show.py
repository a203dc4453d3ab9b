"""`rollout-gateway show`"""

from pathlib import Path

import click

from gateway_service.cli.client_options import plain_errors


@click.command("show", short_help="Look at a saved batch, token by token.")
@click.argument("path", metavar="BATCH", type=click.Path(exists=True, dir_okay=False, path_type=Path))
@click.option("--episode", type=click.IntRange(0), help="Show only this episode. They count from 0.")
@click.option("--full", is_flag=True, help="List every episode, and shorten no context.")
def command(path: Path, episode: int | None, full: bool) -> None:
    """Print the rewards in BATCH, and one episode with its trained tokens marked.

    BATCH is a file from `run`, `session`, `demo` or `Batch.save`. No gateway or tokenizer is needed.
    """
    from client_sdk import Batch
    from client_sdk.terminal import Terminal

    with plain_errors():
        batch = Batch.load(path)
    if not batch.episodes:
        raise click.ClickException(f"{path} has no episodes.")
    if episode is None:
        Terminal(full=full).batch(batch)
    elif episode < len(batch.episodes):
        Terminal(full=full).episode(batch, episode)
    else:
        raise click.BadParameter(f"the last episode is {len(batch.episodes) - 1}.", param_hint="--episode")
