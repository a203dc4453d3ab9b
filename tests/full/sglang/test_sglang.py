"""SGLang with cumulative streams, its default, and with LoRA; then the same worker behind its router."""

import os
from contextlib import aclosing

import pytest

from gateway_service.errors import InvalidRequest
from tests.engines.adapter import assert_refuses_the_adapter, assert_samples_the_adapter
from tests.engines.contract import HELLO, STORY, STORY_OPENING, EngineContract, EngineUnderTest
from tests.engines.real_model import RealModelChecks
from tests.engines.support import generation, join, sample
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

    async def test_a_json_schema_is_enforced(self, gateway, version):
        if version != NEWEST:
            pytest.skip("This version applies grammars only on a GPU, and exits on a CPU.")
        await super().test_a_json_schema_is_enforced(gateway)


class TestWorker(SglangChecks):
    @pytest.fixture
    def engine(self, worker, version):
        return EngineUnderTest(worker, admin_key="admin", has_version_spans=version == NEWEST)

    async def test_a_stream_interval_makes_fewer_events_and_loses_nothing(self, pool):
        asked = generation(STORY, temperature=0, max_tokens=12, stream=True, stream_interval=5)
        async with aclosing(pool.generate(asked)) as stream:
            chunks = [chunk async for chunk in stream]
        assert 1 < len(chunks) <= 4
        reply, scores = join(chunks), await pool.score(STORY + STORY_OPENING, len(STORY))
        assert (reply.ids, reply.logprobs) == (STORY_OPENING, pytest.approx(scores, abs=1e-3))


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
