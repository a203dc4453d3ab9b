"""`rollout-gateway export`"""

from pathlib import Path
from typing import Any, Literal

import click

from gateway_service.cli.client_options import one_line_errors, require_writable


@click.command("export", short_help="Turn a saved batch into a data set to train on.")
@click.argument("path", metavar="BATCH", type=click.Path(exists=True, dir_okay=False, path_type=Path))
@click.option(
    "--to",
    type=click.Choice(["messages", "arrays"]),
    required=True,
    help="Conversations with their tools, or the exact token ids with masks and logprobs.",
)
@click.option(
    "-o",
    "--out",
    type=click.Path(dir_okay=False, path_type=Path),
    help="A .jsonl or .parquet file, which is replaced.  [default: beside BATCH, as NAME.TO.jsonl]",
)
@click.option("--min-reward", type=float, help="Keep the rows with this reward or more.")
@click.option("--max-reward", type=float, help="Keep the rows with this reward or less.")
@click.option(
    "--select",
    type=click.Choice(["main", "used", "all"]),
    default="used",
    help="Rows to keep: the main one, with its branches, or with superseded ones too. Never frozen ones.",
)
@click.option("--drop-cut-off", is_flag=True, help="Leave out the rows in which the token cap cut a reply.")
@click.option(
    "--omit",
    type=click.Choice(["routed_experts", "sampling_mask", "teacher_logprobs"]),
    multiple=True,
    help="For arrays: leave this column out. Repeat it for several.",
)
def command(
    path: Path, to: Literal["messages", "arrays"], out: Path | None, omit: Any, **wanted: Any
) -> None:
    """Write the rows of BATCH as JSON Lines or Parquet, which `datasets` loads.

    \b
      rollout-gateway export batch.jsonl --to messages --min-reward 1 -o sft.jsonl
      rollout-gateway export batch.jsonl --to arrays -o tokens.parquet

    BATCH is a file from `run`, `session`, `demo` or `Batch.save`. No gateway or tokenizer is needed.
    An episode with no reward is left out, unless the batch has no rewards at all.
    """
    from client_sdk.commands.export import export
    from client_sdk.export.selection import Filter
    from client_sdk.formats.values import printable

    if to == "messages" and omit:
        raise click.UsageError("--omit is only for --to arrays.")
    out = out or path.with_name(f"{path.stem}.{to}.jsonl")
    if out.exists() and out.samefile(path):
        raise click.BadParameter("that is BATCH itself. Name another file.", param_hint="--out")
    require_writable(out)
    with one_line_errors(ValueError):
        report = export(path, out, to, Filter(**wanted), omit=omit)
    click.echo(printable("\n".join(report)))
