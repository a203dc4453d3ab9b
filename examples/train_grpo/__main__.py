"""Trains SmolLM2-135M with TRL's GRPO on a CPU, from episodes that a black-box agent plays.

python -m examples.train_grpo [--steps 20] [--out out/train]
"""

import os
import time
from pathlib import Path

import click

from examples.train_grpo.curve import draw
from examples.train_grpo.report import conclude
from examples.train_grpo.services import MODEL, services

POSITIVE = click.IntRange(min=1)
GAP_TITLE = "Largest logprob gap between trainer and rollout (the run fails at 1e-3)"


@click.command(context_settings={"show_default": True})
@click.option("--steps", default=20, type=POSITIVE, help="Each plays 4 tasks 4 times.")
@click.option("--held-out", default=100, type=POSITIVE, help="Tasks to evaluate on, before and after.")
@click.option("--min-gain", default=0.3, help="Fail if the held-out reward rises by less.")
@click.option("--seed", default=0, type=click.IntRange(0, 2**31), help="Of the training tasks.")
@click.option("--threads", default=1, type=POSITIVE, help="For the trainer, and for the engine.")
@click.option("--out", default="out/train", type=click.Path(file_okay=False, path_type=Path))
def main(steps: int, held_out: int, min_gain: float, seed: int, threads: int, out: Path) -> None:
    started = time.monotonic()
    out.mkdir(parents=True, exist_ok=True)
    os.environ["TRL_EXPERIMENTAL_SILENCE"] = "1"
    # Late, so that --help need not wait for torch.
    from examples.train_grpo.training import train

    with services(MODEL, threads) as (gateway_url, engine_url):
        report = train(MODEL, gateway_url, engine_url, steps, held_out, seed, threads, out)
    conclude(report, draw(report, GAP_TITLE, gap_powers=(-3, -4, -5, -6)), started, min_gain, out)


if __name__ == "__main__":
    main()
