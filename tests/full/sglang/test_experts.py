"""What real SGLang records for three turns with a fork, against what transformers works out from the rows."""

from contextlib import asynccontextmanager
from functools import cache

import numpy as np
import pytest
import torch
import transformers

from client_sdk import GatewayClient
from gateway_service.local_engine.checkpoint import checkpoint_folder
from gateway_service.local_engine.process import embedded_engine
from tests.engines.real_model import reply_to
from tests.full.granite.test_granite import GRANITE
from tests.full.sglang.servers import router, sglang
from tests.full.sglang.tiny_moe import build_tiny_moe
from tools.support.gateway import assistant, system, user

FLAG = "--enable-return-routed-experts"
AS_ADMIN = {"Authorization": "Bearer admin"}


@pytest.fixture(scope="module", params=["tiny", "granite"])
def folder(request, tmp_path_factory):
    if request.param == "granite":
        return checkpoint_folder(GRANITE)
    return build_tiny_moe(tmp_path_factory.mktemp("mixture"))


@pytest.fixture(scope="module")
def worker(folder):
    with sglang(FLAG, "--admin-api-key", "admin", model=folder) as url:
        yield url


@pytest.fixture
def serving(start_gateway, folder, redis_url):
    @asynccontextmanager
    async def serving(url):
        async with start_gateway(folder=folder, engines=(url,), redis=redis_url) as gateway:
            yield gateway

    return serving


@pytest.fixture
async def gateway(serving, worker):
    async with serving(worker) as gateway:
        yield gateway


@cache
def load(folder):
    return transformers.AutoModelForCausalLM.from_pretrained(folder, dtype=torch.float32).eval()


@torch.no_grad()
def forward(folder, row):
    """The logits of each response token, and the routers' choices for each token but the last, in order."""
    model, ids = load(folder), row.prompt_ids + row.response_ids
    output = model(torch.tensor([ids[:-1]]), output_router_logits=True)
    chosen = torch.stack(output.router_logits, dim=1).topk(model.config.num_experts_per_tok).indices
    return output.logits[0, len(row.prompt_ids) - 1 :], np.sort(chosen.numpy())


async def three_turns_and_a_fork(gateway, record, sampling, *, stream):
    session = await gateway.session(record=record, sampling=sampling | {"max_tokens": 8})
    history = [system("Be brief.")]
    for question in ("Name a colour.", "And in Chinese (中文)?", "Why?"):
        history.append(user(question))
        history.append(assistant(await reply_to(session, history, stream=stream)))
    await reply_to(session, [*history[:3], user("Name another.")], stream=stream)
    async with GatewayClient(gateway.url) as client:
        rows = await client.finalize(session.session_id)
    assert sorted(row.num_turns for row in rows) == [2, 3]
    return rows


def assert_experts_are_the_routers(folder, row):
    _, expected = forward(folder, row)
    assert row.routed_experts.dtype == np.uint8
    assert np.array_equal(np.sort(row.routed_experts), expected)
    assert not np.array_equal(expected[1:], expected[:-1]), "a shift by one token would not show"
    print(f"The experts are equal, in the shape {expected.shape}")


@pytest.mark.parametrize("stream", [False, True])
async def test_the_experts_are_those_of_transformers_router(gateway, folder, stream):
    for row in await three_turns_and_a_fork(gateway, ["routed_experts"], {}, stream=stream):
        assert_experts_are_the_routers(folder, row)


def kept_by_top_k_and_top_p(logits, top_k, top_p):
    """This sampler of SGLang's takes top-p over the whole vocabulary, and not over the top k."""
    by_k = transformers.TopKLogitsWarper(top_k)(None, logits)
    by_p = transformers.TopPLogitsWarper(top_p)(None, logits)
    return torch.minimum(by_k, by_p)


@pytest.mark.parametrize(
    ("sampling", "stream"),
    [
        ({"temperature": 0.7, "top_k": 1024, "top_p": 0.8}, True),
        ({"temperature": 1.3, "top_k": 6, "top_p": 1.0}, False),
        ({"temperature": 0}, False),
    ],
    ids=["top-p", "top-k", "greedy"],
)
async def test_the_masks_are_transformers_sets(gateway, folder, sampling, stream):
    sizes = set()
    for row in await three_turns_and_a_fork(gateway, ["sampling_mask"], sampling, stream=stream):
        logits = forward(folder, row)[0] / (sampling["temperature"] or 1)
        kept = kept_by_top_k_and_top_p(logits, sampling.get("top_k", 1), sampling.get("top_p", 1.0))
        for at, (token, trained) in enumerate(zip(row.response_ids, row.response_mask, strict=True)):
            mask = sorted(row.sampling_mask[at])
            assert mask == (kept[at].isfinite().nonzero()[:, 0].tolist() if trained else [])
            if trained:
                sizes.add(len(mask))
                assert abs(row.response_logprobs[at] - kept[at].log_softmax(0)[token]) < 1e-3
    print(f"The sets have from {min(sizes)} to {max(sizes)} ids")
    assert len(sizes) > 1 if sampling.get("top_p", 1) < 1 else sizes == {sampling.get("top_k", 1)}


@pytest.mark.parametrize("pauses", [["abort"], ["retract", "abort"]], ids=["running", "retracted"])
async def test_a_reply_that_is_aborted_goes_on_with_its_experts(gateway, worker, folder, pauses):
    """A request that waits in the queue has no experts left to send with its abort."""
    never_ends = {load(folder).config.eos_token_id: -100}
    sampling = {"max_tokens": 48, "top_k": 8, "logit_bias": never_ends}
    session = await gateway.session(record=["routed_experts", "sampling_mask"], sampling=sampling)

    async def post(path, **body):
        async with gateway.http.post(worker + path, json=body, headers=AS_ADMIN) as response:
            assert response.status == 200

    stream = await session.openai.chat.completions.create(model="m", messages=[user("Hi.")], stream=True)
    async for chunk in stream:
        if pauses and chunk.choices and chunk.choices[0].delta.content:
            for mode in pauses:
                await post("/pause_generation", mode=mode)
            await post("/continue_generation")
            lost, pauses = "retract" in pauses, []
    [row] = await session.rows()
    assert await gateway.metric("gateway_resumed_tokens_total") > 0
    assert ("experts_recomputed" in row.turns[0].notes) == lost
    assert_experts_are_the_routers(folder, row)
    assert all(token in mask for token, mask in zip(row.response_ids, row.sampling_mask, strict=True))


async def test_sglangs_router_is_refused_at_creation(serving, worker):
    with router(worker) as url:
        async with serving(url) as gateway:
            for name in ("routed_experts", "sampling_mask"):
                response = await gateway.request(
                    "POST", "/sessions", {"record": [name], "sampling": {"top_k": 5}}
                )
                assert response.status == 400 and "router" in response.error["message"]
                print(response.error["message"])


async def test_the_embedded_engine_is_refused_at_creation(serving, folder):
    with embedded_engine(str(folder), context_length=256) as url:
        async with serving(url) as gateway:
            for name, flag in (("routed_experts", FLAG), ("sampling_mask", "--sampling-mask-max-tokens")):
                options = {"record": [name], "sampling": {"top_k": 5}}
                response = await gateway.request("POST", "/sessions", options)
                assert response.status == 400 and flag in response.error["message"]
