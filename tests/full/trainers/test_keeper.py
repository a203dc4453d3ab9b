"""`WeightKeeper`, while real SGLang is killed and comes back with the first weights."""

import asyncio

import pytest

from client_sdk import GatewayClient
from client_sdk.export import WeightKeeper
from tests.export.support import agent
from tests.full.sglang.install import NEWEST, OLDEST
from tests.full.sglang.servers import sglang
from tests.full.trainers.models import ADMIN_KEY, assert_sampled_from, random_model
from tools.support.processes import ServeProcess, free_port

API_KEY = "user"


@pytest.mark.parametrize(("version", "api_key"), [(NEWEST, None), (OLDEST, API_KEY)])
async def test_a_restarted_worker_samples_from_the_last_push(model, tmp_path, caplog, version, api_key):
    port, network = free_port(), random_model(1)
    url = f"http://127.0.0.1:{port}"
    network.save_pretrained(tmp_path)

    def worker():
        return sglang(
            "--api-key", API_KEY, "--admin-api-key", ADMIN_KEY, version=version, model=model, port=port
        )

    flags = ["--engine=none", f"--engine-api-key={API_KEY}", "--engine-restart-seconds=600"]
    async with ServeProcess("--model", model, *flags) as gateway, GatewayClient(gateway.url) as client:
        with WeightKeeper(url, admin_key=ADMIN_KEY, api_key=api_key) as keeper:
            with worker():
                await client.add_engine(url)
                keeper.push(tmp_path, "step-1")
            with worker():
                batch = await client.run_batch(
                    [{"raw_prompt": "1 0"}], agent, n=2, sampling={"max_tokens": 4}, weight_version="step-1"
                )
                # SGLang would by now have closed a connection that was left idle.
                await asyncio.sleep(7)

    assert batch.groups[0].weight_versions == ["step-1"]
    rows = [episode.main for episode in batch.episodes]
    tokens = [(row.prompt_ids + row.response_ids, row.response_mask, row.response_logprobs) for row in rows]
    assert_sampled_from(network, tokens, temperature=1, and_not=[random_model(0)])
    assert caplog.text.count("were pushed again") == 1
    assert ("see that api_key is that key" in caplog.text) == (api_key is None)
