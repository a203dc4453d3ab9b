"""SGLang as it starts by default, with cumulative streams; then the same worker behind its router."""

import pytest

from gateway_service.errors import InvalidRequest
from tests.engines.contract import HELLO, EngineContract, EngineUnderTest
from tests.engines.real_model import RealModelChecks
from tests.engines.support import sample
from tests.full.install.environment import Environment, build_wheel
from tests.full.sglang.servers import router, sglang


@pytest.fixture(scope="module")
def worker():
    with sglang("--admin-api-key", "admin") as url:
        yield url


def test_the_server_extra_with_no_constraints_records_an_episode(worker, tmp_path):
    server = Environment(tmp_path)
    server.install(f"{build_wheel(tmp_path)}[server]")
    with server.serving("--engine", worker) as url:
        server.assert_records_an_episode(url)


class TestWorker(EngineContract, RealModelChecks):
    @pytest.fixture
    def engine(self, worker):
        return EngineUnderTest(worker, admin_key="admin")


class TestRouter(EngineContract, RealModelChecks):
    @pytest.fixture(scope="class")
    @staticmethod
    def engine(worker):
        with router(worker) as url:
            yield EngineUnderTest(url, admin_key="admin", worker_url=worker)

    async def test_logit_bias_is_refused_by_name(self, pool):
        with pytest.raises(InvalidRequest, match="`logit_bias`"):
            await sample(pool, HELLO, logit_bias={5: 100})
