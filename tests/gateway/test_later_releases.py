"""What a later release adds to a stored session, within the same format, does not make it unreadable."""

import json

import msgspec
import pytest

from client_sdk import GatewayClient
from tests.gateway.agents import talk
from tools.support.gateway import user


async def test_unknown_options_in_a_stored_session_are_passed_over(start_gateway, own_redis):
    async with start_gateway(redis=own_redis.url, cache_bytes=1) as gateway:
        session = await gateway.session(sampling={"temperature": 0.5})
        history = await talk(session, [user("Hi.")], "One.")
        key = f"rollout-gateway:session:{session.session_id}"
        with own_redis.client() as redis:
            header = json.loads(redis.hget(key, "header"))
            header["options"]["later"] = header["options"]["sampling"]["later"] = 1
            turn = msgspec.msgpack.decode(redis.hget(key, "1"))
            turn["later"] = turn["sampling"]["later"] = 1
            redis.hset(key, mapping={"header": json.dumps(header), "1": msgspec.msgpack.encode(turn)})
        await talk(session, [*history, user("More.")], "Two.")
        [row] = await session.rows()
        assert [turn.sampling.temperature for turn in row.turns] == [0.5, 0.5]


@pytest.mark.parametrize(
    ("options", "param"), [({"later": 1}, "later"), ({"sampling": {"later": 1}}, "sampling.later")]
)
async def test_unknown_options_in_a_request_are_refused(gateway, options, param):
    response = await gateway.request("POST", "/sessions", options)
    assert (response.status, response.error["param"]) == (400, param)
    async with GatewayClient(gateway.url) as client:
        with pytest.raises((TypeError, ValueError), match="later"):
            async with client.session(**options):
                pass
