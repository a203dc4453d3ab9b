"""A trainer's list of workers, of which some are of no use."""

import pytest

from client_sdk import GatewayClient, RolloutError
from client_sdk.export import workers as workers_module
from tests.engines.scripted_sglang import ScriptedSglang
from tools.support.processes import free_port
from tools.support.scripted_engine import ScriptedEngine


async def test_bad_workers_stop_neither_the_others_nor_their_removal(start_gateway, monkeypatch):
    monkeypatch.setattr(workers_module, "PATIENCE_SECONDS", 0.05)
    async with (
        start_gateway() as gateway,
        GatewayClient(gateway.url) as client,
        ScriptedEngine(tokenize=gateway.engine.tokenize) as one,
        ScriptedEngine(tokenize=gateway.engine.tokenize) as other,
        ScriptedSglang(flags={"allow_auto_truncate": True}) as unfit,
    ):
        workers, dead = workers_module.Workers(client), f"127.0.0.1:{free_port()}"

        async def added():
            listed = (await gateway.request("GET", "/engines")).json["engines"]
            return {worker["url"] for worker in listed} - {gateway.engine.url}

        await workers.use([one.url, dead, unfit.url])
        await workers.use([other.url, dead, unfit.url])
        assert await added() == {other.url}
        with pytest.raises(RolloutError, match="--allow-auto-truncate"):
            await workers.use([unfit.url])
        assert await added() == set()
