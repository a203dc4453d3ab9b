"""What reaches an engine, and what is made of its answers."""

import json
import random
from contextlib import asynccontextmanager

import pytest
from aiohttp import web
from aiohttp.test_utils import TestServer as Server

from gateway_service.engines.pool import EnginePool
from gateway_service.errors import EngineFault, InvalidRequest, Unavailable
from tests.engines.contract import streamed_and_whole
from tests.engines.scripted_vllm import ScriptedVllm
from tests.engines.support import NEUTRAL, sample, spans
from tools.support.scripted_engine import ScriptedEngine, logprob_of

EVERYTHING = {"stop": ("END",), "logit_bias": {7: 1.5}, "seed": 0, "json_schema": {"type": "string"}}
SHARED = {name: value for name, value in NEUTRAL.items() if name != "max_tokens"}
SHARED |= {"stop": ["END"], "logit_bias": {"7": 1.5}, "stop_token_ids": [2]}


def event(ids, total, finish=None, scored=None, **meta):
    entries = [[-0.5, token, None] for token in (ids if scored is None else scored)]
    meta |= {"finish_reason": finish, "completion_tokens": total, "output_token_logprobs": entries}
    return b"data: %b\n\n" % json.dumps({"output_ids": ids, "meta_info": meta}).encode()


@asynccontextmanager
async def pool_that_reads(*pieces):
    async def generate(request):
        response = web.StreamResponse()
        await response.prepare(request)
        for piece in pieces:
            await response.write(piece)
        return response

    async def info(request):
        return web.json_response({"max_req_input_len": 1000})

    app = web.Application()
    app.add_routes([web.post("/generate", generate), web.get("/server_info", info)])
    async with Server(app) as server, EnginePool([str(server.make_url(""))]) as pool:
        yield pool


async def test_sglang_gets_every_value_the_salt_and_the_routing_keys(engine, pool):
    engine.script = lambda body: [5, 2]
    for _ in range(2):
        await sample(pool, [9, 8, 7], top_k=0, session_id="s-1", cache_salt="step-3", **EVERYTHING)
    first, second = engine.log
    own = {"max_new_tokens": 100, "sampling_seed": 0, "json_schema": '{"type":"string"}'}
    assert (first.prompt, first.sampling, first.body["cache_salt"]) == ([9, 8, 7], SHARED | own, "step-3")
    assert first.headers["X-SMG-Routing-Key"] == first.headers["x-session-id"] == "s-1"
    assert (first.body["stream"], first.body["extra_key"]) == (False, "step-3")
    assert first.body["rid"] != second.body["rid"]


@pytest.mark.parametrize("ids_as_text", [False, True])
async def test_vllm_gets_every_value(ids_as_text):
    async with ScriptedVllm(script=lambda body: [5, 2]) as engine, EnginePool([engine.url]) as pool:
        engine.ids_as_text = ids_as_text
        reply = await sample(pool, [9], cache_salt="step-3", **EVERYTHING)
    [asked] = engine.log
    own = {"max_tokens": 100, "seed": 0, "logprobs": 0, "structured_outputs": {"json": {"type": "string"}}}
    own["watermarking"] = False
    assert (asked.prompt, asked.sampling, asked.body["cache_salt"]) == ([9], SHARED | own, "step-3")
    assert (reply.ids, reply.logprobs) == ([5, 2], asked.logprobs)


@pytest.mark.parametrize("incremental", [True, False])
async def test_random_replies_arrive_as_the_engine_sampled_them(engine, pool, incremental):
    engine.incremental, chance = incremental, random.Random(5)
    for _ in range(100):
        # Few ids, some the opening of others, so that events often look like repeats of each other.
        ids = [*chance.choices([5, 55, 555], k=chance.randrange(12)), 2]
        logprobs = chance.choices([0.0, -0.5, -0.55], k=len(ids))
        abort_after = chance.choice([None, chance.randrange(1, 12)])
        engine.say(ids, logprobs=logprobs, per_event=chance.randint(1, 4), abort_after=abort_after)
        reply = await sample(pool, stream=chance.random() < 0.8, top_logprobs=1)
        assert (reply.ids, reply.logprobs) == (ids, logprobs)
        assert reply.alternatives == [[pair] for pair in zip(ids, logprobs, strict=True)]
        assert spans(reply) == [("default", 0, len(ids))]


async def test_a_stream_with_lines_over_a_megabyte_arrives_whole(engine, pool):
    engine.incremental, ids = False, [*range(100_000, 150_000), 2]
    engine.say(ids, per_event=20_000)
    reply = await sample(pool, max_tokens=60_000, stream=True)
    assert (reply.ids, reply.logprobs) == (ids, [logprob_of(at, token) for at, token in enumerate(ids, 3)])


@pytest.mark.parametrize("mode", ["whole", "incremental", "cumulative"])
@pytest.mark.parametrize(
    "broken", ["null_logprob", "few_logprobs", "no_logprobs", "wrong_ids", "nan_logprob", "nan"]
)
async def test_a_broken_answer_is_a_fault(engine, pool, broken, mode):
    engine.incremental = mode == "incremental"
    engine.say([5, 5], logprobs=[-1.0, -1.0], broken=broken)
    with pytest.raises(EngineFault):
        await sample(pool, stream=mode != "whole")


async def test_vllms_stand_in_for_nan_is_a_fault():
    async with ScriptedVllm() as engine, EnginePool([engine.url]) as pool:
        engine.say([5, 2], logprobs=[-1.0, -9999.0])
        with pytest.raises(EngineFault):
            await sample(pool)


async def test_an_abort_that_repeats_the_last_id_adds_nothing():
    stream = [event([5], 1), event([6], 2), event([6], 2, {"type": "abort"}, scored=[5, 6])]
    async with pool_that_reads(*stream) as pool:
        reply = await sample(pool, stream=True, max_tokens=2)
    assert (reply.ids, reply.finish.reason) == ([5, 6], "length")


async def test_the_junk_id_of_a_refusal_in_a_stream_is_not_taken():
    async with pool_that_reads(event([0], 1, {"type": "abort", "status_code": 503}, scored=[])) as pool:
        with pytest.raises(Unavailable, match="503"):
            await sample(pool, stream=True, max_tokens=1)


@pytest.mark.parametrize(
    "last",
    [
        event([2], 3, {"type": "stop", "matched": 2}),
        event([6], 2, {"type": "stop", "matched": 2}),
        event([], 0, {"type": "length"}),
        event([-1], 2, {"type": "length"}),
        event([6], 2, {"type": "new kind"}),
        b"data: {broken\n\n",
    ],
    ids=["lost event", "other stop id", "shrunk", "negative id", "unknown finish", "not JSON"],
)
async def test_a_stream_that_does_not_add_up_is_a_fault(last):
    async with pool_that_reads(event([5], 1), last) as pool:
        with pytest.raises(EngineFault):
            await sample(pool, stream=True)


async def test_top_logprobs_that_do_not_come_back_are_a_fault():
    async with pool_that_reads(event([2], 1, {"type": "stop", "matched": 2})) as pool:
        with pytest.raises(EngineFault, match="top logprobs"):
            await sample(pool, stream=True, top_logprobs=2)


@streamed_and_whole
async def test_a_refusal_is_not_retried_and_shows_no_path(engine, pool, stream):
    engine.say([], status=400, message='Bad grammar in "/srv/models/x.py", line 3\nTraceback: secrets')
    with pytest.raises(InvalidRequest) as refused:
        await sample(pool, stream=stream)
    assert str(refused.value) == "The engine refused the request: Bad grammar in [path] line 3"
    assert len(engine.log) == 1


@streamed_and_whole
async def test_a_full_queue_is_retried_a_few_times(engine, pool, stream):
    engine.say([], status=503)
    engine.say([5, 2])
    assert (await sample(pool, stream=stream)).ids == [5, 2]
    for _ in range(5):
        engine.say([], status=503, message="See /srv/log")
    with pytest.raises(Unavailable, match=r"^The engine is too busy or is restarting \(status 503\)\.$"):
        await sample(pool, stream=stream)


@pytest.mark.parametrize(
    ("kind", "option", "param"),
    [
        ({"skip_tokenizer": True}, "stop", "stop"),
        ({"skip_tokenizer": True}, "json_schema", "response_format"),
        ({"router": True}, "logit_bias", "logit_bias"),
    ],
)
async def test_what_a_worker_cannot_honour_is_refused_by_name(kind, option, param):
    async with ScriptedEngine(script=lambda body: [2], **kind) as engine, EnginePool([engine.url]) as pool:
        await pool.describe()
        engine.log.clear()
        with pytest.raises(InvalidRequest) as refused:
            await sample(pool, **{option: EVERYTHING[option]})
        assert (refused.value.param, engine.log) == (param, [])
        assert (await sample(pool)).ids == [2]
