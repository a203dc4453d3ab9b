"""Where vLLM would be wrong without a word, on answers written from its source."""

import asyncio
from contextlib import asynccontextmanager

import pytest

from client_sdk.records import INFRASTRUCTURE_CAUSES
from gateway_service.engines.pool import EnginePool
from gateway_service.errors import EngineFault, StartupError, Unavailable, UnknownAdapter, UnsupportedSampling
from tests.engines.scripted_vllm import ScriptedVllm, is_trial
from tests.engines.support import sample
from tools.support.gateway import tokenizer_of, user

FLAG = "--logprobs-mode processed_logprobs"
RESHAPING = {
    "temperature": {"temperature": 0.5},
    "top_p": {"top_p": 0.9},
    "top_k": {"top_k": 5},
    "min_p": {"min_p": 0.1},
    "frequency_penalty": {"frequency_penalty": 0.5},
    "presence_penalty": {"presence_penalty": 0.5, "temperature": 0},
    "repetition_penalty": {"repetition_penalty": 1.1},
    "logit_bias": {"logit_bias": {5: 1}},
    "response_format": {"json_schema": {"type": "string"}},
}
releases = pytest.mark.parametrize("release", [23, 26, 30, 36])


@asynccontextmanager
async def serving(**options):
    async with ScriptedVllm(script=lambda _: [5, 2], **options) as engine, EnginePool([engine.url]) as pool:
        await pool.describe()
        yield engine, pool


def asked(engine):
    return [exchange for exchange in engine.log if not is_trial(exchange)]


@pytest.mark.parametrize("dev_mode", [True, False, "without pip"])
async def test_a_raw_worker_samples_only_where_its_logprobs_are_right(dev_mode):
    async with serving(mode="raw_logprobs", dev_mode=dev_mode) as (engine, pool):
        for name, options in RESHAPING.items():
            with pytest.raises(UnsupportedSampling, match=f"`{name}`.*{FLAG}"):
                await sample(pool, **options)
        assert asked(engine) == []
        for options in ({"seed": 3, "stop": ("x",)}, {"temperature": 0, "top_p": 0.9, "top_k": 1}):
            assert (await sample(pool, **options)).ids == [5, 2]


@pytest.mark.parametrize(
    "logits", [[2, 1, 0], [9] + [0] * 99, [0.3] + [0] * 999], ids=["usual", "sharp", "flat"]
)
async def test_a_processed_worker_that_does_not_say_so_is_tried_once_and_only_when_needed(logits):
    async with serving(dev_mode=False) as (engine, pool):
        engine.first_logits = logits
        await sample(pool)
        assert len(engine.log) == 1
        replies = await asyncio.gather(*(sample(pool, **options) for options in RESHAPING.values()))
    assert [reply.ids for reply in replies] == [[5, 2]] * len(RESHAPING)
    assert sum(map(is_trial, engine.log)) == 3


async def test_a_worker_that_comes_back_raw_is_found_out():
    async with serving(dev_mode=False) as (engine, pool):
        await sample(pool, temperature=0.5)
        await engine.stop()
        assert not await pool.ready()
        engine.mode = "raw_logprobs"
        await engine.start()
        with pytest.raises(UnsupportedSampling):
            await sample(pool, temperature=0.5)


@pytest.mark.parametrize("mode", ["raw_logits", "processed_logits"])
async def test_a_worker_that_gives_logits_is_refused_at_the_start(mode):
    with pytest.raises(StartupError, match=f"{mode}.*{FLAG}"):
        async with serving(mode=mode):
            pass


async def test_a_temperature_that_vllm_would_raise_is_refused():
    async with serving() as (_, pool):
        with pytest.raises(UnsupportedSampling, match=r"raise it to 0\.01"):
            await sample(pool, temperature=0.001)
        assert (await sample(pool, temperature=0.01)).ids == [5, 2]


async def test_the_policy_does_not_pay_for_a_raw_worker(start_gateway):
    async with (
        ScriptedVllm(mode="raw_logprobs") as engine,
        start_gateway("smollm2", engine=engine) as gateway,
    ):
        session = await gateway.session()
        for stream in (False, True):
            response = await session.ask([user("Hi.")], temperature=0.5, stream=stream)
            assert (response.status, response.error["code"]) == (400, "unsupported_sampling")
            assert FLAG in response.error["message"]
        summary = await session.summary()
        result = await session.finalize()
    assert summary["turns"] == 0
    assert result["incidents"].keys() == {"mismatch"} <= INFRASTRUCTURE_CAUSES


@releases
@pytest.mark.parametrize("stream", [False, True])
async def test_an_abort_is_resumed_however_often_or_fails_if_the_session_says_so(release, stream):
    async with serving(release=release) as (engine, pool):
        engine.keep_rests = False
        for token in range(5, 11):
            engine.say([token, 99], abort_after=1)
        reply = await sample(pool, stream=stream)
        assert (reply.ids, reply.finish.reason) == ([5, 6, 7, 8, 9, 10, 5, 2], "stop_token")
        assert reply.logprobs == [logprob for exchange in engine.log for logprob in exchange.logprobs]
        engine.say([5, 6, 2], abort_after=1)
        with pytest.raises(Unavailable, match="on_abort"):
            await sample(pool, stream=stream, resume=False)


@releases
async def test_a_cut_stream_is_no_abort(release):
    async with serving(release=release) as (engine, pool):
        engine.say([5, 6, 2], die_after=1)
        assert (await sample(pool, stream=True, resume=False)).ids == [5, 6, 2]


@releases
async def test_a_stop_string_is_told_from_a_stop_token(release):
    async with serving(release=release) as (engine, pool):
        engine.say([5, 6], stop_string="x")
        reasons = [(await sample(pool, stop=("x",))).finish.reason for _ in range(2)]
    assert reasons == ["stop_string", "stop_token"]


@pytest.mark.parametrize("stream", [False, True])
@pytest.mark.parametrize(
    ("edit", "cause"),
    [
        (lambda event: event.update(request_id="generate-tokens-" + "0" * 32), "another request"),
        (lambda event: event.update(request_id="0" * 32), "another request"),
        (lambda event: (event["usage"] or {}).update(prompt_tokens=2), "prompt of 2 tokens"),
        (lambda event: (event["usage"] or {}).update(completion_tokens=3), "counts 3 sampled tokens"),
        (lambda event: event.update(choices=event["choices"] * 2), "after the end"),
    ],
)
async def test_an_answer_that_contradicts_the_request_is_a_fault(edit, cause, stream):
    async with serving() as (engine, pool):
        engine.edit = edit
        with pytest.raises(EngineFault, match=cause):
            await sample(pool, stream=stream)


async def test_the_watermark_is_off_and_an_interval_is_sent_if_there_is_one():
    async with serving() as (engine, pool):
        for interval in (1, 8):
            await sample(pool, stream=True, stream_interval=interval)
    sent = [(one.sampling["watermarking"], one.sampling.get("stream_interval")) for one in engine.log]
    assert sent == [(False, None), (False, 8)]


@releases
@pytest.mark.parametrize("stream", [False, True])
async def test_an_adapter_is_sampled_only_while_it_is_loaded(release, stream):
    async with serving(release=release) as (engine, pool):
        for name in ("step-1", "policy"):
            with pytest.raises(UnknownAdapter, match=name):
                await sample(pool, adapter=name, stream=stream)
        engine.loras = ["step-1"]
        await sample(pool, adapter="step-1", stream=stream)
        await sample(pool, stream=stream)
        engine.loras = []
        with pytest.raises(UnknownAdapter, match="step-1"):
            await sample(pool, adapter="step-1", stream=stream)
        assert await pool.ready()
    assert [exchange.body.get("model") for exchange in engine.log] == ["step-1", None]


async def test_a_worker_that_answers_to_any_name_gets_no_adapters_requests():
    async with serving(loras=["step-1"]) as (engine, pool):
        engine.checks_names = False
        for name, cause in (("step-1", "VLLM_SKIP_MODEL_NAME_VALIDATION"), ("other", "Load it")):
            with pytest.raises(UnknownAdapter, match=cause):
                await sample(pool, adapter=name, stream=True)
    assert asked(engine) == []


async def test_an_answer_from_another_model_is_not_taken_for_the_adapters():
    async with serving(loras=["step-1"]) as (engine, pool):
        engine.edit = lambda event: event.update(model="policy")
        with pytest.raises(UnknownAdapter, match="another model"):
            await sample(pool, adapter="step-1")


async def test_sessions_of_an_adapter_share_prefixes_only_under_a_salt():
    cases = [("a", None), ("a", None), ("b", None), ("c", "run/1"), ("d", "run/1"), ("e", "run/2")]
    async with serving(loras=["lora"]) as (engine, pool):
        for session, salt in cases:
            await sample(pool, adapter="lora", session_id=session, cache_salt=salt)
        await sample(pool, session_id="f")
    *salts, without_adapter = [exchange.body.get("cache_salt") for exchange in engine.log]
    assert [salts.index(salt) for salt in salts] == [0, 0, 2, 3, 3, 5]
    assert without_adapter is None not in salts


@pytest.mark.parametrize(
    ("special", "spelled", "fits"),
    [("as ours", True, True), ("as text", True, True), ("as text", False, False), ("moved", True, False)],
)
async def test_a_tokenizer_that_takes_special_tokens_for_text_is_asked_to_spell_them(
    start_gateway, special, spelled, fits
):
    ours = tokenizer_of("smollm2")

    def tokenize(text):
        ids = ours.encode(text, add_special_tokens=False).ids
        if "<|" not in text or special == "as ours":
            return ids
        return list(text.encode()) if special == "as text" else [*ids[:-1], ids[-1] + 1]

    def spell(ids):
        return ours.decode(ids, skip_special_tokens=False) if spelled else "<unused>"

    async with ScriptedVllm(tokenize=tokenize, spell=spell) as engine:
        if fits:
            async with start_gateway("smollm2", engine=engine) as gateway:
                assert (await gateway.request("GET", "/readyz")).status == 200
        else:
            with pytest.raises(StartupError, match="another tokenizer"):
                async with start_gateway("smollm2", engine=engine):
                    pass


async def test_what_a_raw_worker_cannot_sample_goes_to_another():
    async with (
        ScriptedVllm(mode="raw_logprobs") as raw,
        ScriptedVllm(mode="processed_logprobs", script=lambda _: [5, 2]) as processed,
        EnginePool([raw.url, processed.url]) as pool,
    ):
        raw.script = processed.script
        await pool.describe()
        assert (await sample(pool, temperature=0.7, worker=raw.url)).ids == [5, 2]
    assert asked(raw) == []
