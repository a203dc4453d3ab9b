"""TRL's own trainer, while its only engine is killed and comes back with the first weights."""

import asyncio
import threading
from concurrent.futures import ThreadPoolExecutor
from contextlib import ExitStack

import pytest
from datasets import Dataset
from transformers import TrainerCallback
from trl import GRPOConfig

from client_sdk import SyncGatewayClient
from client_sdk.export.trl_hook import TrlRollout, WeightSync, episode_reward
from examples.train_grpo.training import CheckedTrainer
from tests.export.support import agent
from tests.full.apart import serving
from tests.full.trainers.models import ADMIN_KEY, random_lora
from tests.released.tree import released_variables
from tools.support.processes import COMMAND, ServeProcess, free_port

pytestmark = pytest.mark.filterwarnings("ignore:You are using 'rollout_func'")

API_KEY = "user"


class Engine:
    """It has both keys, as under Compose, so the trainer's does not open its label."""

    def __init__(self, model, log):
        port = free_port()
        self.url, self.log, self.running = f"http://127.0.0.1:{port}", log, ExitStack()
        self.command = [*COMMAND, "engine", f"--model={model}", f"--port={port}", "--threads=1"]
        self.command += [f"--api-key={API_KEY}", f"--admin-api-key={ADMIN_KEY}"]

    def start(self):
        self.running.enter_context(serving(self.command, f"{self.url}/ready", self.log))

    def kill(self):
        self.running.close()


@pytest.fixture
def engine(model, tmp_path):
    engine = Engine(model, tmp_path / "engine.log")
    with engine.running:
        engine.start()
        yield engine


def serve(model, engine, *flags, env=None):
    return ServeProcess(
        f"--model={model}", f"--engine={engine.url}", f"--engine-api-key={API_KEY}", *flags, env=env
    )


def make_trainer(model, client, runner, folder, **arguments):
    """It ends the run if a logprob of its own differs from the recorded one."""
    settings = {"use_cpu": True, "bf16": False, "report_to": "none", "logging_steps": 1, "max_steps": 3}
    settings |= {"per_device_train_batch_size": 2, "per_device_eval_batch_size": 2, "num_generations": 2}
    dataset = Dataset.from_list([{"prompt": "1 0"}] * 4)
    return CheckedTrainer(
        model=model,
        args=GRPOConfig(str(folder), learning_rate=0.03, **settings),
        train_dataset=dataset,
        eval_dataset=dataset.take(1),
        rollout_func=TrlRollout(client, runner, sampling={"max_tokens": 4}),
        reward_funcs=episode_reward,
        **arguments,
    )


async def play(*, session, raw_prompt, sample_index):
    return await agent(session=session, raw_prompt=raw_prompt, repeat_index=sample_index)


@pytest.mark.parametrize("peft_config", [None, random_lora()], ids=["model", "adapter"])
async def test_a_run_outlives_a_restart_in_a_rollout_and_one_at_a_push(
    model, engine, tmp_path, caplog, peft_config
):
    def restart():
        engine.kill()
        restarts.append(starter.submit(engine.start))

    async def runner(*, session, raw_prompt, sample_index):
        if trainer.state.global_step == 1 and not restarts:
            restart()
        return await play(session=session, raw_prompt=raw_prompt, sample_index=sample_index)

    class BeforeThePush(TrainerCallback):
        def on_step_end(self, args, state, control, **_):
            if state.global_step == 2:
                restart()

    restarts = []
    async with serve(model, engine, "--engine-restart-seconds=300") as gateway:
        with SyncGatewayClient(gateway.url) as client, ThreadPoolExecutor(1) as starter:
            trainer = make_trainer(model, client, runner, tmp_path, peft_config=peft_config)
            trainer.add_callback(BeforeThePush())
            trainer.add_callback(WeightSync(trainer, engine.url, admin_key=ADMIN_KEY))
            await asyncio.to_thread(trainer.train)
            assert not [thread for thread in threading.enumerate() if engine.url in thread.name]
            assert (await asyncio.to_thread(trainer.evaluate))["eval_reward"] == 0.5
        turns = [event for event in gateway.events() if event["event"] == "turn"]

    assert [restart.result() for restart in restarts] == [None, None]
    assert [(step["step"], step["reward"]) for step in trainer.steps] == [(1, 0.5), (2, 0.5), (3, 0.5)]
    assert {version for turn in turns for version in turn["weight_versions"]} == {"0", "1", "2", "3"}
    assert "The weights '1' were pushed again" in caplog.text
    assert "It gets the weights '2' when it is back" in caplog.text


async def test_a_gateway_that_knows_no_expected_weights_works_with_one_warning(
    model, engine, tmp_path, caplog
):
    async with serve(model, engine, env=released_variables()) as gateway:
        with SyncGatewayClient(gateway.url) as client:
            trainer = make_trainer(model, client, play, tmp_path)
            trainer.add_callback(WeightSync(trainer, engine.url, admin_key=ADMIN_KEY, api_key=API_KEY))
            await asyncio.to_thread(trainer.train)
    assert len(trainer.steps) == 3
    assert caplog.text.count("Upgrade it") == 1
    assert "see that api_key is that key" not in caplog.text
