"""Has the released code write the files in `stored/`. Run: python -m tests.released.record

They stand for what users hold, so a failing test is never a reason to write them anew.
"""

import asyncio
import base64
import json
import shutil
from contextlib import chdir
from pathlib import Path
from tempfile import TemporaryDirectory

from tests.released import trainer
from tests.released.files import BATCH, session_file
from tests.released.model import MODEL, TEMPLATE
from tests.released.policy import follow_policy
from tests.released.stories import STORIES, go_on
from tests.released.tree import released_python, released_replica
from tools.support.models import model_folder
from tools.support.redis_server import RedisServer
from tools.support.scripted_engine import ScriptedEngine


async def record_session(replica, redis, story):
    session, agents = await story(replica, session_id=story.__name__)
    with redis.client() as client:
        [key] = client.keys(f"*{session.session_id}*")
        fields = client.hgetall(key)
    sample = {
        "key": key.decode(),
        "hash": {name.decode(): base64.b64encode(value).decode() for name, value in sorted(fields.items())},
        "api_key": session.api_key,
        "summary": await session.summary(),
        "rows": (await replica.request("GET", f"{session.path}/rows")).json,
        "agents": {},
    }
    for name, agent in agents.items():
        state = {"options": agent.options, "history": list(agent.history)}
        sample["agents"][name] = state | {"next_request": await go_on(session, agent)}
    text = json.dumps(sample, ensure_ascii=False, separators=(",", ":"))
    session_file(story).write_text(f"{text}\n", encoding="utf-8")


async def record_batch(replica):
    follow_policy(replica)
    # A failed episode's error names the agent's file, and code given with -c has none.
    source = Path(trainer.__file__).read_text(encoding="utf-8")
    await released_python("-c", source, "run", replica.url, BATCH, 10, "solve wander", "fail hang")


async def main():
    # Sessions hold the name that the model was given, which must be no path of this machine.
    with TemporaryDirectory() as folder, chdir(folder), RedisServer() as redis:
        shutil.copytree(model_folder(MODEL), MODEL, ignore=shutil.ignore_patterns("*.safetensors"))
        flags = ["--model", MODEL, "--chat-template", TEMPLATE, "--redis", redis.url]
        async with ScriptedEngine() as engine, released_replica(engine, *flags) as replica:
            for story in STORIES:
                await record_session(replica, redis, story)
            await record_batch(replica)


if __name__ == "__main__":
    asyncio.run(main())
