"""A client that is given no URL or key reads the variables that the commands read."""

import asyncio
import sys

import pytest

from client_sdk import CommandRunner, GatewayClient, GatewayRefusal, SyncGatewayClient
from tests.sdk.agents import ADMIN_KEY, CHATTING, solve
from tools.support.gateway import connect

WRONG_KEY = "another-secret-4567"


@pytest.fixture
def exported(gateway, monkeypatch):
    monkeypatch.setenv("GATEWAY_URL", gateway.url)
    monkeypatch.setenv("GATEWAY_ADMIN_KEY", ADMIN_KEY)


async def refusal(*arguments):
    async with GatewayClient(*arguments) as client:
        with pytest.raises(GatewayRefusal) as raised:
            await client.list_sessions()
    assert (raised.value.status, raised.value.code) == (401, "invalid_api_key")
    return str(raised.value)


async def test_both_clients_read_the_variables_once(exported, monkeypatch):
    async with GatewayClient() as client:
        with SyncGatewayClient() as blocking:
            monkeypatch.setenv("GATEWAY_URL", "changed")
            monkeypatch.setenv("GATEWAY_ADMIN_KEY", WRONG_KEY)
            assert await asyncio.to_thread(blocking.list_sessions) == []
        async with client.buffer([{}], solve) as buffer:
            assert (await buffer.take(1)).episodes[0].scored


@pytest.mark.parametrize("user", ["", "name:password@"])
async def test_the_key_goes_to_a_url_that_was_given(gateway, exported, monkeypatch, user):
    monkeypatch.setenv("GATEWAY_URL", "not read")
    async with GatewayClient(gateway.url.replace("//", f"//{user}")) as client:
        assert await client.list_sessions() == []


async def test_a_key_that_was_given_wins(exported):
    assert "given as admin_key or --admin-key is wrong" in await refusal(None, WRONG_KEY)
    assert "none was sent" in await refusal(None, "")


async def test_an_empty_variable_is_as_good_as_none(gateway, monkeypatch):
    monkeypatch.setenv("GATEWAY_URL", "")
    monkeypatch.setenv("GATEWAY_ADMIN_KEY", "")
    assert "none was sent. Set GATEWAY_ADMIN_KEY" in await refusal(gateway.url)
    # Asking it would reach whatever this machine runs on that port.
    assert GatewayClient()._control.url == "http://127.0.0.1:8000"


async def test_a_wrong_key_is_named_by_its_variable_and_not_shown(exported, monkeypatch):
    monkeypatch.setenv("GATEWAY_ADMIN_KEY", WRONG_KEY)
    message = await refusal()
    assert "key in GATEWAY_ADMIN_KEY is wrong" in message
    assert WRONG_KEY not in message


@pytest.mark.parametrize("client", [GatewayClient, SyncGatewayClient])
@pytest.mark.parametrize(
    ("name", "value"),
    [
        *[("GATEWAY_URL", url) for url in ("localhost:8000", " ", "http://[::1", "http://gateway/v1/")],
        *[
            ("GATEWAY_URL", url)
            for url in ("http://gateway:8000 ", "http://gateway/ ", "http://gateway:port")
        ],
        *[("GATEWAY_ADMIN_KEY", key) for key in (f"{WRONG_KEY}\n", f"{WRONG_KEY}\r", f"{WRONG_KEY}é")],
    ],
)
def test_a_bad_value_is_named_by_its_variable(monkeypatch, client, name, value):
    monkeypatch.setenv(name, value)
    with pytest.raises(ValueError, match=f"^{name} must") as raised:
        client()
    assert WRONG_KEY not in str(raised.value)


async def test_the_key_reaches_no_agent_log_or_saved_batch(exported, monkeypatch, tmp_path, caplog):
    monkeypatch.setenv("COPY", ADMIN_KEY)
    caplog.set_level("DEBUG")
    agent = CommandRunner([sys.executable, "-c", f"{CHATTING}report(reward=1, extra_info=dict(os.environ))"])
    async with GatewayClient() as client:
        # As the manual advises for Harbor.
        monkeypatch.delenv("GATEWAY_ADMIN_KEY")
        batch = await client.run_batch([{"raw_prompt": "Hi"}], agent)
    batch.save(tmp_path / "batch.jsonl")
    saved = (tmp_path / "batch.jsonl").read_text()
    assert "OPENAI_BASE_URL" in saved
    assert ADMIN_KEY not in saved + caplog.text + repr(client) + repr(vars(client))


@pytest.mark.parametrize(("key", "fault"), [(None, "none was sent"), (WRONG_KEY, "key is wrong")])
async def test_the_gateways_own_401_says_where_the_key_goes(gateway, key, fault):
    async with connect(gateway.url, admin_key=key) as direct:
        answer = await direct.request("GET", "/sessions")
    assert answer.status == 401
    message = answer.json["error"]["message"]
    assert all(words in message for words in (fault, "Authorization: Bearer", "GATEWAY_ADMIN_KEY"))
