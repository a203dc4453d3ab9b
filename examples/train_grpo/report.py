"""What a run says of its held-out tasks, and whether it has passed."""

import json
import os
import time
from pathlib import Path
from typing import Any

import click

from client_sdk import Batch


def held_out_figures(batch: Batch, path: Path) -> dict[str, float]:
    batch.save(path)
    summary = batch.summary()
    count = len(batch.episodes)
    if summary["scored"] < count:
        raise SystemExit(f"Some held-out episodes failed. They are in {path}.")
    reward, solved = summary["reward/mean"], summary["metrics/acc"]
    print(f"held out  reward {reward:.3f}  both answers right in {solved:.0%} of {count} tasks", flush=True)
    return {"reward": reward, "solved": solved}


def conclude(report: dict[str, Any], curve: str, started: float, min_gain: float, out: Path) -> None:
    report |= {"wall_seconds": round(time.monotonic() - started), "cpu_seconds": round(sum(os.times()[:4]))}
    (out / "report.json").write_text(json.dumps(report, indent=1))
    (out / "curve.svg").write_text(curve)
    before, after = report["before"]["reward"], report["after"]["reward"]
    click.echo(f"Held-out reward went from {before:.3f} to {after:.3f}. The curve is {out / 'curve.svg'}.")
    click.echo(f"It took {report['wall_seconds']} s, and {report['cpu_seconds']} s of CPU in all processes.")
    if after - before < min_gain:
        raise click.ClickException(f"The gain is under {min_gain}.")
