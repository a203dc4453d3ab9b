import asyncio
import logging
import signal
import tempfile
from pathlib import Path

import click

from tools.chaos.faults import Absences
from tools.chaos.report import report
from tools.chaos.run import run_chaos
from tools.cluster.service import ROOT


@click.command(context_settings={"show_default": True})
@click.option("--sessions", default=1000, type=click.IntRange(50, 4000), help="All run at once.")
@click.option("--redis-away-seconds", default=5.0, type=click.FloatRange(0, 60), help="Before its restart.")
@click.option(
    "--engine-away-seconds", default=60.0, type=click.FloatRange(0, 500), help="For the only engine."
)
@click.option("--any-weights", is_flag=True, help="Sessions expect no weights, so the run must fail.")
@click.option("--limit-seconds", default=1200, type=click.IntRange(1, 3600), help="The run fails after this.")
def main(sessions, redis_away_seconds, engine_away_seconds, **options):
    """Run agents through a cluster on loopback while its parts fail, then check every token and reward."""
    signal.signal(signal.SIGTERM, lambda *_: signal.raise_signal(signal.SIGINT))
    (ROOT / "out").mkdir(exist_ok=True)
    folder = Path(tempfile.mkdtemp(prefix="chaos-", dir=ROOT / "out"))
    click.echo(f"Logs and journals are in {folder}\n")
    logging.basicConfig(filename=folder / "trainer.log", format="%(created).1f %(message)s")
    absences = Absences(redis_away_seconds, engine_away_seconds)
    try:
        text, problems = report(asyncio.run(run_chaos(folder, sessions, absences, **options)))
    except TimeoutError:
        raise click.ClickException(f"The run did not end within {options['limit_seconds']} s.") from None
    except ChildProcessError as error:
        raise click.ClickException(str(error)) from None
    click.echo(text)
    if problems:
        raise click.ClickException(" ".join(problems))


main(prog_name="make chaos")
