import asyncio
import signal
import socket
from pathlib import Path

import click
from filelock import FileLock, Timeout

from gateway_service.runtime.serving import stop_signal
from tools.cluster.topology import Cluster


@click.command(context_settings={"show_default": True})
@click.option("--port", default=8000, type=click.IntRange(1, 65535), help="The balancer's, on 127.0.0.1.")
@click.option("--replicas", default=3, type=click.IntRange(1, 64))
@click.option("--engine", multiple=True, metavar="URL", help="Repeatable. Absent: start the embedded engine.")
@click.option("--model", help="Hub id or folder.")
@click.option("--folder", default="out/cluster", type=click.Path(file_okay=False, path_type=Path))
def main(port, replicas, engine, model, folder):
    """Run the balancer, gateway replicas, Redis and an engine as processes, until Ctrl-C."""
    signal.signal(signal.SIGHUP, lambda *_: signal.raise_signal(signal.SIGINT))
    try:
        socket.create_server(("127.0.0.1", port)).close()
    except OSError as error:
        raise click.ClickException(
            f"Cannot listen on port {port} ({error.strerror}). Change --port."
        ) from None
    try:
        # Two Redis servers would write over each other's log.
        with FileLock(folder / "lock", timeout=0):
            asyncio.run(run(Cluster(folder.resolve(), port), replicas, engine, model))
    except Timeout:
        raise click.ClickException(f"Another cluster is running in {folder}. Change --folder.") from None
    except ChildProcessError as error:
        raise click.ClickException(str(error)) from None


async def run(cluster, replicas, engines, model):
    async with cluster:
        stop = asyncio.create_task(stop_signal().wait())
        started = asyncio.create_task(start(cluster, replicas, engines, ["--model", model] if model else []))
        await asyncio.wait((stop, started), return_when=asyncio.FIRST_COMPLETED)
        if started.done():
            started.result()
            await stop


async def start(cluster, replicas, engines, flags):
    click.echo(f"Starting. Logs, keys and sessions are in {cluster.folder}")
    engines = engines or [await cluster.start_cpu_engine(*flags)]
    await cluster.start(engines, *flags, replicas=replicas)
    click.echo(f"Gateway:   {cluster.url}")
    for replica in cluster.replicas:
        click.echo(f"Replica:   {replica.url} (pid {replica.process.pid})")
    click.echo(f"Engine:    {' '.join(engines)}")
    click.echo(f"Admin key: export GATEWAY_ADMIN_KEY=$(cat {cluster.folder}/keys/GATEWAY_ADMIN_KEY)")
    click.echo("The engine's keys are in the same folder. A process that dies is not started again.")


main(prog_name="make cluster")
