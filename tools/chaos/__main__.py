import asyncio
import signal
import tempfile
from pathlib import Path

import click

from tools.chaos.report import report
from tools.chaos.run import run_chaos
from tools.cluster.service import ROOT


@click.command(context_settings={"show_default": True})
@click.option("--sessions", default=1000, type=click.IntRange(50, 4000), help="All run at once.")
@click.option("--redis-away-seconds", default=5.0, type=click.FloatRange(0, 60), help="Before its restart.")
@click.option("--limit-seconds", default=900, type=click.IntRange(1, 3600), help="The run fails after this.")
def main(sessions, **limits):
    """Run agents through a cluster on loopback while its parts fail, then check every token and reward."""
    signal.signal(signal.SIGTERM, lambda *_: signal.raise_signal(signal.SIGINT))
    (ROOT / "out").mkdir(exist_ok=True)
    folder = Path(tempfile.mkdtemp(prefix="chaos-", dir=ROOT / "out"))
    click.echo(f"Logs and journals are in {folder}\n")
    try:
        text, problems = report(asyncio.run(run_chaos(folder, sessions, **limits)))
    except TimeoutError:
        raise click.ClickException(f"The run did not end within {limits['limit_seconds']} s.") from None
    click.echo(text)
    if problems:
        raise click.ClickException(" ".join(problems))


main(prog_name="make chaos")
