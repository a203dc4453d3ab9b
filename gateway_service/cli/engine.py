import asyncio
import os

import click

from gateway_service.cli.lora_paths import TakesLoraPaths, folders_by_name
from gateway_service.cli.numbers import Whole
from gateway_service.local_engine.process import DEFAULT_MODEL, exit_with_parent


@click.command("engine", cls=TakesLoraPaths)
@click.option("--model", default=DEFAULT_MODEL, help="Hub id or folder.")
@click.option("--host", default="127.0.0.1", help="Address to listen on.")
@click.option("--port", default=30000, type=Whole(0, 65535), help="0 takes a free one.")
@click.option("--context-length", type=Whole(16), help="Default: the model's.")
@click.option(
    "--lora-paths",
    multiple=True,
    callback=folders_by_name,
    metavar="NAME=FOLDER ...",
    help="LoRA adapters, as PEFT saves them.",
)
@click.option("--enable-lora", is_flag=True, expose_value=False, help="As in SGLang. Here it is always on.")
@click.option("--threads", type=Whole(1, 1024), help="CPU threads. Default: one a core.")
@click.option("--api-key", envvar="ENGINE_API_KEY", show_envvar=True, help="Guards generation.")
@click.option(
    "--admin-api-key",
    envvar="ENGINE_ADMIN_API_KEY",
    show_envvar=True,
    help="Guards pauses, weight updates and adapters.",
)
@click.option("--child", is_flag=True, hidden=True)
def command(
    model: str,
    host: str,
    port: int,
    context_length: int | None,
    lora_paths: dict[str, str],
    threads: int | None,
    api_key: str | None,
    admin_api_key: str | None,
    child: bool,
) -> None:
    """Serve a transformers model behind SGLang's routes."""
    from gateway_service.runtime.serving import listen

    if child:
        exit_with_parent()
        api_key = admin_api_key = None
    listener = listen(host, port)
    # Threads that spin while they wait crawl as soon as another process wants a core.
    os.environ.setdefault("OMP_WAIT_POLICY", "PASSIVE")
    from gateway_service.local_engine.app import run

    asyncio.run(
        run(
            listener,
            model,
            context_length=context_length,
            lora_paths=lora_paths,
            threads=threads,
            api_key=api_key,
            admin_key=admin_api_key,
        )
    )
