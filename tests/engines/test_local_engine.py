"""The embedded engine on tiny random models, against plain transformers."""

import asyncio
import subprocess
import sys
from contextlib import asynccontextmanager

import aiohttp
import psutil
import pytest
import torch
import transformers
from tokenizers import Tokenizer, models

from gateway_service.engines.pool import EnginePool
from gateway_service.errors import InvalidRequest, StartupError, Unavailable
from gateway_service.local_engine import scheduler
from gateway_service.local_engine.app import create_app
from gateway_service.local_engine.engine import Engine
from gateway_service.local_engine.process import embedded_engine
from gateway_service.runtime.serving import listen, serve, url_of
from tests.engines.contract import EngineUnderTest
from tests.engines.support import sample, spans, until

VOCABULARY = 64
SMALL = {"vocab_size": VOCABULARY, "hidden_size": 32, "intermediate_size": 32, "num_hidden_layers": 2}
SMALL |= {"num_attention_heads": 4, "num_key_value_heads": 2, "head_dim": 8, "max_position_embeddings": 512}
SMALL |= {"initializer_range": 0.3, "pad_token_id": 0, "bos_token_id": 1, "eos_token_id": 2}
ENDLESS = {"logit_bias": {2: -100}}
PROMPT = list(range(3, 43))


@pytest.fixture(scope="module", autouse=True)
def one_thread():
    torch.set_num_threads(1)


def tiny(folder, kind="llama", seed=0, **options):
    torch.manual_seed(seed)
    config = transformers.AutoConfig.for_model(kind, **SMALL | options)
    network = transformers.AutoModelForCausalLM.from_config(config).eval()
    network.save_pretrained(folder)
    words = Tokenizer(models.BPE({chr(48 + token): token for token in range(VOCABULARY)}, []))
    transformers.PreTrainedTokenizerFast(tokenizer_object=words).save_pretrained(folder)
    return network


@torch.inference_mode()
def logits_of(network, prompt, output):
    return network(torch.tensor([prompt + output])).logits[0, len(prompt) - 1 : -1].clone()


def picked(logits, ids):
    return pytest.approx(logits.log_softmax(-1)[range(len(ids)), ids].tolist(), abs=1e-3)


@asynccontextmanager
async def serving(folder, api_key=None, admin_key=None, local=True):
    engine, listener, stop = Engine(str(folder), None), listen("127.0.0.1", 0), asyncio.Event()
    app, url = create_app(engine, api_key=api_key, admin_key=admin_key, local=local), url_of(listener)
    stepping = asyncio.create_task(engine.scheduler.run())
    server = asyncio.create_task(serve(app, listener, stop, drain_seconds=5))
    try:
        async with EnginePool([url], api_key=api_key) as pool:
            yield EngineUnderTest(url), pool
    finally:
        stop.set()
        stepping.cancel()
        await server


async def status_of(url, body=None, key=None):
    headers = {"Authorization": f"Bearer {key}"} if key else {}
    async with aiohttp.request("POST", url, json=body or {}, headers=headers) as response:
        return response.status


@pytest.mark.parametrize(
    ("kind", "options"), [("llama", {}), ("qwen3", {}), ("mistral", {"sliding_window": 6})]
)
async def test_requests_that_share_passes_and_prefixes_get_their_own_logprobs(
    tmp_path, monkeypatch, kind, options
):
    monkeypatch.setattr(scheduler, "PROMPT_TOKENS_A_STEP", 25)
    network = tiny(tmp_path, kind, **options)
    prompts = [PROMPT, PROMPT, PROMPT[:30] + [9] * 40, [7], PROMPT[:20]]
    async with serving(tmp_path) as (_, pool):
        replies = await asyncio.gather(
            *(sample(pool, prompt, max_tokens=70, **ENDLESS) for prompt in prompts)
        )
        prompts.append(PROMPT + replies[0].ids)
        replies.append(await sample(pool, prompts[-1], max_tokens=3, **ENDLESS))
        scores = await pool.score(prompts[2], 5)
    for prompt, reply in zip(prompts, replies, strict=True):
        logits = logits_of(network, prompt, reply.ids).index_fill(1, torch.tensor(2), -torch.inf)
        assert reply.logprobs == picked(logits, reply.ids)
    assert (
        max(reply.finish.cached_tokens for reply in replies[:2]) >= len(PROMPT) - scheduler.WORTH_WAITING_FOR
    )
    assert replies[-1].finish.cached_tokens == len(prompts[-1]) - 1
    assert scores == picked(logits_of(network, prompts[2][:5], prompts[2][5:]), prompts[2][5:])


async def test_logprobs_come_after_penalties_and_temperature_and_before_cuts(tmp_path):
    network = tiny(tmp_path)
    penalties = {"frequency_penalty": 0.3, "presence_penalty": 0.2, "repetition_penalty": 1.2}
    async with serving(tmp_path) as (_, pool):
        reply = await sample(pool, PROMPT, max_tokens=30, temperature=0.7, top_k=3, **penalties, **ENDLESS)
    logits = logits_of(network, PROMPT, reply.ids).clone()
    for step, row in enumerate(logits):
        for token in set(reply.ids[:step]):
            row[token] -= 0.2 + 0.3 * reply.ids[:step].count(token)
            row[token] *= 1.2 if row[token] < 0 else 1 / 1.2
        row[2] -= 100
        assert reply.ids[step] in row.topk(3).indices
    assert reply.logprobs == picked(logits / 0.7, reply.ids)


@pytest.mark.parametrize(
    ("cut", "kept"), [({}, 3), ({"top_k": 2}, 2), ({"top_p": 0.7}, 2), ({"min_p": 0.5}, 2)]
)
async def test_tokens_are_drawn_in_proportion_from_what_the_cuts_keep(tmp_path, cut, kept):
    tiny(tmp_path, initializer_range=1e-6)
    chances = torch.tensor([0.5, 0.3, 0.2])
    bias = dict(enumerate((chances.log() + 50).tolist(), 5))
    async with serving(tmp_path) as (_, pool):
        asked = (sample(pool, logit_bias=bias, seed=seed, max_tokens=15, **cut) for seed in (0, *range(30)))
        again, *replies = await asyncio.gather(*asked)
    assert again.ids == replies[0].ids != replies[1].ids
    counts = torch.tensor([reply.ids for reply in replies]).flatten().bincount()[5:]
    assert (counts / counts.sum()).tolist() == pytest.approx(
        (chances / chances[:kept].sum())[:kept].tolist(), abs=0.07
    )


async def test_new_weights_count_from_the_next_token_and_bad_ones_change_nothing(tmp_path):
    tiny(tmp_path / "old")
    tiny(tmp_path / "other", vocab_size=70)
    new = tiny(tmp_path / "new", seed=1)
    async with serving(tmp_path / "old") as (engine, pool):
        for name in ("other", "missing"):
            body = {"model_path": str(tmp_path / name), "weight_version": "bad"}
            assert await status_of(f"{engine.url}/update_weights_from_disk", body) == 400
        request = asyncio.create_task(sample(pool, PROMPT, max_tokens=300, **ENDLESS))
        await engine.running(1)
        await engine.admin(
            "/update_weights_from_disk", model_path=str(tmp_path / "new"), weight_version="new"
        )
        reply = await request
    (first, _, seam), (second, _, end) = spans(reply)
    assert (first, second, end) == ("default", "new", 300)
    logits = logits_of(new, PROMPT, reply.ids).index_fill(1, torch.tensor(2), -torch.inf)
    assert reply.logprobs[seam:] == picked(logits[seam:], reply.ids[seam:])


async def test_weights_that_give_nan_fail_the_request_and_not_the_engine(tmp_path):
    broken = tiny(tmp_path / "broken")
    broken.lm_head.weight.data[5] = torch.nan
    broken.save_pretrained(tmp_path / "broken")
    with pytest.raises(StartupError, match="NaN"):
        Engine(str(tmp_path / "broken"), None)
    broken = tiny(tmp_path / "broken")
    broken.model.embed_tokens.weight.data[50] = torch.nan
    broken.save_pretrained(tmp_path / "broken")
    async with serving(tmp_path / "broken") as (_, pool):
        with pytest.raises(Unavailable):
            await sample(pool, [50])
        assert len((await sample(pool, max_tokens=1)).ids) == 1


async def test_bad_requests_get_400_and_the_engine_goes_on(tmp_path):
    tiny(tmp_path)
    samplings = [{"max_tokens": 3}, {"top_p": 0}, {"logit_bias": {"64": 1}}, {"json_schema": "{"}]
    bodies = [{"input_ids": ids} for ids in ([], [-1], [VOCABULARY], "text", [2**70])]
    bodies += [{"input_ids": [5], "sampling_params": sampling} for sampling in samplings]
    async with serving(tmp_path) as (engine, pool):
        assert [await status_of(f"{engine.url}/generate", body) for body in bodies] == [400] * len(bodies)
        with pytest.raises(InvalidRequest, match="vocabulary"):
            await sample(pool, [VOCABULARY], stream=True)
        assert len((await sample(pool, max_tokens=1)).ids) == 1


async def test_keys_guard_their_routes(tmp_path):
    tiny(tmp_path)
    async with serving(tmp_path, "user", "admin") as (engine, _):
        for path, right in (("/model_info", "user"), ("/flush_cache", "admin")):
            statuses = {key: await status_of(engine.url + path, key=key) for key in (None, "user", "admin")}
            assert statuses == {None: 401, "user": 401, "admin": 401} | {right: 200}
    async with serving(tmp_path, local=False) as (engine, _):
        assert await status_of(f"{engine.url}/flush_cache") == 403


def test_start_up_faults_are_one_line(tmp_path):
    tiny(tmp_path / "llama")
    tiny(tmp_path / "capped", "gemma2")
    for name, length, cause in (
        ("missing", None, "Cannot load the model"),
        ("capped", None, "Use SGLang"),
        ("llama", 513, "above the 512 tokens"),
    ):
        with pytest.raises(StartupError, match=f"^.*{cause}.*$"):
            Engine(str(tmp_path / name), length)


def test_the_childs_reason_for_not_starting_is_passed_on():
    with (
        pytest.raises(StartupError, match=r"^Invalid value for '--context-length'"),
        embedded_engine(context_length=1),
    ):
        pass


async def test_the_child_ends_when_its_parent_is_killed(tmp_path):
    tiny(tmp_path)
    code = f"from {embedded_engine.__module__} import *\nwith embedded_engine(sys.argv[1]): os.read(0, 1)"
    with subprocess.Popen([sys.executable, "-c", code, tmp_path], stdin=subprocess.PIPE) as parent:
        await until(psutil.Process(parent.pid).children)
        [child] = psutil.Process(parent.pid).children()
        parent.kill()
    await until(lambda: not child.is_running() or child.status() == psutil.STATUS_ZOMBIE)
