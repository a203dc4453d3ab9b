"""`rollout-gateway session`"""

import os
import time
from pathlib import Path
from typing import Any

import click

from gateway_service.cli.client_options import (
    client_options,
    one_line_errors,
    require_companion,
    require_writable,
)
from gateway_service.cli.harness_options import harness_options


class SessionCommand(click.Command):
    def parse_args(self, ctx: click.Context, args: list[str]) -> list[str]:
        try:
            return super().parse_args(ctx, args)
        except click.NoSuchOption as error:
            raise click.UsageError(
                f"{error.format_message()} The agent's own options go after --.", ctx
            ) from None


@click.command(
    "session",
    cls=SessionCommand,
    short_help="Record one run of any agent's command.",
    context_settings={"allow_interspersed_args": False},
)
@click.argument("agent", metavar="-- COMMAND...", nargs=-1)
@click.option(
    "-o",
    "--out",
    type=click.Path(dir_okay=False, writable=True, path_type=Path),
    help="A new file for the episode.  [default: session-TIME-PID.jsonl]",
)
@harness_options
@client_options
def command(
    agent: tuple[str, ...],
    out: Path | None,
    max_tokens: int | None,
    url: str,
    admin_key: str | None,
    **options: Any,
) -> None:
    """Open a session, run COMMAND or a harness in this folder, and save its trajectories.

    \b
      rollout-gateway session -- python agent.py
      rollout-gateway session --harness codex
      rollout-gateway session --harness claude-code -o fix.jsonl -- -p "Fix the bug"

    The command gets its session in the OPENAI_*, ANTHROPIC_* and Gemini variables. It keeps the terminal,
    so it may be interactive. Its exit status is passed on, but 0 becomes 1 if nothing was recorded.
    """
    from client_sdk import GatewayClient
    from client_sdk.commands.session import record

    if options["harness"] is None and not agent:
        raise click.UsageError("Give a command after --, or a --harness.")
    require_companion(options, "--harness-model", "--harness")
    out = out or Path(f"session-{time.strftime('%Y%m%d-%H%M%S')}-{os.getpid()}.jsonl")
    if max_tokens:
        options["sampling"]["max_tokens"] = max_tokens
    with one_line_errors(ValueError):
        if out.is_file() and out.stat().st_size:
            raise click.BadParameter(f"{out} exists. Name another file, or delete it.", param_hint="--out")
        require_writable(out)
        raise SystemExit(record(GatewayClient(url, admin_key), agent, out, **options))
