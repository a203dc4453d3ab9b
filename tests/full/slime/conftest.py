"""One SGLang worker behind its router, and a gateway that has no engine when a test begins."""

import asyncio
from types import SimpleNamespace

import pytest

from client_sdk import GatewayClient
from client_sdk.export import push_weights
from tests.export.support import agent
from tests.full.sglang.servers import WITH_LORA, router, sglang
from tests.full.slime.checkouts import SGLANG_VERSION, needs
from tests.full.slime.trainers import ADMIN_KEY, DYNAMIC, Miles, Slime
from tools.support.processes import ServeProcess


@pytest.fixture(scope="session")
def models(tmp_path_factory):
    from tests.full.slime.policy import make_model

    old, new = (make_model(tmp_path_factory.mktemp("model"), seed) for seed in (0, 1))
    return SimpleNamespace(old=old, new=new)


@pytest.fixture(scope="session")
def servers(models):
    flags = ["--admin-api-key", ADMIN_KEY, *WITH_LORA.split()]
    with sglang(*flags, model=models.old, version=SGLANG_VERSION) as worker, router(worker) as url:
        yield SimpleNamespace(worker=worker, router=url)


@pytest.fixture(scope="session")
async def served(models):
    async with ServeProcess("--model", models.old, "--engine", "none") as gateway:
        yield gateway


@pytest.fixture(params=[pytest.param(kind, id=kind.name, marks=needs(kind.name)) for kind in (Slime, Miles)])
def kind(request):
    return request.param


@pytest.fixture
def start(kind, servers, models, served, monkeypatch, tmp_path):
    """Starts the trainer on the old weights, with a hook for `runner`."""
    push_weights(servers.worker, models.old, "0", admin_key=ADMIN_KEY)
    trainer = kind(monkeypatch, tmp_path, models.old, GatewayClient(served.url))

    def start(prompts, flags=DYNAMIC, runner=agent, router=servers.router, **options):
        trainer.configure(router, prompts, flags)
        trainer.start(kind.hook(trainer.client, runner, **options))
        return trainer

    yield start
    trainer.stop()
    asyncio.run(remove_engines(served.url))


async def remove_engines(url):
    async with GatewayClient(url) as client:
        for engine in await client.list_engines():
            await client.remove_engine(engine["url"])
