import psutil
import pytest

from client_sdk import GatewayClient
from client_sdk.runners.harbor import HarborRunner
from tests.full.harbor.sandbox import Sandbox
from tests.full.harbor.tasks import policy
from tests.sdk.agents import ADMIN_KEY


@pytest.fixture(autouse=True)
def sandboxes(tmp_path):
    """Their folder. Fails the test that leaves one behind."""
    if [name for name, interface in psutil.net_if_stats().items() if interface.isup] != ["lo"]:
        pytest.exit("The agents must not reach a network. Run them with `make test-harbor`.", 1)
    Sandbox.before.clear()
    Sandbox.started.clear()
    folder = tmp_path / "sandboxes"
    folder.mkdir()
    yield folder
    assert list(folder.iterdir()) == []
    assert [child for child in psutil.Process().children() if child.name() == "unshare"] == []


@pytest.fixture
async def gateway(start_gateway, redis_url):
    async with start_gateway("qwen3", redis=redis_url, admin_key=ADMIN_KEY) as gateway:
        gateway.engine.script = policy(gateway)
        yield gateway


@pytest.fixture
async def client(gateway):
    async with GatewayClient(gateway.url, ADMIN_KEY) as client:
        yield client


@pytest.fixture
def config_for(sandboxes):
    def config_for(agent, kwargs=None, own_network=False, **fields):
        """There is no network to install anything from."""
        offline = {"record_terminal_session": False} if agent == "terminus-2" else {"skip_install": True}
        return {
            "agent": {"kwargs": offline | (kwargs or {}), **fields},
            "environment": {"kwargs": {"folder": str(sandboxes), "own_network": own_network}},
        }

    return config_for


@pytest.fixture
def harbor(config_for, tmp_path):
    def harbor(agent="terminus-2", **options):
        config = config_for(agent, **options)
        return HarborRunner(agent, Sandbox, config=config, trials_dir=tmp_path / "trials")

    return harbor
