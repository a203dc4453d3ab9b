"""What only miles has: adapters, a router of its own, and engines for evaluation."""

import asyncio
import socket
import sys
import threading
from argparse import Namespace
from itertools import count
from types import SimpleNamespace

import pytest

from client_sdk.export import push_weights
from tests.engines.adapter import make_adapter
from tests.full.slime.checkouts import needs
from tests.full.slime.policy import assert_sampled_from, rows_of
from tests.full.slime.trainers import ADMIN_KEY, DYNAMIC, Miles, write_prompts

pytestmark = needs("miles")

LORA = f"{DYNAMIC} --lora-rank 8 --target-modules q_proj"
MULTI_LORA = (
    f"{LORA} --multi-lora-n-adapters 2 --multi-lora-max-coalesce-wait-s 300 --multi-lora-max-empty-wait-s 300"
)


@pytest.fixture
def kind():
    return Miles


@pytest.fixture
def load(servers, models, tmp_path):
    """Pushes a new adapter under a name, and gives the model that has it merged."""
    seeds = count()

    def load(name):
        seed = next(seeds)
        adapter = make_adapter(models.old, tmp_path / str(seed), seed)
        push_weights(servers.worker, adapter.folder, str(seed), adapter=name, admin_key=ADMIN_KEY)
        return adapter.merged

    return load


def test_a_lora_run_samples_from_its_adapter(start, load, models):
    trainer = start(["1 0 2"], LORA)
    name = trainer.module("utils.lora").LORA_ADAPTER_NAME
    first = load(name)
    assert_sampled_from(first, rows_of(trainer.step(0)), and_not=models.old)
    second = load(name)
    assert_sampled_from(second, rows_of(trainer.step(1)), and_not=first)


def register(trainer, prompts):
    """Gives miles' own registry an adapter for each prompt, in place of the Ray actor that would hold it."""
    backend = trainer.module("ray.multi_lora.backend").MultiLoRABackend(trainer.args, "")
    for name, prompt in prompts.items():
        config = trainer.module("utils.adapter_config").AdapterRunConfig(
            data=str(write_prompts(trainer.folder / f"{name}.jsonl", [prompt])),
            alpha=16,
            rollout_batch_size=2,
            n_samples_per_prompt=2,
            save=trainer.folder / name,
            rm_type="math",
        )
        asyncio.run(backend.register(name, config))
    backend.registry.record_weight_update(list(prompts))

    class Answer(dict):
        def __await__(self):
            return asyncio.sleep(0, self).__await__()

    def remote(name):
        return SimpleNamespace(remote=lambda *values: Answer(getattr(backend.registry, name)(*values) or {}))

    actor = SimpleNamespace(
        **{name: remote(name) for name in ("snapshot", "resolve_num_step", "record_batch_adapters")}
    )
    sys.modules["ray"].get_actor = lambda *_, **__: actor
    trainer.module("ray.multi_lora.controller").get_multi_lora_controller.cache_clear()


def test_each_slot_samples_from_its_own_adapter_and_has_its_own_baselines(start, load):
    trainer = start([], f"{MULTI_LORA} --global-batch-size 8")
    first, second = (load(trainer.module("utils.multi_lora").slot_lora_name(slot)) for slot in (0, 1))
    # An adapter's groups have 2 episodes, whatever the flag says, so none is the third repeat.
    register(trainer, {"a": "fork 0 fail", "b": "10 14 fail"})
    rows = rows_of(trainer.step())
    assert [row["adapter_slots"] for row in rows] == [0] * 4 + [1] * 4
    assert {row["sample_indices"] for row in rows[:4]} & {row["sample_indices"] for row in rows[4:]}
    assert [row["rewards"] for row in rows] == [0.5, -0.5] * 2 + [-2, 2] * 2
    assert_sampled_from(first, rows[:4], and_not=second)
    assert_sampled_from(second, rows[4:], and_not=first)


def test_a_wrong_setting_ends_a_run_with_several_adapters(start):
    trainer = start([], f"{MULTI_LORA} --rollout-top-p 0.9")
    register(trainer, {"a": "1"})
    with pytest.raises(RuntimeError, match="producer thread died") as raised:
        trainer.step()
    assert "top_p=0.9" in str(raised.value.__cause__)


def test_evaluation_behind_a_second_router_ends_the_run(start, tmp_path):
    held_out = write_prompts(tmp_path / "held-out.jsonl", ["1"])
    trainer = start(["1"], f"{DYNAMIC} --eval-prompt-data held {held_out}")
    trainer.step()
    args = trainer.module("rollout.checkpoint_eval").retarget_args(trainer.args, "127.0.0.1", 1, 1, 1)
    state = trainer.module("rollout.inference_rollout.inference_rollout_common").GenerateState(args)
    with pytest.raises(BaseException, match="two routers"):
        trainer.evaluate(generate_state=state)
    assert len(trainer.run(trainer.client.list_engines())) == 1


@pytest.fixture
def own_router(start, servers):
    import uvicorn
    from miles.router.router import MilesRouter

    args = Namespace(
        miles_router_max_connections=64,
        rollout_health_check_interval=30,
        miles_router_health_check_failure_threshold=3,
    )
    router = MilesRouter(args)
    router.worker_request_counts[servers.worker] = 0
    with socket.create_server(("127.0.0.1", 0)) as listener:
        server = uvicorn.Server(uvicorn.Config(router.app, log_config=None, timeout_graceful_shutdown=1))
        thread = threading.Thread(target=server.run, args=([listener],))
        thread.start()
        yield f"http://127.0.0.1:{listener.getsockname()[1]}"
        server.should_exit = True
        thread.join()


def test_its_own_router_serves_a_step_after_a_push(start, own_router, servers, models):
    trainer = start(["fork 0 2"], f"{DYNAMIC} --use-miles-router", router=own_router)
    assert_sampled_from(models.old, rows_of(trainer.step(0)), and_not=models.new)
    push_weights(servers.worker, models.new, "1", admin_key=ADMIN_KEY)
    assert_sampled_from(models.new, rows_of(trainer.step(1)), and_not=models.old)
