"""The loop. The engine plays the next step's dialogues while the trainer learns from this one's."""

from pathlib import Path
from typing import Any

import torch
from transformers.utils.logging import disable_progress_bar

from client_sdk import Batch, SyncGatewayClient
from client_sdk.export import WeightKeeper
from examples.train_dialogue.audit import require_only_the_assistant
from examples.train_dialogue.learner import Learner
from examples.train_dialogue.task import AGENTS, against_the_same_turn, make_tasks, talk
from examples.train_grpo.report import held_out_figures
from examples.train_grpo.task import HELD_OUT, TRAIN

GROUPS_A_STEP = 6
EPISODES_A_GROUP = 4


def train(
    model: str,
    gateway_url: str,
    engine_url: str,
    steps: int,
    held_out: int,
    seed: int,
    threads: int,
    out: Path,
) -> dict[str, Any]:
    torch.set_num_threads(threads)
    disable_progress_bar()
    history = []
    with SyncGatewayClient(gateway_url) as gateway, WeightKeeper(engine_url) as keeper:
        learner = Learner(model, keeper, out / "weights")
        before = _evaluate(gateway, held_out, out / "before.jsonl")
        with gateway.buffer(
            make_tasks(TRAIN, steps * GROUPS_A_STEP, seed),
            talk,
            n=EPISODES_A_GROUP,
            concurrency=GROUPS_A_STEP * EPISODES_A_GROUP,
            max_staleness=1,
            agents=AGENTS,
            advantage=against_the_same_turn,
            select="all",
        ) as buffer:
            for step in range(1, steps + 1):
                figures = _learn(learner, buffer.take(GROUPS_A_STEP))
                learner.publish(step)
                buffer.step(weight_version=step)
                history.append({"step": step, **figures, **buffer.stats()})
                _show(history[-1])
        after = _evaluate(gateway, held_out, out / "after.jsonl", weight_version=steps)
    trained, frozen = (sum(step[key] for step in history) for key in ("trained_tokens", "frozen_tokens"))
    print(f"{trained} tokens were trained, and none of the {frozen} that the frozen user sampled.")
    return {"before": before, "after": after, "steps": history}


def _learn(learner: Learner, batch: Batch) -> dict[str, float]:
    update = learner.learn(batch)
    return {
        "reward": batch.summary()["reward/mean"],
        "gap": update.gap,
        "trained_tokens": len(update.trained),
        "frozen_tokens": require_only_the_assistant(update.trained, batch),
    }


def _show(figures: dict[str, float]) -> None:
    line = "step {step:3}  reward {reward:.3f}  staleness {buffer/staleness/mean:.1f}  logprob gap {gap:.1e}"
    print(line.format_map(figures), flush=True)


def _evaluate(
    gateway: SyncGatewayClient, count: int, path: Path, weight_version: int | None = None
) -> dict[str, float]:
    """Greedy, so that a model that only grows surer of its first guess gains nothing."""
    tasks = make_tasks(HELD_OUT, count, seed=0)
    batch = gateway.run_batch(
        tasks,
        talk,
        concurrency=32,
        agents=AGENTS,
        sampling={"temperature": 0},
        select="all",
        weight_version=weight_version,
    )
    return held_out_figures(batch, path)
