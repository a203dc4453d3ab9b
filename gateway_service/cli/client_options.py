"""What the commands that call a gateway share."""

import json
import os
from collections.abc import Callable, Iterator
from contextlib import contextmanager
from pathlib import Path
from tempfile import TemporaryFile
from typing import Any, TypeVar

import click

from gateway_service.cli.numbers import Whole

F = TypeVar("F", bound=Callable[..., Any])


def _json_object(context: click.Context, parameter: click.Parameter, text: str | None) -> Any:
    try:
        value = {} if text is None else json.loads(text)
    except (ValueError, RecursionError) as error:
        raise click.BadParameter(f"it is not JSON ({error})") from None
    if not isinstance(value, dict):
        raise click.BadParameter("it must be a JSON object")
    return value


def optional_json_object(context: click.Context, parameter: click.Parameter, text: str | None) -> Any:
    return None if text is None else _json_object(context, parameter, text)


def client_options(command: F) -> F:
    options = [
        click.option(
            "--gateway",
            "url",
            metavar="URL",
            default="http://127.0.0.1:8000",
            envvar="GATEWAY_URL",
            help="The gateway. Also read from GATEWAY_URL.",
        ),
        click.option(
            "--admin-key",
            envvar="GATEWAY_ADMIN_KEY",
            help="Better set GATEWAY_ADMIN_KEY: other processes can read a command line.",
        ),
        click.option(
            "--sampling",
            metavar="JSON",
            callback=_json_object,
            help="Such as '{\"max_tokens\": 512}'. Temperature 1, with no top_p or top_k, unless it says so. "
            "A null leaves that value to the agent.",
        ),
        click.option(
            "--template-kwargs",
            metavar="JSON",
            callback=_json_object,
            help="For the chat template, such as '{\"enable_thinking\": false}'.",
        ),
        click.option("--max-tokens", type=Whole(1), help="The limit for each reply. Wins over --sampling."),
        click.option("--max-context-tokens", type=Whole(1), help="A limit below the model's own."),
        click.option("--max-turns", type=Whole(1), help="The most replies that an episode gets."),
        click.option(
            "--agents",
            metavar="JSON",
            callback=optional_json_object,
            help='By the model name that each asks for, such as \'{"*": {}, "judge": {"train": false}}\'.',
        ),
        click.option("--adapter", metavar="NAME", help="The engine's LoRA adapter to sample from."),
        click.option("--weight-version", metavar="LABEL", help="The oldest weights that may sample."),
        click.option(
            "--record",
            type=click.Choice(["routed_experts", "sampling_mask"]),
            multiple=True,
            help="Keep this in each row too. Repeat it for both. A mask needs a top_k in --sampling.",
        ),
        click.option(
            "--history",
            type=click.Choice(["append", "template"]),
            default="append",
            help="Keep every sampled token in context, or show what a fresh render gives.",
        ),
        click.option(
            "--select",
            type=click.Choice(["main", "used", "all"]),
            default="used",
            help="Rows to keep: the main one, with its branches, or with superseded and frozen ones too.",
        ),
    ]
    for option in reversed(options):
        command = option(command)
    return command


def withhold_admin_key() -> None:
    """From the programs that a Python agent starts by itself. Call it once the options are read."""
    os.environ.pop("GATEWAY_ADMIN_KEY", None)


def require_writable(out: Path) -> None:
    """So that it is found out now, and not after an hour's work."""
    try:
        out.parent.mkdir(parents=True, exist_ok=True)
        if out.is_file() or not out.exists():
            TemporaryFile(dir=out.parent).close()
    except OSError as error:
        raise click.BadParameter(
            f"cannot write in {out.parent}: {error.strerror}", param_hint="--out"
        ) from None


@contextmanager
def one_line_errors(*kinds: type[Exception]) -> Iterator[None]:
    """One line in place of a traceback: for the SDK's errors, the file system's, and `kinds`."""
    from client_sdk import RolloutError
    from client_sdk.formats.values import printable

    expected: tuple[type[Exception], ...] = (RolloutError, OSError, *kinds)
    try:
        yield
    except BrokenPipeError:
        raise
    except expected as error:
        raise click.ClickException(printable(str(error))) from None


def require_companion(options: dict[str, Any], flag: str, needed: str) -> None:
    given, companion = (options[name.removeprefix("--").replace("-", "_")] for name in (flag, needed))
    if given is not None and companion is None:
        raise click.UsageError(f"{flag} needs a {needed}.")
