"""`rollout-gateway demo`"""

from pathlib import Path

import click

from gateway_service.cli.client_options import one_line_errors, require_writable
from gateway_service.local_engine.process import DEFAULT_MODEL


@click.command("demo", short_help="See the whole job on a small model, on this machine's CPU.")
@click.option(
    "-o",
    "--out",
    type=click.Path(dir_okay=False, writable=True, path_type=Path),
    default="out/demo.jsonl",
    help="Where to save the batch.",
)
@click.option("--model", default=DEFAULT_MODEL, help="Hub id or folder of a chat model.")
def command(out: Path, model: str) -> None:
    """Start a gateway with the embedded engine, and run a batch of a small multi-turn task through it.

    Prints the rewards, one trajectory with its trained tokens marked, and how far the recorded logprobs are
    from those that a trainer computes. Needs no GPU and no Redis.
    """
    with one_line_errors():
        require_writable(out)
        click.echo(f"Loading {model} into the embedded engine. The first time, this downloads it.")
        from gateway_service.demo.run import run_demo

        run_demo(model, out)
