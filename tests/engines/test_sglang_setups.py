"""SGLang in each version, with each flag and behind each front that changes what the gateway must do."""

import pytest

from gateway_service.engines.pool import EnginePool
from gateway_service.engines.sglang import profile
from gateway_service.errors import ContextOverflow, InvalidRequest, StartupError, Unavailable, UnknownAdapter
from tests.engines.contract import streamed_and_whole
from tests.engines.scripted_sglang import SETUPS, OlderSglang, ScriptedSglang, UnderVerl
from tests.engines.support import pool_of, sample, until

DETERMINISTIC = {"enable_deterministic_inference": True}
in_each_setup = pytest.mark.parametrize("make", SETUPS.values(), ids=SETUPS)


@pytest.fixture(autouse=True)
def ask_again_at_once(monkeypatch):
    monkeypatch.setattr(profile, "SECONDS_BEFORE_ASKING_AGAIN", (0, 0))


def eagle(algorithm, top_k, steps, drafts):
    return {
        "speculative_algorithm": algorithm,
        "speculative_eagle_topk": top_k,
        "speculative_num_steps": steps,
        "speculative_num_draft_tokens": drafts,
    }


@in_each_setup
@streamed_and_whole
async def test_a_budget_that_does_not_fit_is_an_overflow(make, stream):
    async with pool_of(make()) as pool:
        assert pool.context_length == 256
        with pytest.raises(ContextOverflow, match="276 tokens > 256 maximum"):
            await sample(pool, [5] * 20, max_tokens=256, stream=stream)


@in_each_setup
@pytest.mark.parametrize(
    ("flags", "draft_tokens"),
    [
        (eagle("EAGLE", 4, 5, 8), 20),
        (eagle("EAGLE3", 1, 3, 4), 4),
        (eagle("EAGLE", 1, 3, 4) | {"speculative_adaptive": True}, 8),
        (eagle("NGRAM", 10, 1, 12), 0),
    ],
)
async def test_draft_tokens_come_off_the_context_length_once(make, flags, draft_tokens):
    async with pool_of(make(flags=flags, draft_tokens=draft_tokens)) as pool:
        assert pool.context_length == 256 - draft_tokens
        assert (await sample(pool, [5] * 20, max_tokens=pool.context_length - 20)).ids


async def test_a_small_cache_is_the_limit():
    engine = OlderSglang(flags=eagle("EAGLE", 1, 3, 4) | {"max_req_input_len": 94}, draft_tokens=4)
    async with pool_of(engine) as pool:
        assert pool.context_length == 100


@pytest.mark.parametrize("name", ["1.0", "0.5", "0.5 router", "verl"])
async def test_checks_and_probes_sample_nothing(name):
    async with pool_of(engine := SETUPS[name]()) as pool:
        for _ in range(12):
            assert await pool.ready()
    assert "/health" not in engine.paths
    assert engine.sampled == []


@in_each_setup
async def test_equal_requests_differ_under_deterministic_inference(make):
    async with pool_of(make(flags=DETERMINISTIC)) as pool:
        assert len({(await sample(pool)).ids[0] for _ in range(4)}) == 4
        assert len({(await sample(pool, seed=0)).ids[0] for _ in range(2)}) == 1


@pytest.mark.parametrize("name", ["1.0", "0.5", "1.0 router"])
async def test_a_worker_known_to_sample_at_random_gets_no_seed(name):
    async with pool_of(engine := SETUPS[name]()) as pool:
        await sample(pool)
    assert "sampling_seed" not in engine.log[-1].sampling


async def test_min_p_is_kept_from_the_version_that_it_would_stop():
    async with pool_of(engine := OlderSglang(flags=DETERMINISTIC)) as pool:
        with pytest.raises(InvalidRequest, match=r"`min_p`.*--enable-deterministic-inference"):
            await sample(pool, min_p=0.1)
        assert engine.log == []
    for engine in (OlderSglang(), ScriptedSglang(flags=DETERMINISTIC)):
        async with pool_of(engine) as pool:
            assert (await sample(pool, min_p=0.1)).ids


@pytest.mark.parametrize(
    ("flags", "named"),
    [
        ({"speculative_accept_threshold_single": 0.9}, "--speculative-accept-threshold-single"),
        ({"speculative_accept_threshold_acc": 0}, "--speculative-accept-threshold-acc"),
        ({"watermark_default_enabled": True}, "default_enabled in --watermark-config"),
        ({"watermark_enforce_all": True}, "enforce_all in --watermark-config"),
        *(
            ({"preferred_sampling_params": {"top_p": 0.5, key: 1}}, f"{key} in --preferred-sampling-params")
            for key in ("stop", "logit_bias", "ignore_eos", "sampling_seed", "min_new_tokens", "a_new_key")
        ),
    ],
)
async def test_a_flag_that_changes_sampling_is_refused_by_name(flags, named):
    async with ScriptedSglang(flags=flags) as engine, EnginePool([engine.url]) as pool:
        with pytest.raises(StartupError, match=f"runs with {named}"):
            await pool.describe()
        with pytest.raises(InvalidRequest, match=named):
            await pool.admit(engine.url)


@in_each_setup
async def test_preferences_are_refused_unless_each_request_overrides_them(make):
    overridden = {"temperature": 0.3, "top_k": 2, "max_new_tokens": 1, "stop_token_ids": [9]}
    flags = {"preferred_sampling_params": overridden, "enable_watermark": True}
    async with pool_of(engine := make(flags=flags | {"speculative_accept_threshold_acc": 1.0})) as pool:
        await sample(pool, stop_ids=[])
        assert overridden.keys() <= engine.log[-1].sampling.keys()
        overridden["stop_regex"] = "."
        with pytest.raises(InvalidRequest, match="stop_regex in --preferred-sampling-params"):
            await pool.admit(engine.url)


async def test_verls_worker_is_no_router_and_gets_no_stop_string():
    async with pool_of(engine := UnderVerl()) as pool:
        await sample(pool, logit_bias={5: 1.0})
        with pytest.raises(InvalidRequest, match="--skip-tokenizer-init"):
            await sample(pool, stop=("!",))
    assert engine.log[-1].sampling["logit_bias"] == {"5": 1.0}


async def test_verls_worker_may_have_a_tokenizer_even_if_that_fails_for_a_moment():
    engine = UnderVerl(skip_tokenizer=False)
    engine.failures["/tokenize"] = 2
    async with engine, EnginePool([engine.url]) as pool:
        assert (await sample(pool, stop=("!",))).ids
        with pytest.raises(StartupError, match="another tokenizer"):
            await pool.verify("Hello", [8])


async def test_settings_that_fail_for_a_moment_are_still_read():
    engine = ScriptedSglang(flags={"watermark_enforce_all": True})
    engine.failures["/server_info"] = 2
    async with engine, EnginePool([]) as pool:
        with pytest.raises(InvalidRequest, match="--watermark-config"):
            await pool.admit(engine.url)


@pytest.mark.parametrize(("path", "named"), [("/server_info", "--watermark"), ("/tokenize", "tokenizer")])
async def test_a_route_that_mends_later_is_read_then(path, named):
    engine = UnderVerl(flags={"watermark_enforce_all": True})
    async with engine, EnginePool([engine.url], wait_seconds=0.4) as pool:
        await pool.verify("Hello", [8])
        engine.failures[path] = 0
        await until(lambda: pool.workers()[0].state == "unfit")
        assert named in pool.workers()[0].problem


async def test_a_worker_whose_other_routes_fail_too_is_not_taken_for_verls():
    async with UnderVerl() as engine, EnginePool([]) as pool:
        engine.failures["/get_model_info"] = 1
        with pytest.raises(Unavailable, match="status 500"):
            await pool.admit(engine.url)
        assert (await pool.admit(engine.url)).context_length == 256


@in_each_setup
@streamed_and_whole
async def test_an_adapter_is_asked_for_by_name_and_an_unknown_one_samples_nothing(make, stream):
    async with pool_of(engine := make(adapters=["policy"])) as pool:
        engine.log.clear()
        with pytest.raises(UnknownAdapter, match=r"'runs/other'\. Load it"):
            await sample(pool, adapter="runs/other", stream=stream)
        await sample(pool, adapter="policy", stream=stream)
        await sample(pool, stream=stream)
    assert [exchange.body.get("lora_path") for exchange in engine.sampled] == ["policy", None]


@in_each_setup
async def test_an_adapter_on_a_worker_without_lora_names_the_flag(make):
    async with pool_of(make()) as pool:
        with pytest.raises(UnknownAdapter, match=r"'policy'.*--enable-lora"):
            await sample(pool, adapter="policy")


@pytest.mark.parametrize(
    ("options", "remedy"), [({}, "--enable-lora"), ({"router": True, "adapters": ["policy"]}, "router drops")]
)
async def test_an_adapter_is_not_sent_where_it_would_be_ignored(options, remedy):
    engine = OlderSglang(**options)
    engine.drops_adapters = True
    async with pool_of(engine) as pool:
        with pytest.raises(UnknownAdapter, match=remedy):
            await sample(pool, adapter="policy")
        assert engine.sampled == []
        assert (await sample(pool)).ids


@pytest.mark.parametrize(
    "message",
    [
        "The following requested LoRA adapters are not loaded: policy\nLoaded adapters: odict_keys([]).",
        "LoRA adapter policy was loaded from tensors and is no longer loaded; load it from tensors again.",
        "Failed to implicitly load LoRA adapter policy: No such folder: /srv/adapters",
    ],
)
async def test_an_adapter_that_was_unloaded_is_unknown(message):
    async with pool_of(engine := OlderSglang(adapters=["policy"])) as pool:
        engine.problem_with = lambda exchange: message
        with pytest.raises(UnknownAdapter, match=r"named 'policy'\. Load it under that name\.$"):
            await sample(pool, adapter="policy", stream=True)


async def test_the_gateways_stream_interval_reaches_the_engine(start_gateway):
    async with start_gateway(stream_interval=8) as gateway:
        gateway.say("Hello.")
        await (await gateway.session()).ask([{"role": "user", "content": "Hi."}], stream=True)
        assert gateway.engine.log[-1].sampling["stream_interval"] == 8


async def test_settings_that_cannot_be_read_are_not_taken_for_a_routers():
    async with (
        ScriptedSglang(flags={"speculative_num_steps": [1, 3]}) as engine,
        EnginePool([engine.url]) as pool,
    ):
        with pytest.raises(StartupError, match="speculative_num_steps"):
            await pool.describe()
