"""A session that an earlier release stored opens whole, and can be continued.

Each file in `stored/` holds one session's Redis hash, the history that its agent had, and its rows.
"""

import base64
import json
from pathlib import Path

import pytest

from tests.gateway.agents import TOOLS, talk
from tools.support.gateway import SessionUnderTest, user

SAMPLES = sorted(Path(__file__).with_name("stored").glob("format-*.json"))


def restore(gateway, redis, sample):
    with redis.client() as client:
        client.hset(
            sample["key"], mapping={name: base64.b64decode(value) for name, value in sample["hash"].items()}
        )
    return SessionUnderTest(gateway, sample["rows"]["session_id"], "", "", "any")


@pytest.mark.parametrize("path", SAMPLES, ids=lambda path: path.stem)
async def test_a_stored_session_gives_its_rows_and_goes_on(start_gateway, own_redis, path):
    sample = json.loads(path.read_text())
    async with start_gateway(redis=own_redis.url) as gateway:
        session = restore(gateway, own_redis, sample)
        assert (await gateway.request("GET", f"{session.path}/rows")).json == sample["rows"]
        await talk(session, [*sample["history"], user("More.")], "Yes.", tools=TOOLS)
        before, after = sample["rows"]["trajectories"][0], (await session.rows())[0]
        assert after.response_ids[: len(before["response_ids"])] == before["response_ids"]
        assert after.num_turns == before["num_turns"] + 1


async def test_a_later_format_is_refused_by_name(start_gateway, own_redis):
    sample = json.loads(SAMPLES[0].read_text())
    sample["hash"]["header"] = base64.b64encode(b'{"format": 999}').decode()
    async with start_gateway(redis=own_redis.url) as gateway:
        response = await restore(gateway, own_redis, sample).ask([user("Hi.")])
        assert (response.status, "format 999" in response.error["message"]) == (409, True)
