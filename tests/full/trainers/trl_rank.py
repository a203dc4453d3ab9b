"""One of two training processes, each with one episode of the group. In the second step, rank 1's fails."""

import json
import sys
from pathlib import Path

from datasets import Dataset
from trl import GRPOConfig, GRPOTrainer

from client_sdk import SyncGatewayClient
from client_sdk.export.trl_hook import TrlRollout, WeightSync, episode_reward
from tests.export.support import agent


def main(model, gateway_url, engine_url, out):
    async def runner(*, session, raw_prompt):
        return await agent(session=session, raw_prompt=raw_prompt, repeat_index=config.process_index)

    settings = {"use_cpu": True, "bf16": False, "report_to": "none", "logging_steps": 1, "max_steps": 2}
    config = GRPOConfig(
        out, per_device_train_batch_size=1, num_generations=2, shuffle_dataset=False, **settings
    )
    with SyncGatewayClient(gateway_url) as gateway:
        trainer = GRPOTrainer(
            model=model,
            args=config,
            train_dataset=Dataset.from_list([{"prompt": "1 0"}, {"prompt": "1 fail"}]),
            rollout_func=TrlRollout(gateway, runner, sampling={"max_tokens": 4}),
            reward_funcs=episode_reward,
        )
        trainer.add_callback(WeightSync(trainer, engine_url))
        trainer.train()
    Path(out, f"{config.process_index}.json").write_text(json.dumps(trainer.state.log_history[:2]))


if __name__ == "__main__":
    main(*sys.argv[1:])
