"""Starts an engine and a gateway, runs the quiz, and checks the rows as a trainer would."""

import asyncio
import os
import shlex
from pathlib import Path

import torch

from client_sdk import Batch, GatewayClient, RolloutError, SubgoalFraction
from client_sdk.terminal import Terminal
from gateway_service.demo.quiz import SAMPLES, take_quiz
from gateway_service.local_engine.process import embedded_engine
from gateway_service.local_engine.scoring import largest_logprob_gap
from gateway_service.runtime.telemetry import configure_logging
from gateway_service.server import running
from gateway_service.settings import Settings

REPEATS = 4
MAX_TOKENS = 24
TOLERANCE = 1e-3


def run_demo(model: str, out: Path) -> None:
    configure_logging("warning")
    terminal = Terminal()
    # Torch's threads spin while they wait, so they crawl when they have to share their cores.
    threads = max(1, (os.cpu_count() or 1) // 2)
    torch.set_num_threads(threads)
    with embedded_engine(model, threads=threads) as engine_url:
        terminal.say(f"An agent in plain `openai` code takes {len(SAMPLES)} quizzes, {REPEATS} times each.")
        batch = asyncio.run(_roll_out(model, engine_url))
    batch.save(out)
    terminal.say()
    terminal.batch(batch)
    terminal.say("Loading the model again, to check the recorded logprobs against it...", "dim")
    gap = largest_logprob_gap(model, [row for episode in batch.episodes for row in episode.trajectories])
    terminal.say(f"Logprobs  within {gap:.1e} of one forward pass over each row, as a trainer makes it")
    terminal.say(f"\nSaved. To look at it: rollout-gateway show {shlex.quote(str(out))} --episode 0")
    if not gap < TOLERANCE:
        raise RolloutError(f"The recorded logprobs differ from the model's by more than {TOLERANCE}.")


async def _roll_out(model: str, engine_url: str) -> Batch:
    settings = Settings(model=model, engines=(engine_url,), port=0)
    async with running(settings) as url, GatewayClient(url, admin_key="") as gateway:
        return await gateway.run_batch(
            SAMPLES,
            take_quiz,
            n=REPEATS,
            sampling={"max_tokens": MAX_TOKENS},
            reward_adapter=SubgoalFraction(),
            progress=True,
        )
