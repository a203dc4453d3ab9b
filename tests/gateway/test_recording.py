"""The session option `record`: routed experts and sampling masks stay beside their tokens, or fail aloud."""

import asyncio
import base64
import random
from contextlib import asynccontextmanager

import numpy as np
import pytest

from client_sdk import GatewayClient
from gateway_service.core.routing import BLOB_BYTES, Routing, routing_in
from gateway_service.engines.experts import SLICE_CHARS, WantedExperts
from tests.engines.real_model import reply_to
from tests.engines.scripted_vllm import ScriptedVllm
from tools.support.gateway import assistant, trained_ids, user
from tools.support.recording import Mixture, logprob_in_mask, mask_of
from tools.support.scripted_engine import Scripted, ScriptedEngine, logprob_of

# Its replies end with the next role's token, so a child may drop its parent's last id.
MODEL, END, WRONG_END = "glm4moe", "<|user|>", "<|observation|>"
MIXTURE = Mixture()
FLAG = "--enable-return-routed-experts"
EXPERTS = {"record": ["routed_experts"]}
MASKS = {"record": ["sampling_mask"], "sampling": {"top_k": 20}}
BOTH = MASKS | {"record": ["routed_experts", "sampling_mask"]}


@pytest.fixture(scope="module")
def serving(start_gateway, redis_url, tmp_path_factory):
    folder = MIXTURE.folder(tmp_path_factory.mktemp("mixture"), like=MODEL)

    @asynccontextmanager
    async def serving(engine, **settings):
        settings = {"folder": folder, "redis": redis_url} | settings
        async with engine, start_gateway(MODEL, engine=engine, **settings) as gateway:
            yield gateway

    return serving


@pytest.fixture
async def gateway(serving):
    async with serving(ScriptedEngine(mixture=MIXTURE)) as gateway:
        yield gateway


def assert_recorded(row):
    assert row.routed_experts.dtype == np.uint8
    assert np.array_equal(row.routed_experts, MIXTURE.route(row.prompt_ids + row.response_ids))
    tokens = zip(row.response_ids, row.response_mask, row.response_logprobs, row.sampling_mask, strict=True)
    for at, (token, trained, logprob, mask) in enumerate(tokens, len(row.prompt_ids)):
        expected = (mask_of(at, token), logprob_in_mask(logprob_of(at, token))) if trained else ([], 0)
        assert (mask.tolist(), logprob) == expected


async def refusal(gateway, **options):
    response = await gateway.request("POST", "/sessions", options)
    assert response.status == 400, response.body
    return response.error["message"]


class Troubled:
    """Writes one reply from wherever a prompt ends in it, and meets some trouble on the way."""

    KINDS = ("abort", "abort without experts", "cut", "refusal")

    def __init__(self, gateway, chance):
        self.chance = chance
        self.thought = gateway.encode("<think>So HALT") * chance.randrange(2)
        answer = "</think>" * bool(self.thought) + " ".join(chance.choices("abcdefg", k=chance.randint(1, 5)))
        self.ids = self.thought + gateway.encode(answer + chance.choice([END, WRONG_END]))
        self.troubles = chance.choices(self.KINDS, [3, 4, 2, 1], k=chance.randrange(3))
        self.start = None

    def __call__(self, body):
        self.start = self.start or len(body["input_ids"])
        done = len(body["input_ids"]) - self.start
        if done < len(self.thought):
            reply = Scripted(self.thought[done:], stop_string="HALT")
        else:
            reply = Scripted(self.ids[done:])
        if not self.troubles:
            return reply
        trouble, after = self.troubles.pop(), self.chance.choice([0, 1, len(reply.ids)])
        # With one more id, the trouble can come with the very token that ends the reply.
        ids = [*reply.ids, 0]
        if trouble == "refusal":
            self.troubles.clear()
            return Scripted(ids, status=500)
        if trouble == "cut":
            return Scripted(ids, die_after=after)
        return Scripted(ids, abort_after=after, loses_experts=trouble != "abort")


@pytest.mark.parametrize("seed", range(3))
async def test_no_joint_loses_or_doubles_a_token(serving, seed):
    chance = random.Random(seed)
    engines = [ScriptedEngine(mixture=MIXTURE, incremental=incremental) for incremental in (True, False)]
    async with engines[1] as second, serving(engines[0]) as gateway:
        assert (await gateway.request("POST", "/engines", {"url": second.url})).status == 200
        try:
            options = BOTH | {"sampling": {"top_k": 20, "stop": ["HALT"]}}
            session = await gateway.session(**options, history=["append", "append", "template"][seed])
            histories, replies = [[]], []
            for number in range(14):
                model = Troubled(gateway, chance)
                for engine in engines:
                    engine.script, engine.keep_rests = model, False
                asked = [*chance.choice(histories[-3:]), user(f"Step {number}.")]
                stream = chance.random() < 0.7
                text = await reply_to(session, asked, stream=stream)
                histories.append([*asked, assistant(text)])
                replies.append(model.ids)
        finally:
            await gateway.request("DELETE", f"/engines?url={second.url}")

        async with GatewayClient(gateway.url) as client:
            rows = await client.finalize(session.session_id)
        assert rows == await session.rows()
    assert len(rows) > 1 and all(engine.log for engine in engines)
    assert any("experts_recomputed" in turn.notes for row in rows for turn in row.turns)
    for row in rows:
        assert_recorded(row)
        for turn in row.turns:
            held = row.response_ids[turn.start : turn.end]
            assert any(held in (ids, ids[:-1]) for ids in replies)


async def test_a_turn_asks_only_for_what_is_new(gateway):
    session, history = await gateway.session(**BOTH), []
    for end in (END, WRONG_END, END):
        gateway.say("Well then.", end=end)
        history.append(user("Go on."))
        history.append(await session.chat(history))
    gateway.say("Or so.", end=END, abort_after=2)
    await session.chat([*history[:2], user("Fork.")])

    log = gateway.engine.log
    last = [len(asked.prompt) + len(asked.ids) - 1 for asked in log]
    assert [asked.body["routed_experts_start_len"] for asked in log] == [
        0,
        last[0],
        last[1],
        last[0],
        last[3],
    ]
    for row in await session.rows():
        assert_recorded(row)
        assert not any(turn.notes for turn in row.turns)
    assert (await session.finalize())["dropped"] == {"wrong_stop_token": 1}


@pytest.mark.parametrize("more", [0, 2], ids=["with its last token", "before its end"])
async def test_experts_that_were_lost_are_asked_for_again_and_noted(gateway, more):
    session, ids = await gateway.session(**BOTH), gateway.encode("One two three." + END)
    padded = ids if more else [*ids, 0]
    gateway.engine.say(padded, abort_after=len(ids) - more, loses_experts=True)
    assert await reply_to(session, [user("Hi.")], stream=True) == "One two three."
    [row] = await session.rows()
    assert_recorded(row)
    assert (trained_ids(row), row.turns[0].notes) == (ids, ("experts_recomputed",))


@pytest.mark.parametrize("has_room", [True, False])
async def test_a_reply_that_is_too_long_to_resume_needs_its_experts_too(gateway, has_room):
    session, gateway.engine.keep_rests = await gateway.session(**BOTH), False
    too_long = {
        "status": 400,
        "message": "Input length (9 tokens) exceeds the maximum allowed length (8 tokens).",
    }
    ids = gateway.say("One two three.", end=END, abort_after=3, loses_experts=True)
    gateway.say("", **too_long)
    if not has_room:
        gateway.engine.problem_with = lambda asked: gateway.engine.log[1:] and too_long["message"]
    response = await session.ask([user("Hi.")])
    if has_room:
        [row] = await session.rows()
        assert_recorded(row)
        assert (trained_ids(row), row.turns[0].finish_reason) == (ids[:3], "length")
    else:
        assert (response.status, (await session.finalize())["incidents"]) == (503, {"engine": 1})


async def test_a_paused_router_does_not_hold_up_creation_for_ever(serving):
    engine = ScriptedEngine(mixture=MIXTURE, router=True)
    engine.drops = []
    async with serving(engine, engine_wait_seconds=0.5) as gateway:
        engine.pause("in_place")
        assert (await gateway.request("POST", "/sessions", EXPERTS)).status == 503


async def test_a_long_prompt_is_stored_in_pieces(gateway):
    session = await gateway.session(**BOTH)
    gateway.say("Yes.", end=END)
    await session.chat([user("a " * 12_000)])
    [row] = await session.rows()
    assert row.routed_experts.nbytes > BLOB_BYTES
    assert_recorded(row)


@pytest.mark.parametrize("stream", [False, True])
async def test_a_long_prompts_experts_span_many_reads_and_slices(serving, tmp_path, stream):
    mixture = Mixture(layers=47, per_token=7)
    async with serving(ScriptedEngine(mixture=mixture), folder=mixture.folder(tmp_path, MODEL)) as gateway:
        session = await gateway.session(**EXPERTS)
        gateway.say("Yes.", end=END)
        await reply_to(session, [user("a " * 2_000)], stream=stream)
        [row] = await session.rows()
    assert 4 * row.routed_experts.size > 2 * SLICE_CHARS
    assert np.array_equal(row.routed_experts, mixture.route(row.prompt_ids + row.response_ids))


async def test_other_requests_get_a_turn_between_slices_of_experts():
    sent = memoryview(base64.b64encode(np.ones(SLICE_CHARS, "<i4").tobytes()))
    packing = asyncio.create_task(WantedExperts(Routing("u1", 1, 1, 8), 0).pack(sent, SLICE_CHARS + 1))
    turns = 0
    while not packing.done():
        await asyncio.sleep(0)
        turns += 1
    assert (turns > len(sent) // SLICE_CHARS, packing.result()) == (True, b"\1" * SLICE_CHARS)


async def test_a_frozen_agent_records_nothing_and_needs_no_top_k(gateway):
    agents = {"policy": {"sampling": {"top_k": 5}}, "judge": {"train": False}}
    session = await gateway.session(record=BOTH["record"], agents=agents)
    for model in agents:
        gateway.say("Yes.", end=END)
        await session.chat([user("Hi.")], model=model)
    trained, frozen = await session.rows()
    assert_recorded(trained)
    assert (frozen.routed_experts, frozen.sampling_mask) == (None, None)
    assert not {"return_routed_experts", "return_sampling_mask"} & gateway.engine.log[-1].body.keys()


async def test_the_agent_is_shown_the_logprobs_of_an_unrecorded_session(gateway):
    shown = []
    for options in (MASKS, {}):
        gateway.say("Yes, so.", end=END)
        response = await (await gateway.session(**options)).ask([user("Hi.")], logprobs=True, top_logprobs=2)
        shown.append(response.json["choices"][0]["logprobs"]["content"])
    assert shown[0] == shown[1] != []


def changing(key, change):
    return lambda meta: meta.update({key: change(meta[key])})


DAMAGES = {
    "no experts": (lambda meta: meta.pop("routed_experts"), FLAG),
    "empty experts": (changing("routed_experts", lambda data: b""), "gave 0 routed experts"),
    "a token short": (changing("routed_experts", lambda data: data[24:]), "3 layers of 2"),
    "a token more": (changing("routed_experts", lambda data: data + data[:24]), "3 layers of 2"),
    "half a number": (changing("routed_experts", lambda data: data[1:]), "cannot be trained on"),
    "not base64": (changing("routed_experts", lambda data: "?"), "cannot be trained on"),
    "too large": (changing("routed_experts", lambda data: b"\0\1\0\0" + data[4:]), "not among the 64"),
    "negative": (changing("routed_experts", lambda data: b"\xff" * 4 + data[4:]), "not among the 64"),
    "zeros": (changing("routed_experts", lambda data: data[:-24] + bytes(24)), "only zeros"),
    "no masks": (lambda meta: meta.pop("output_token_sampling_mask"), "return_sampling_mask"),
    "a mask short": (changing("output_token_sampling_mask", lambda sets: sets[1:]), "sampling mask"),
    "shifted masks": (changing("output_token_sampling_mask", lambda sets: sets[::-1]), "not in its"),
    "a wild id": (
        changing("output_token_sampling_mask", lambda sets: [[*s, 10**6] for s in sets]),
        "not have",
    ),
    "no logprobs in masks": (lambda meta: meta.pop("output_token_sampling_logprobs"), "sampling mask"),
}


async def test_an_answer_that_contradicts_its_request_is_the_engines_fault(gateway):
    session = await gateway.session(**BOTH)
    for name, (gateway.engine.damage, words) in DAMAGES.items():
        gateway.say("Yes, so.", end=END)
        response = await session.ask([user("Hi.")])
        assert response.status == 502 and words in response.error["message"], name
    finalized = await session.finalize()
    assert (finalized["trajectories"], list(finalized["incidents"])) == ([], ["engine"])


async def test_ties_past_the_engines_limit_are_not_the_agents_fault(gateway):
    session = await gateway.session(**MASKS)
    gateway.say("", status=400, message="Sampling support exceeds --sampling-mask-max-tokens=4096")
    assert (await session.ask([user("Hi.")])).error["code"] == "cannot_record"
    assert (await session.finalize())["incidents"] == {"mismatch": 1}


async def test_masks_count_towards_the_sessions_limit(serving):
    async with serving(ScriptedEngine(), max_session_blob_bytes=10) as gateway:
        session = await gateway.session(**MASKS)
        gateway.say("Yes, so.", end=END)
        await session.chat([user("Hi.")])
        assert (await session.ask([user("Hi.")])).error["code"] == "session_limit_exceeded"


async def test_masks_need_a_bound_that_the_engine_takes(gateway):
    for sampling in ({}, {"top_p": 0.9}, {"top_k": -1}, {"top_k": 0, "temperature": 1}):
        assert "needs a `top_k`" in await refusal(gateway, **MASKS | {"sampling": sampling})
    assert "'b'" in await refusal(gateway, **MASKS, agents={"a": {}, "b": {"sampling": {"top_k": -1}}})
    assert "--sampling-mask-max-tokens 4096" in await refusal(
        gateway, **MASKS | {"sampling": {"top_k": 4097}}
    )

    greedy = await gateway.session(**BOTH | {"sampling": {"temperature": 0, "top_k": 9999}})
    gateway.say("Yes.", end=END)
    await greedy.chat([user("Hi.")])
    assert_recorded(*await greedy.rows())


@pytest.mark.parametrize(
    "engine",
    [
        lambda: ScriptedEngine(server_info={"sampling_mask_max_tokens": None}),
        lambda: ScriptedEngine(mixture=MIXTURE, router=True),
        ScriptedVllm,
    ],
    ids=["without the flags", "a router", "vLLM"],
)
async def test_an_engine_that_cannot_record_is_refused_at_creation(serving, engine):
    async with serving(engine()) as gateway:
        assert FLAG in await refusal(gateway, **EXPERTS)
        assert "sampling-mask" in await refusal(gateway, **MASKS)


async def test_a_dense_model_is_refused_at_creation(serving):
    async with serving(ScriptedEngine(mixture=MIXTURE), folder=None) as gateway:
        message = await refusal(gateway, **EXPERTS)
        assert "dense" in message and FLAG in message


async def test_a_router_must_pass_on_every_field(serving):
    engine = ScriptedEngine(mixture=MIXTURE, router=True)
    engine.drops = ["routed_experts_start_len"]
    async with serving(engine) as gateway:
        assert "router" in await refusal(gateway, **EXPERTS)
    engine.drops = []
    async with serving(engine) as gateway:
        engine.log.clear()
        session, _ = [await gateway.session(**BOTH) for _ in range(2)]
        gateway.say("Yes.", end=END)
        await session.chat([user("Hi.")])
        assert_recorded(*await session.rows())
        assert len(engine.log) == 3, "one trial for each, and the turn"


async def test_a_worker_that_joins_without_the_flag_is_never_asked(serving):
    async with serving(ScriptedEngine(mixture=MIXTURE), redis=None) as gateway, ScriptedEngine() as plain:
        assert (await gateway.request("POST", "/engines", {"url": plain.url})).status == 200
        for _ in range(3):
            session = await gateway.session(**BOTH)
            gateway.say("Yes.", end=END)
            await session.chat([user("Hi.")])
        await gateway.engine.stop()
        response = await session.ask([user("Hi.")])
        assert response.status == 503 and FLAG in response.error["message"]
        assert not plain.log
        assert_recorded(*await session.rows())


@pytest.mark.parametrize(
    ("config", "expected"),
    [
        ({"num_local_experts": 256, "num_experts_per_tok": 8}, ("u1", 8)),
        ({"text_config": {"n_routed_experts": 257, "num_experts_per_tok": 6}}, ("<u2", 6)),
        ({"n_routed_experts": 256, "zero_expert_num": 128, "moe_topk": [4, 4]}, ("<u2", 4)),
        ({"num_experts": 2**16 + 1, "num_experts_per_tok": 1}, ("<i4", 1)),
        ({"thinker_config": {"text_config": {"num_experts": 128, "num_experts_per_tok": 8}}}, ("u1", 8)),
        ({"num_experts": None, "top_k_experts": None}, None),
    ],
)
def test_the_narrowest_type_follows_from_the_config(config, expected):
    routing = routing_in({"num_hidden_layers": 2} | config)
    assert (routing and (routing.dtype, routing.per_token)) == expected
