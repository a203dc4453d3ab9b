from collections.abc import Callable
from pathlib import Path
from typing import Any

import click

from gateway_service.cli.lora_paths import TakesLoraPaths, folders_by_name
from gateway_service.cli.numbers import Bytes, Seconds, Whole
from gateway_service.settings import Settings

POSITIVE = Whole(min=1)
BYTES = Bytes(min=1)
SECONDS = Seconds(min=0, min_open=True)


def setting(flag: str, meaning: str, **options: Any) -> Callable[[Any], Any]:
    name = flag.partition("/")[0].removeprefix("--").replace("-", "_")
    default = getattr(Settings, name, None)
    return click.option(flag, default=default, envvar=f"GATEWAY_{name.upper()}", help=meaning, **options)


def http_url(value: str) -> str:
    if not value.startswith(("http://", "https://")):
        raise click.BadParameter(f"{value!r} does not start with http:// or https://")
    return value.rstrip("/")


def engine_urls(_: click.Context, __: click.Parameter, values: tuple[str, ...]) -> tuple[str, ...] | None:
    urls = [url for value in values for url in value.replace(",", " ").split()]
    return tuple(http_url(url) for url in urls if url != "none") if urls else None


def key(value: str) -> str:
    if not (value and value.isascii() and value.isprintable() and " " not in value):
        raise click.BadParameter("a key is one or more printable ASCII characters, with no spaces")
    return value


@click.command("serve", cls=TakesLoraPaths)
@setting(
    "--model", "Hub id or folder with the tokenizer and chat template. Default: what the engine reports."
)
@setting(
    "--engine",
    "SGLang worker or router, or vLLM; repeatable. Absent: start the embedded engine. "
    "`none`: workers will be added at run time.",
    multiple=True,
    callback=engine_urls,
    metavar="URL",
)
@setting("--engine-api-key", "The engines' API key.", type=key, metavar="KEY")
@setting(
    "--lora-paths",
    "LoRA adapters for the embedded engine, as PEFT saves them.",
    multiple=True,
    callback=folders_by_name,
    metavar="NAME=FOLDER ...",
)
@setting("--redis", "Where sessions live. Absent: in this process's memory.", metavar="URL")
@setting("--host", "Address to listen on.")
@setting("--port", "Port to listen on; 0 takes a free one.", type=Whole(0, 65535))
@setting("--workers", "Processes. More than one needs --redis.", type=POSITIVE)
@setting("--admin-key", "Turns authentication on. Needed to listen beyond loopback.", type=key, metavar="KEY")
@setting(
    "--public-url",
    "Root of the URLs given to agents. Default: the URL that the create request came to.",
    type=http_url,
    metavar="URL",
)
@setting("--context-length", "Lowers the context length that the engine reports.", type=Whole(min=16))
@setting(
    "--chat-template", "Overrides the model's chat template.", type=click.Path(dir_okay=False, path_type=Path)
)
@setting("--reply-format", "Overrides the detected format of reasoning and tool calls.")
@setting(
    "--reply-format-file",
    "A JSON file that describes the format, in place of --reply-format.",
    type=click.Path(dir_okay=False, path_type=Path),
)
@setting("--escape-special-tokens/--no-escape-special-tokens", "Encode special tokens in messages as text.")
@setting("--replace-images/--no-replace-images", "Swap each image for a short note, in place of a 400.")
@setting("--max-body-bytes", "Largest request body of an agent.", type=BYTES)
@setting("--max-requests", "Most agent requests in flight in one process.", type=POSITIVE)
@setting("--max-waiting-turns", "Most of them that wait for a worker to come back.", type=POSITIVE)
@setting("--max-in-flight-bytes", "Memory for those requests and their sessions.", type=BYTES)
@setting("--max-session-turns", "Most turns in one session.", type=POSITIVE)
@setting("--max-session-tokens", "Most tokens in all the rows of one session.", type=POSITIVE)
@setting("--max-session-blob-bytes", "Most bytes of a session's images, experts and masks.", type=BYTES)
@setting("--max-images", "Most images in one request, echoed ones too.", type=POSITIVE)
@setting("--max-image-bytes", "Largest file of an image.", type=BYTES)
@setting("--max-image-pixels", "Most pixels in one image.", type=POSITIVE)
@setting("--max-body-image-bytes", "What images may add to --max-body-bytes, as base64.", type=BYTES)
@setting("--cache-bytes", "Memory for one process's copies of sessions.", type=Bytes(min=0))
@setting("--stream-interval", "Tokens in each event of a stream; 1 gives them one by one.", type=POSITIVE)
@setting("--engine-wait-seconds", "How long a request waits for a paused or silent engine.", type=SECONDS)
@setting(
    "--engine-restart-seconds",
    "How long a turn waits for a worker to come back, if none can serve it.",
    type=Seconds(min=0),
)
@setting("--keep-alive-seconds", "Time between a stream's keep-alives, and before the first.", type=SECONDS)
@setting("--drain-seconds", "How long turns in flight may take after SIGTERM.", type=SECONDS)
@setting(
    "--log-level", "Least level that is logged.", type=click.Choice(["debug", "info", "warning", "error"])
)
def command(engine: tuple[str, ...] | None, lora_paths: dict[str, str], **settings: Any) -> None:
    """Run the gateway.

    Each flag is also read from GATEWAY_<FLAG>, such as GATEWAY_ADMIN_KEY.
    """
    from gateway_service.server import serve

    if lora_paths and engine is not None:
        raise click.UsageError("--lora-paths is for the embedded engine. Give it to the --engine itself.")
    serve(Settings(engines=engine or (), **settings), embed_engine=engine is None, lora_paths=lora_paths)
