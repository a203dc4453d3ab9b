import asyncio
import logging
import os
from pathlib import Path
from typing import Any

import click
import structlog


@click.command("check")
@click.option("--model", required=True, help="Hub id or folder with the tokenizer and chat template.")
@click.option("--engine", metavar="URL", help="Also run a short episode on this engine, and score it again.")
@click.option(
    "--engine-api-key", metavar="KEY", envvar="GATEWAY_ENGINE_API_KEY", help="The engine's API key."
)
@click.option(
    "--chat-template",
    type=click.Path(dir_okay=False, path_type=Path),
    help="Overrides the model's chat template.",
)
@click.option("--reply-format", help="Overrides the detected format of reasoning and tool calls.")
@click.option(
    "--reply-format-file",
    type=click.Path(dir_okay=False, path_type=Path),
    help="A JSON file that describes the format, in place of --reply-format.",
)
@click.option(
    "--template-kwargs",
    metavar="JSON",
    default="{}",
    help="Those that your sessions give the chat template, such as '{\"enable_thinking\": false}'.",
)
@click.option(
    "--tolerance",
    type=click.FloatRange(min=0),
    default=0.5,
    help="Largest logprob difference that passes. The default is for bfloat16; use 0.001 for float32.",
)
def command(
    model: str,
    engine: str | None,
    engine_api_key: str | None,
    chat_template: Path | None,
    reply_format: str | None,
    reply_format_file: Path | None,
    template_kwargs: str,
    tolerance: float,
) -> None:
    """Check that a model is safe to train. Exits with 1 if it is not."""
    from gateway_service.check.episode import check_engine
    from gateway_service.check.model import check_model
    from gateway_service.codec import Codec
    from gateway_service.core.decoding import decode
    from gateway_service.errors import InvalidRequest

    try:
        kwargs = decode(os.fsencode(template_kwargs), dict[str, Any], "--template-kwargs")
    except InvalidRequest as error:
        raise click.UsageError(str(error)) from None
    codec = Codec.load(
        model, chat_template=chat_template, reply_format=reply_format, reply_format_file=reply_format_file
    )
    findings = list(check_model(codec, kwargs))
    click.echo("\n".join(map(str, findings)))
    if engine is not None:
        # A line for each of the episode's turns would bury the findings.
        structlog.configure(wrapper_class=structlog.make_filtering_bound_logger(logging.WARNING))
        on_engine = asyncio.run(check_engine(codec, engine, engine_api_key, tolerance, kwargs))
        click.echo("\n".join(map(str, on_engine)))
        findings += on_engine
    if failed := [finding.name for finding in findings if finding.verdict == "FAIL"]:
        raise click.ClickException(f"Not safe to train. Failed: {'; '.join(failed)}.")
    if engine is None:
        click.echo("The model is safe to train. The engine was not checked: add --engine URL.")
    else:
        click.echo("Safe to train.")
