"""How long new sessions wait for their first turn, while other sessions' forks are rendered."""

import asyncio
import shutil
import time
from dataclasses import replace
from itertools import count
from pathlib import Path
from statistics import median
from tempfile import TemporaryDirectory

import msgspec

from benchmarks.workloads import source_text
from tools.support.gateway import assistant, connect, system, user
from tools.support.models import model_folder
from tools.support.scripted_engine import ScriptedEngine

MODEL = "gemma4"
OPENING_BYTES = 8_000, 60_000
# It writes nothing, and takes time cubic in the messages: a second or so for 60 short ones.
SLOW_PRELUDE = (
    "{% for a in messages %}{% for b in messages %}{% for c in messages %}"
    "{% if a.role == b.role == c.content.upper() %}?{% endif %}{% endfor %}{% endfor %}{% endfor %}"
)
_numbers = count()


async def forks(stack, targets):
    """Under Gemma 4's template, and under one that is slow even for a small request."""
    figures = {}
    async with ScriptedEngine(2**20) as engine:
        stack = replace(stack, engine_url=engine.url)
        with TemporaryDirectory() as folder:
            shutil.copytree(model_folder(MODEL), folder, dirs_exist_ok=True)
            template = Path(folder, "chat_template.jinja")
            template.write_text(SLOW_PRELUDE + template.read_text())
            slow = await stack.gateway("slow template", folder=folder)
        stock = await stack.gateway("Gemma 4", folder=model_folder(MODEL))
        for target, loads in (stock, [(1, 200), (1, 2000), (4, 2000)]), (slow, [(1, 60), (4, 60)]):
            async with connect(target.create_url.removesuffix("/sessions"), engine, MODEL) as gateway:
                reply = gateway.encode("Done.<turn|>")
                engine.script = lambda _, reply=reply: reply
                usual = [await _first_turns(gateway) for _ in range(12)]
                figures[f"{target.name}, no fork"] = _waits(usual[2:])
                for at_once, messages in loads:
                    name = f"{target.name}, {at_once} x {messages} messages"
                    figures[name] = await _beside_forks(gateway, at_once, messages)
    return figures


async def _beside_forks(gateway, at_once, messages):
    sessions = [await gateway.session() for _ in range(at_once)]
    histories = [_history(messages) for _ in sessions]
    gateway.engine.log.clear()
    began = time.perf_counter()
    await sessions[0].chat(_history(messages))
    alone = time.perf_counter() - began
    forking = asyncio.gather(*(one.chat(history) for one, history in zip(sessions, histories, strict=True)))
    waits = []
    while not forking.done():
        waits.append(await _first_turns(gateway))
    await forking
    prompts = [gateway.decode(exchange.prompt) for exchange in gateway.engine.log]
    for history in histories:
        [prompt], position = [prompt for prompt in prompts if history[0]["content"] in prompt], 0
        for message in history:
            position = prompt.index(message["content"], position)
    return {"one_fork_alone_ms": 1000 * alone} | _waits(waits)


def _history(messages):
    fork = next(_numbers)
    return [(assistant if at % 2 else user)(f"Line {at} of fork {fork}.") for at in range(messages + 1)]


async def _first_turns(gateway):
    """The seconds that each size of opening takes."""
    return [await _first_turn(gateway, size) for size in OPENING_BYTES]


async def _first_turn(gateway, size):
    """Half is a system prompt, and half is tools. No other session has had them."""
    session, text = await gateway.session(), f"Agent {next(_numbers)}. {source_text()[:size]}"
    path = {"type": "object", "properties": {"path": {"type": "string", "description": "What it works on."}}}
    tools = [
        {
            "type": "function",
            "function": {"name": f"f{at}", "description": text[at : at + 800], "parameters": path},
        }
        for at in range(size // 2, size, 1000)
    ]
    body = msgspec.json.encode({"messages": [system(text[: size // 2]), user("Begin.")], "tools": tools})
    began = time.perf_counter()
    response = await session.post("chat/completions", body)
    assert response.status == 200, response.body
    return time.perf_counter() - began


def _waits(rounds):
    figures = {}
    for size, waits in zip(OPENING_BYTES, zip(*rounds, strict=True), strict=True):
        figures[f"median_ms_at_{size // 1000}_kb"] = 1000 * median(waits)
        figures[f"slowest_ms_at_{size // 1000}_kb"] = 1000 * max(waits)
    return figures
