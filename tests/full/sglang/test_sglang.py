"""SGLang with cumulative streams, its default, and with LoRA; then the same worker behind its router."""

import os

import pytest

from gateway_service.engines.sglang.api import SGLangOutput
from gateway_service.errors import InvalidRequest
from tests.engines.adapter import assert_refuses_the_adapter, assert_samples_the_adapter
from tests.engines.contract import HELLO, INTERVAL, STORY, STORY_OPENING, EngineContract, EngineUnderTest
from tests.engines.real_model import RealModelChecks
from tests.engines.support import sample
from tests.full.install.environment import Environment, build_wheel
from tests.full.sglang.install import NEWEST, OLDEST
from tests.full.sglang.servers import WITH_LORA, router, sglang

VERSIONS = os.environ.get("SGLANG_VERSIONS", "").split() or [NEWEST, OLDEST]


@pytest.fixture(scope="module", params=VERSIONS)
def version(request):
    return request.param


@pytest.fixture(scope="module")
def worker(version, adapter):
    flags = ["--admin-api-key", "admin", *WITH_LORA.split(), "--lora-paths", f"policy={adapter.folder}"]
    with sglang(*flags, version=version) as url:
        yield url


def test_the_server_extra_with_no_constraints_records_an_episode(worker, tmp_path):
    server = Environment(tmp_path)
    server.install(f"{build_wheel(tmp_path)}[server]")
    with server.serving("--engine", worker) as url:
        server.assert_records_an_episode(url)


class SglangChecks(EngineContract, RealModelChecks):
    async def test_an_adapter_is_sampled_from(self, gateway, adapter):
        await assert_samples_the_adapter(gateway, "policy", adapter)

    async def test_an_unknown_adapter_is_refused(self, gateway):
        await assert_refuses_the_adapter(gateway, "never-loaded")

    async def test_a_stream_is_gathered_and_loses_nothing(self, engine, pool, version, monkeypatch):
        read, events = SGLangOutput.read, []
        monkeypatch.setattr(SGLangOutput, "read", lambda self, event: events.append(read(self, event)))
        reply = await sample(pool, STORY, temperature=0, max_tokens=70, stream=True, stream_interval=INTERVAL)
        if version == NEWEST and not engine.worker_url:
            assert len(events) == 3
        else:
            # The router drops the interval.
            assert len(events) > 35
        assert (len(reply.ids), reply.ids[:12]) == (70, STORY_OPENING)
        assert reply.logprobs == pytest.approx(await pool.score(STORY + reply.ids, len(STORY)), abs=1e-3)

    async def test_a_json_schema_is_enforced(self, gateway, version):
        if version != NEWEST:
            pytest.skip("This version applies grammars only on a GPU, and exits on a CPU.")
        await super().test_a_json_schema_is_enforced(gateway)


class TestWorker(SglangChecks):
    @pytest.fixture
    def engine(self, worker, version):
        return EngineUnderTest(worker, admin_key="admin", has_version_spans=version == NEWEST)


class TestRouter(SglangChecks):
    @pytest.fixture(scope="class")
    @staticmethod
    def engine(worker, version):
        with router(worker) as url:
            has_spans = version == NEWEST
            yield EngineUnderTest(url, admin_key="admin", worker_url=worker, has_version_spans=has_spans)

    async def test_logit_bias_is_refused_by_name(self, pool):
        with pytest.raises(InvalidRequest, match="`logit_bias`"):
            await sample(pool, HELLO, logit_bias={5: 100})
