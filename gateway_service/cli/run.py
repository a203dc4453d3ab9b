"""`rollout-gateway run`"""

from pathlib import Path
from typing import Any

import click

from gateway_service.cli.client_options import (
    client_options,
    one_line_errors,
    optional_json_object,
    require_companion,
    withhold_admin_key,
)
from gateway_service.cli.harness_options import harness_options
from gateway_service.cli.numbers import Whole

FILE = click.Path(dir_okay=False, path_type=Path)


@click.command("run", short_help="Run an agent on a file of tasks, and save its trajectories.")
@click.argument("tasks_file", metavar="TASKS", type=click.Path(path_type=Path))
@click.argument("agent", nargs=-1)
@click.option("-o", "--out", type=FILE, default="trajectories.jsonl", help="Resumed if it exists.")
@click.option("-n", "--n", type=Whole(1), default=1, help="Episodes a task.")
@click.option("--concurrency", type=Whole(1), default=16, help="Episodes at once.")
@click.option("--timeout", type=float, metavar="SECONDS", help="The limit for an episode.")
@click.option(
    "--timeout-reward", type=float, help="For an episode that runs out of time. Else it is unscored."
)
@click.option(
    "--limit-reward",
    type=float,
    help="For one that ends at the context's limit or --max-turns, with no reward.",
)
@click.option("--error-reward", type=float, help="For one whose agent raises or fails, with no reward.")
@click.option(
    "--advantage",
    metavar="NAME",
    default="mean",
    help="mean, grpo, rloo, or a function of a group: module:NAME or file.py:NAME.",
)
@click.option("--retries", type=Whole(0), default=0, help="For episodes lost to the infrastructure.")
@click.option(
    "--prompt-key",
    default="raw_prompt",
    help="The key of a command's prompt; '' for no prompt. A file with no raw_prompt may have prompt.",
)
@click.option("--grader", help="Grades a command's work: a command in quotes, module:NAME or file.py:NAME.")
@click.option(
    "--reward-adapter",
    metavar="SOURCE:NAME",
    help="module:NAME or file.py:NAME, such as client_sdk:SubgoalFraction.",
)
@click.option(
    "--scorer", metavar="SOURCE:NAME", help="module:NAME or file.py:NAME. Has the last word on the reward."
)
@click.option("--mask-unfinished-episode", is_flag=True, help="Zero the mask where `finished` is false.")
@click.option("--harbor-agent", metavar="NAME", help="Harbor's agent for Harbor tasks, such as terminus-2.")
@click.option(
    "--harbor-env",
    metavar="NAME",
    help="Harbor's sandbox, such as daytona, module:Class or file.py:Class.  [default: docker]",
)
@click.option(
    "--harbor-config",
    metavar="JSON",
    callback=optional_json_object,
    help='Fields of its TrialConfig, such as \'{"agent": {"kwargs": {"max_turns": 30}}}\'.',
)
@harness_options
@client_options
def command(
    tasks_file: Path,
    agent: tuple[str, ...],
    out: Path,
    n: int,
    concurrency: int,
    max_tokens: int | None,
    url: str,
    admin_key: str | None,
    **options: Any,
) -> None:
    """Run AGENT on each task of TASKS, saving episodes as they end.

    TASKS is JSON Lines, a JSON array, CSV, TSV, Parquet or a folder of Harbor tasks. A task is a mapping
    such as {"raw_prompt": "Fix the bug"}, or a row of a verl or slime data set.

    \b
    The agent is
      a function:  rollout-gateway run tasks.jsonl -n 8 agent.py:solve
      a service:   rollout-gateway run tasks.jsonl http://127.0.0.1:9000/solve
      a command:   rollout-gateway run tasks.jsonl -- python agent.py
      a harness:   rollout-gateway run tasks.jsonl --harness codex --grader grade.py:grade
      Harbor's:    rollout-gateway run path/to/tasks --harbor-agent terminus-2

    A command gets the prompt on standard input, and its session in the usual variables of OpenAI's,
    Anthropic's and Gemini's clients.
    It, or its --grader, writes {"reward": 1.0} to the file named by $ROLLOUT_RESULT_FILE.

    Run the same line again to go on after an interruption, and to try again what failed with no reward.
    With another agent, grader, scorer or any flag that changes an episode, use another --out.

    A grader's reward stands however the agent ended. One that writes {} leaves it to the reward flags.
    """
    from client_sdk import GatewayClient
    from client_sdk.commands.agent import NamedAgent
    from client_sdk.commands.run import TaskRun

    _require_one_agent(agent, options)
    named = NamedAgent(
        words=agent,
        grader=options.pop("grader"),
        prompt_key=options.pop("prompt_key"),
        harness=options.pop("harness"),
        harness_model=options.pop("harness_model"),
        harbor_agent=options.pop("harbor_agent"),
        harbor_env=options.pop("harbor_env"),
        harbor_config=options.pop("harbor_config"),
    )
    if max_tokens:
        options["sampling"]["max_tokens"] = max_tokens
    with one_line_errors(ValueError, TypeError):
        gateway = GatewayClient(url, admin_key)
        withhold_admin_key()
        work = TaskRun(tasks_file, named, **options)
    with one_line_errors():
        raise SystemExit(work.run(gateway, out, n, concurrency))


def _require_one_agent(words: tuple[str, ...], options: dict[str, Any]) -> None:
    require_companion(options, "--harness-model", "--harness")
    require_companion(options, "--harbor-env", "--harbor-agent")
    require_companion(options, "--harbor-config", "--harbor-agent")
    has_other = bool(words) or options["harness"] is not None
    if options["harbor_agent"] is not None and has_other:
        raise click.UsageError("--harbor-agent is the agent, so give no other AGENT and no --harness.")
    if options["harbor_agent"] is None and not has_other:
        raise click.UsageError("Give an AGENT, a --harness, or for Harbor tasks a --harbor-agent.")
