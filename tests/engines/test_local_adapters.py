"""LoRA on the embedded engine, against PEFT itself on tiny random models."""

import asyncio
import json
import shutil

import aiohttp
import click
import peft
import pytest
import torch
from safetensors.torch import load_file, save_file

from gateway_service.cli import engine as engine_command
from gateway_service.cli import serve as serve_command
from gateway_service.errors import StartupError, UnknownAdapter
from gateway_service.local_engine import scheduler
from gateway_service.local_engine.engine import Engine
from tests.engines.support import sample
from tests.engines.test_local_engine import ENDLESS, PROMPT, logits_of, picked, serving, status_of, tiny


def adapted(folder, seed, kind="llama", **options):
    """Saves the base model in `folder`, and the adapter in a folder named `seed` within it."""
    base = tiny(folder, kind)
    torch.manual_seed(seed)
    config = {"r": 4, "lora_alpha": 8, "target_modules": "all-linear", "init_lora_weights": False}
    network = peft.get_peft_model(base, peft.LoraConfig(**config | options)).eval()
    network.save_pretrained(folder / str(seed))
    return network


def logprobs_by(network, reply):
    return picked(logits_of(network, PROMPT, reply.ids).index_fill(1, torch.tensor(2), -torch.inf), reply.ids)


async def load(engine, name, folder):
    return await engine.admin("/load_lora_adapter", lora_name=name, lora_path=str(folder))


async def test_adapters_and_the_base_share_passes_and_no_prefix(tmp_path, monkeypatch):
    monkeypatch.setattr(scheduler, "PROMPT_TOKENS_A_STEP", 25)
    uneven = {"rank_pattern": {"v_proj": 2}, "alpha_pattern": {"1.self_attn.q_proj": 3}, "use_rslora": True}
    networks = {
        None: tiny(tmp_path),
        "all": adapted(tmp_path, 1),
        "some": adapted(tmp_path, 2, target_modules=["q_proj", "v_proj"], **uneven),
    }
    async with serving(tmp_path) as (engine, pool):
        await load(engine, "all", tmp_path / "1")
        await load(engine, "some", tmp_path / "2")
        listed = (await engine.call("GET", "/v1/models"))["data"]
        assert [model["id"] for model in listed] == [str(tmp_path), "all", "some"]
        for cached in (0, len(PROMPT) - 1):
            asked = (sample(pool, PROMPT, adapter=name, max_tokens=12, **ENDLESS) for name in networks)
            for name, reply in zip(networks, await asyncio.gather(*asked), strict=True):
                assert reply.finish.cached_tokens == cached
                matches = [key for key in networks if reply.logprobs == logprobs_by(networks[key], reply)]
                assert matches == [name]


async def test_new_weights_under_an_old_name_and_folder_count_from_their_load(tmp_path):
    old, new = adapted(tmp_path, 1), adapted(tmp_path, 2)
    async with serving(tmp_path) as (engine, pool):
        await load(engine, "lora", tmp_path / "1")
        shutil.copytree(tmp_path / "2", tmp_path / "1", dirs_exist_ok=True)
        running = asyncio.create_task(sample(pool, PROMPT, adapter="lora", max_tokens=100, **ENDLESS))
        await engine.running(1)
        await engine.admin("/unload_lora_adapter", lora_name="lora")
        before = await running
        for stream in (False, True):
            with pytest.raises(UnknownAdapter, match="lora"):
                await sample(pool, adapter="lora", stream=stream)
        await load(engine, "lora", tmp_path / "1")
        await engine.admin("/update_weights_from_disk", model_path=str(tmp_path))
        await sample(pool, PROMPT, max_tokens=1)
        after = await sample(pool, PROMPT, adapter="lora", max_tokens=5, **ENDLESS)
    assert (len(before.ids), before.logprobs) == (100, logprobs_by(old, before))
    assert (after.finish.cached_tokens, after.logprobs) == (0, logprobs_by(new, after))


@pytest.mark.parametrize("mode", ["abort", "in_place"])
async def test_an_adapter_that_is_replaced_in_a_pause_counts_from_the_next_token(tmp_path, mode):
    adapted(tmp_path, 1)
    new = adapted(tmp_path, 2)
    async with serving(tmp_path) as (engine, pool):
        await load(engine, "lora", tmp_path / "1")
        running = asyncio.create_task(sample(pool, PROMPT, adapter="lora", max_tokens=150, **ENDLESS))
        await engine.running(1)
        await engine.admin("/pause_generation", mode=mode)
        await engine.admin("/unload_lora_adapter", lora_name="lora")
        await load(engine, "lora", tmp_path / "2")
        version = await engine.label()
        await engine.admin("/continue_generation")
        reply = await running
    last = reply.finish.weight_versions[-1]
    assert (last.version, last.end) == (version, 150)
    assert reply.logprobs[last.start :] == pytest.approx(
        logprobs_by(new, reply).expected[last.start :], abs=1e-3
    )


@pytest.mark.filterwarnings("ignore::UserWarning")
@pytest.mark.parametrize(
    ("options", "cause"),
    [
        ({"use_dora": True}, "use_dora"),
        ({"init_lora_weights": "pissa"}, "init_lora_weights"),
        ({"modules_to_save": ["norm"]}, "norm.weight"),
        ({"target_modules": ["embed_tokens"]}, "embed_tokens"),
        ({"target_modules": ["lm_head"]}, "lm_head"),
    ],
)
def test_what_is_more_than_plain_lora_is_refused_by_name(tmp_path, options, cause):
    adapted(tmp_path, 1, **options)
    with pytest.raises(StartupError, match=f"^.*'mine'.*{cause}.*$"):
        Engine(str(tmp_path), None, {"mine": str(tmp_path / "1")})


async def test_a_bad_load_gets_400_and_changes_nothing(tmp_path):
    network = adapted(tmp_path, 1)
    tiny(tmp_path / "wider", hidden_size=64)
    weights = load_file(tmp_path / "1/adapter_model.safetensors")
    first = min(weights)
    damaged = {
        "NaN": weights | {first: weights[first] * torch.nan},
        "lacks a lora_A": {name: tensor for name, tensor in weights.items() if name != first},
        "does not fit": weights | {first: weights[first][:, :5].contiguous()},
        "no weights": {},
    }
    async with serving(tmp_path) as (engine, pool):

        async def refusal(path, **body):
            async with aiohttp.request("POST", engine.url + path, json=body) as response:
                assert response.status == 400
                return json.dumps(await response.json())

        await load(engine, "lora", tmp_path / "1")
        bad = {"lora_name": "bad", "lora_path": str(tmp_path / "bad")}
        assert "adapter_config.json" in await refusal("/load_lora_adapter", **bad)
        shutil.copytree(tmp_path / "1", tmp_path / "bad")
        for cause, tensors in damaged.items():
            save_file(tensors, tmp_path / "bad/adapter_model.safetensors")
            assert cause in await refusal("/load_lora_adapter", **bad)
        assert "already loaded" in await refusal("/load_lora_adapter", **bad | {"lora_name": "lora"})
        assert "not loaded" in await refusal("/unload_lora_adapter", lora_name="bad")
        assert "does not fit" in await refusal(
            "/update_weights_from_disk", model_path=str(tmp_path / "wider")
        )
        reply = await sample(pool, PROMPT, adapter="lora", max_tokens=3, **ENDLESS)
    assert reply.logprobs == logprobs_by(network, reply)


async def test_only_an_admin_changes_adapters(tmp_path):
    tiny(tmp_path)
    async with serving(tmp_path, "user", "admin") as (engine, _):
        for path in ("/load_lora_adapter", "/unload_lora_adapter"):
            assert [await status_of(engine.url + path, key=key) for key in ("user", "admin")] == [401, 400]


@pytest.mark.parametrize("command", [engine_command.command, serve_command.command])
def test_the_flag_is_written_as_for_sglang(command):
    words = ["--lora-paths", "a=/x", "b=/y=1", "/z", "--port", "0", "--lora-paths=c=/w"]
    folders = command.make_context("", words).params["lora_paths"]
    assert folders == {"a": "/x", "b": "/y=1", "/z": "/z", "c": "/w"}
    for values, cause in ((["a="], "NAME=FOLDER"), (["a=/x", "a=/y"], "two adapters")):
        with pytest.raises(click.BadParameter, match=cause):
            command.make_context("", ["--lora-paths", *values])


def test_serve_does_not_drop_adapters_that_it_cannot_load():
    with pytest.raises(click.UsageError, match="embedded engine"):
        serve_command.command.main(["--engine", "none", "--lora-paths", "a=/x"], standalone_mode=False)
