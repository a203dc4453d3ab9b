"""Pushes to real SGLang while replies are under way, as in asynchronous training."""

import asyncio
from contextlib import aclosing
from importlib.util import find_spec
from itertools import repeat

import pytest

from client_sdk import GatewayClient
from tests.export.support import agent
from tests.full.trainers.models import adapted_model, assert_sampled_from, random_model


def tokens_of(version, row):
    mask = [0] * len(row.response_ids)
    for span in (span for turn in row.turns for span in turn.weight_versions if span.version == version):
        mask[span.start : span.end] = [1] * (span.end - span.start)
    return row.prompt_ids + row.response_ids, mask, row.response_logprobs


@pytest.mark.parametrize(("make", "adapter"), [(random_model, None), (adapted_model, "policy")])
async def test_each_token_comes_from_the_weights_that_label_it(
    sglang_gateway, sglang_url, push, make, adapter
):
    if adapter and find_spec("verl"):
        pytest.skip("verl's SGLang never unloads an adapter once a queued request for it was aborted.")
    networks = {str(seed): make(seed) for seed in (1, 2, 3)}
    episodes, finished = [], asyncio.Event()

    async def sample(gateway):
        options = {"concurrency": 3, "adapter": adapter, "sampling": {"max_tokens": 30}}
        async with aclosing(gateway.stream_groups(repeat({"raw_prompt": "1"}), agent, **options)) as groups:
            async for group in groups:
                episodes.extend(group.episodes)
                finished.set()

    async def sampled_from(version):
        while not any(version in episode.weight_versions for episode in episodes):
            await finished.wait()
            finished.clear()

    async with GatewayClient(sglang_gateway) as gateway, asyncio.timeout(600), asyncio.TaskGroup() as tasks:
        await gateway.add_engine(sglang_url)
        for version, network in networks.items():
            await asyncio.to_thread(push, network, version, adapter)
            if version == "1":
                sampling = tasks.create_task(sample(gateway))
            await sampled_from(version)
        sampling.cancel()

    assert [episode.error for episode in episodes if episode.status != "ok"] == []
    assert any(len(episode.weight_versions) > 1 for episode in episodes)
    for version, network in networks.items():
        rows = [tokens_of(version, each.main) for each in episodes if version in each.weight_versions]
        assert_sampled_from(network, rows, temperature=1, and_not=[random_model(0)])
