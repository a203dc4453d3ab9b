"""The trainer. Three names join it to the gateway: `TrlRollout`, `episode_reward` and `WeightSync`."""

import json
from pathlib import Path
from typing import Any

import torch
from datasets import Dataset
from transformers import PrinterCallback
from transformers.utils.logging import disable_progress_bar
from trl import GRPOConfig, GRPOTrainer

from client_sdk import SyncGatewayClient
from client_sdk.export.trl_hook import TrlRollout, WeightSync, episode_reward
from examples.train_grpo.policy import load_policy
from examples.train_grpo.report import held_out_figures
from examples.train_grpo.task import HELD_OUT, TRAIN, make_tasks, play

TASKS_A_STEP = 4
EPISODES_A_TASK = 4
MAX_GAP = 1e-3


class CheckedTrainer(GRPOTrainer):
    """Compares each sampled token's logprob in the trainer with the one that the gateway recorded.

    They agree only if the trainer has exactly the ids, and the weights, that the engine sampled with.
    """

    def __init__(self, **options: Any) -> None:
        super().__init__(**options)
        self.steps: list[dict[str, float]] = []
        self.remove_callback(PrinterCallback)

    def _get_per_token_logps_and_entropies(self, *args: Any, **kwargs: Any) -> Any:
        result = super()._get_per_token_logps_and_entropies(*args, **kwargs)
        self.logprobs = result[0].detach()
        return result

    def _compute_loss(self, model: Any, inputs: dict[str, Any]) -> Any:
        loss = super()._compute_loss(model, inputs)
        sampled = (inputs["completion_mask"] * inputs["tool_mask"]).bool()
        self.gap = (self.logprobs - inputs["sampling_per_token_logps"])[sampled].abs().max().item()
        if not self.gap < MAX_GAP:
            raise SystemExit(f"A token's logprob differs by {self.gap:.1e} between trainer and rollout.")
        return loss

    def log(self, logs: dict[str, float], *args: Any) -> None:
        super().log(logs, *args)
        if (reward := self.state.log_history[-1].get("reward")) is not None:
            step = self.state.global_step
            self.steps.append({"step": step, "reward": reward, "gap": self.gap})
            print(f"step {step:3}  reward {reward:.3f}  largest logprob gap {self.gap:.1e}", flush=True)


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
    tasks = make_tasks(TRAIN, steps * TASKS_A_STEP, seed)
    # Each prompt is a task as JSON, since TRL gives a rollout function no other column.
    dataset = Dataset.from_list([{"prompt": json.dumps(task)} for task in tasks])
    with SyncGatewayClient(gateway_url) as gateway:
        trainer = CheckedTrainer(
            model=load_policy(model),
            args=_config(steps, seed, out),
            train_dataset=dataset,
            rollout_func=TrlRollout(gateway, play, to_sample=json.loads),
            reward_funcs=episode_reward,
        )
        trainer.add_callback(WeightSync(trainer, engine_url))
        before = _evaluate(gateway, held_out, out / "before.jsonl")
        trainer.train()
        after = _evaluate(gateway, held_out, out / "after.jsonl")
    return {"before": before, "after": after, "steps": trainer.steps}


def _config(steps: int, seed: int, out: Path) -> Any:
    return GRPOConfig(
        output_dir=str(out),
        max_steps=steps,
        seed=seed,
        per_device_train_batch_size=TASKS_A_STEP * EPISODES_A_TASK,
        num_generations=EPISODES_A_TASK,
        learning_rate=3e-5,
        lr_scheduler_type="constant",
        use_cpu=True,
        bf16=False,
        activation_checkpointing=False,
        logging_steps=1,
        save_strategy="no",
        report_to="none",
        disable_tqdm=True,
    )


def _evaluate(gateway: SyncGatewayClient, count: int, path: Path) -> dict[str, float]:
    """Greedy, so that a model that only grows surer of its first guess gains nothing."""
    tasks = make_tasks(HELD_OUT, count, seed=0)
    batch = gateway.run_batch(tasks, play, concurrency=32, sampling={"temperature": 0})
    return held_out_figures(batch, path)
