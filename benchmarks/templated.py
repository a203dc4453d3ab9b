"""Sessions with `history="template"`, whose model reasons at length. Each turn is rendered afresh."""

import tracemalloc
from dataclasses import replace
from itertools import product

import msgspec

from benchmarks.load import cpu_seconds
from benchmarks.workloads import source_text
from client_sdk.records import SessionRows
from gateway_service.runtime.replica import SessionCopy
from gateway_service.stores.redis import open_redis
from tools.support.gateway import connect, tool_result, user
from tools.support.models import model_folder
from tools.support.scripted_engine import ScriptedEngine

MODEL = "qwen3"
REASONING_TOKENS = 2000
TOOLS = [{"type": "function", "function": {"name": "read", "description": source_text()[:8000]}}]
CALL = '<tool_call>\n{"name": "read", "arguments": {}}\n</tool_call>'
# What comes between the replies: its length in characters, and how many of three replies call a tool.
SHAPES = {"short questions": (0, 0), "long questions": (2000, 0), "tool results": (2000, 2)}


async def templated(stack, targets):
    """Redis and a replica's memory, beside the tokens that were sampled or were new in their turn."""
    figures = {}
    async with ScriptedEngine(2**20) as engine:
        target = await replace(stack, engine_url=engine.url).gateway(folder=model_folder(MODEL))
        async with connect(target.create_url.removesuffix("/sessions"), engine, MODEL) as gateway:
            for turns, (shape, (chars, calls)) in product((20, 200), SHAPES.items()):
                session = await gateway.session(history="template")
                stored, cpu = stack.stored_bytes(), cpu_seconds(target.pids)
                tokens, seals = await _converse(session, turns, chars, calls)
                stored, cpu = stack.stored_bytes() - stored, cpu_seconds(target.pids) - cpu
                figures[f"{turns} turns, {shape}"] = {
                    "redis_mb": stored / 1e6,
                    "redis_bytes_a_token": stored / tokens,
                    "cpu_ms": 1000 * cpu / turns,
                    **await _copy_size(stack, session),
                }
                await _check(stack, target, session, seals)
    return figures


async def _converse(session, turns, chars, calls):
    """Gives the number of tokens, each counted once, and a hash of each turn's ids."""
    gateway = session.gateway
    history, tools, tokens, seals = [user("Begin.")], {"tools": TOOLS} if calls else {}, 0, []
    for turn in range(turns):
        text = source_text()[turn * 15_000 :][:15_000]
        reasoning = gateway.decode(gateway.encode(text[chars:])[:REASONING_TOKENS])
        answer = CALL if turn % 3 < calls else f"That is step {turn}."
        tokens += len(gateway.say(f"<think>\n{reasoning}\n</think>\n\n{answer}"))
        reply = await session.chat(history, **tools)
        exchange = gateway.engine.log.pop()
        seals.append(hash((*exchange.prompt, *exchange.ids)))
        tokens += len(gateway.encode(history[-1]["content"]) if turn else exchange.prompt)
        said = f"Go on ({turn}). {text[:chars]}"
        history += [reply, tool_result(reply["tool_calls"][0], said) if answer == CALL else user(said)]
    return tokens, seals


async def _copy_size(stack, session):
    """By Python's own count: a replica's resident size hides a copy in what start-up has freed."""
    async with open_redis(stack.redis.url) as store:
        tail = await store.read(session.session_id, b"")
    tracemalloc.start()
    copy = SessionCopy.from_whole(session.session_id, tail)
    held, peak = tracemalloc.get_traced_memory()
    tracemalloc.stop()
    return {"copy_mb": held / 1e6, "copy_peak_mb": peak / 1e6, "copy_counted_mb": copy.size / 1e6}


async def _check(stack, target, session, seals):
    url = f"{target.create_url}/{session.session_id}"
    async with stack.http.post(f"{url}/finalize", headers={"Accept": "application/msgpack"}) as response:
        packed = msgspec.msgpack.decode(await response.read(), type=SessionRows)
    rows = (row.unpack(packed.blobs) for row in packed.trajectories)
    found = {hash((*row.prompt_ids, *row.response_ids[: turn.end])) for row in rows for turn in row.turns}
    assert found == set(seals), "the engine saw other ids"
    (await stack.http.delete(url)).release()
