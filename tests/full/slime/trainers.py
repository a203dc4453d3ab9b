"""Each trainer's own flags and `RolloutManager`, from prompts to each rank's share of a step.

Left out are Ray, the start of the engines, and the optimizer.
"""

import asyncio
import json
import sys
from argparse import ArgumentParser
from contextlib import suppress
from importlib import import_module
from unittest.mock import MagicMock
from urllib.parse import urlsplit

import pytest

from client_sdk.export.slime_hook import MilesGenerate, SlimeGenerate
from tests.full.slime.checkouts import needs, use

ADMIN_KEY = "admin"
TEMPERATURE = 0.7
RANKS = {"dp_size": 2, "cp_size": 1, "vpp_size": 1, "microbatch_group_size_per_vp_stage": 1}
DYNAMIC = "--use-dynamic-batch-size --max-tokens-per-gpu 4096"
FLAGS = f"""
    --num-rollout 1 --rollout-batch-size 2 --n-samples-per-prompt 3 --global-batch-size 6 --input-key text
    --rollout-num-gpus 1 --actor-num-gpus-per-node 2 --rollout-max-response-len 4
    --rollout-temperature {TEMPERATURE} --disable-grpo-std-normalization
    --custom-generate-function-path {__name__}.generate
    --custom-reward-post-process-path client_sdk.export.slime_hook.post_process_rewards
"""
# What SGLang's, Megatron's and slime's first parser would add, and the rollout reads.
OTHER_PARSERS = {
    "sglang_server_concurrency": 16,
    "sglang_dp_size": 1,
    "sglang_speculative_algorithm": None,
    "tensor_model_parallel_size": 1,
    "pipeline_model_parallel_size": 1,
    "context_parallel_size": 1,
    "world_size": 2,
    "debug_rollout_only": False,
    "debug_train_only": False,
    "load_debug_rollout_data": None,
    "train_backend": "megatron",
}

generate = None
"""The hook, as a user's module would hold it."""


def write_prompts(path, prompts):
    path.write_text("".join(json.dumps({"text": prompt}) + "\n" for prompt in prompts))
    return path


class Trainer:
    def __init__(self, patch, folder, model, client):
        use(self.name)
        self.patch, self.folder, self.model, self.client = patch, folder, model, client

    def module(self, path):
        return import_module(f"{self.name}.{path}")

    def configure(self, router, prompts, flags):
        data = write_prompts(self.folder / "train.jsonl", prompts)
        flags = f"{FLAGS} --hf-checkpoint {self.model} --prompt-data {data} {flags}"
        self.patch.setattr(sys, "argv", ["train.py", *flags.split()])
        arguments = self.module("utils.arguments")
        add_flags = getattr(arguments, f"get_{self.name}_extra_args_provider")()
        self.args = add_flags(ArgumentParser()).parse_args()
        address = urlsplit(router)
        vars(self.args).update(
            OTHER_PARSERS | vars(self.args),
            sglang_router_ip=address.hostname,
            sglang_router_port=address.port,
        )
        getattr(arguments, f"{self.name}_validate_args")(self.args)

    def start(self, hook):
        self.patch.setattr(sys.modules[__name__], "generate", hook)
        self.module("utils.misc").SingletonMeta._instances.clear()
        module = self.module(self.manager_module)
        self.patch.setattr(module, "start_rollout_servers", lambda *_: self.no_servers)
        self.patch.setattr(module, "Lock", MagicMock())
        self.manager = module.RolloutManager(self.args, None)
        # miles' FSDP backend tells only its number of ranks, and is then sent rows with no schedule.
        self.manager.set_train_parallel_config({"dp_size": 2} if self.args.train_backend == "fsdp" else RANKS)
        # They send no key to abort requests, and our worker has one for `push_weights`.
        self.module("utils.http_utils")._http_client.headers["Authorization"] = f"Bearer {ADMIN_KEY}"

    def stop(self):
        """An asynchronous rollout would go on until its process ends."""
        self.stop_threads()
        self.run(self._cancel_tasks())

    async def _cancel_tasks(self):
        tasks = asyncio.all_tasks() - {asyncio.current_task()}
        for task in tasks:
            task.cancel()
        await asyncio.gather(*tasks, return_exceptions=True)
        # It may belong to the loop of a thread that has ended.
        with suppress(RuntimeError):
            await self.client.close()

    def run(self, work):
        """In the loop where the trainer calls the hook."""
        return self.module("utils.async_utils").run(work)


def only(kind, *values):
    """A case for `parametrize("kind, ...")`."""
    return pytest.param(kind, *values, marks=needs(kind.name))


class Slime(Trainer):
    name, hook, manager_module, no_servers = "slime", SlimeGenerate, "ray.rollout", ({}, [])

    def start(self, hook):
        self.module("utils.misc").load_function.cache_clear()
        super().start(hook)

    def stop_threads(self):
        self.module("rollout.fully_async_rollout")._stop_global_worker()

    def step(self, number=0):
        return [share.inner for share in self.manager.generate(number)]

    def evaluate(self):
        return self.manager.eval_generate_rollout(self.args, 0, None, evaluation=True).data


class Miles(Trainer):
    name, hook, manager_module, no_servers = "miles", MilesGenerate, "ray.rollout.rollout_manager", {}

    def start(self, hook):
        self.patch.setattr(self.module("utils.object_store"), "_INSTANCE", None)
        super().start(hook)

    def stop_threads(self):
        self.module("rollout.multi_lora.async_rollout").AsyncMultiLoRAWorker.stop_global()

    def step(self, number=0):
        return [share.inner for share in asyncio.run(self.manager.generate(number))["data_ref"]]

    def evaluate(self, generate_state=None):
        call = self.module("rollout.base_types").RolloutFnEvalInput(
            rollout_id=0, generate_state=generate_state
        )
        return self.run(self.manager.eval_generate_rollout(call)).data
