"""What the pool needs of any engine. The ids are SmolLM2's, and the scripted engines play that model."""

import asyncio
from contextlib import aclosing
from dataclasses import dataclass
from uuid import uuid4

import aiohttp
import pytest

from gateway_service.engines.pool import EnginePool
from gateway_service.errors import ContextOverflow, FallenBack, Unavailable
from gateway_service.settings import Settings
from tests.engines.support import CONTEXT_LENGTH, generation, join, sample, spans

# "Say hello." gets "Hello! How can I help you today?", and "Tell a long story." gets "Once upon a time, ..."
HELLO = [1, 4093, 198, 36218, 15876, 30, 2, 198, 1, 520, 9531, 198]
HELLO_REPLY = [19556, 17, 1073, 416, 339, 724, 346, 1834, 47, 2]
STORY = [1, 4093, 198, 31530, 253, 986, 1977, 30, 2, 198, 1, 520, 9531, 198]
STORY_OPENING = [6403, 1980, 253, 655, 28, 665, 436, 253, 1805, 8180, 3365, 14176]

INTERVAL = Settings.stream_interval

streamed_and_whole = pytest.mark.parametrize("stream", [True, False], ids=["streamed", "whole"])


@dataclass
class EngineUnderTest:
    """An engine as a trainer reaches it."""

    url: str
    api_key: str | None = None
    admin_key: str | None = None
    worker_url: str | None = None
    has_version_spans: bool = True
    """Without them, a whole reply has only the label of the weights at its end."""

    async def call(self, method, path, body=None, key=None):
        url, headers = (self.worker_url or self.url) + path, {"Authorization": f"Bearer {key}"}
        async with aiohttp.request(method, url, json=body, headers=headers if key else {}) as response:
            assert response.status == 200, await response.text()
            return await response.json()

    async def admin(self, path, **body):
        return await self.call("POST", path, body, self.admin_key)

    async def label(self):
        """Gives the weights a new label."""
        version = uuid4().hex
        await self.admin("/update_weight_version", new_version=version, abort_all_requests=False)
        return version

    async def running(self, count, seconds=60):
        async with asyncio.timeout(seconds):
            while True:
                [load] = (await self.call("GET", "/v1/loads", key=self.api_key))["loads"]
                if load["num_running_reqs"] == count:
                    return
                await asyncio.sleep(0.02)


class EngineContract:
    @pytest.fixture
    async def pool(self, engine):
        async with EnginePool([engine.url], api_key=engine.api_key) as pool:
            await pool.verify("Hello!", HELLO_REPLY[:2])
            yield pool

    async def test_the_context_length_is_known(self, pool):
        assert pool.context_length == CONTEXT_LENGTH

    async def test_whole_and_streamed_replies_agree_with_each_other_and_with_scoring(self, pool):
        whole, streamed = await asyncio.gather(
            *(sample(pool, HELLO, temperature=0, top_logprobs=2, stream=stream) for stream in (False, True))
        )
        scores = await pool.score(HELLO + HELLO_REPLY, len(HELLO))
        for reply in (whole, streamed):
            assert (reply.ids, reply.finish.reason) == (HELLO_REPLY, "stop_token")
            assert reply.logprobs == pytest.approx(scores, abs=1e-3)
            assert [top[0] for top in reply.alternatives] == list(zip(reply.ids, reply.logprobs, strict=True))
            assert {len(top) for top in reply.alternatives} == {2}

    async def test_a_stop_string_ends_with_the_token_that_completes_it(self, pool):
        reply = await sample(
            pool, HELLO, temperature=0, stop=("! Ho",), stream=True, stream_interval=INTERVAL
        )
        assert (reply.ids, reply.finish.reason) == (HELLO_REPLY[:3], "stop_string")

    async def test_the_longest_prompt_is_sampled_to_the_end_of_its_room(self, pool):
        prompt = (STORY * CONTEXT_LENGTH)[-(CONTEXT_LENGTH - 7) :]
        reply = await sample(pool, prompt, temperature=0, max_tokens=5)
        assert (len(reply.ids), reply.finish.reason) == (5, "length")

    @streamed_and_whole
    async def test_a_prompt_that_does_not_fit_is_an_overflow(self, pool, stream):
        with pytest.raises(ContextOverflow, match=r"too long: 265 tokens > 25[06] maximum"):
            await sample(pool, [5] * (CONTEXT_LENGTH + 9), max_tokens=1, stream=stream)

    @streamed_and_whole
    async def test_cancelling_stops_the_generation(self, engine, pool, stream):
        options = {"temperature": 0, "max_tokens": 240, "stream": stream, "stream_interval": INTERVAL}
        request = asyncio.create_task(sample(pool, STORY, **options))
        await engine.running(1)
        request.cancel()
        await self.assert_stops_early(engine, pool)

    async def assert_stops_early(self, engine, pool):
        """Counted in the engine's own steps, not in seconds: a later, shorter request is left alone."""
        async with aclosing(
            pool.generate(generation(STORY, temperature=0, max_tokens=200, stream=True))
        ) as later:
            # By its third step the later request is surely in the engine's count.
            await anext(later), await anext(later)
            async for chunk in later:
                assert not chunk.finish, "The abandoned generation went on."
                [load] = (await engine.call("GET", "/v1/loads", key=engine.api_key))["loads"]
                if load["num_running_reqs"] + load["num_waiting_reqs"] == 1:
                    break
        await engine.running(0)

    @pytest.mark.parametrize("mode", ["abort", "in_place", "retract"])
    async def test_a_weight_update_leaves_one_whole_reply_with_its_versions(self, engine, pool, mode):
        options, old = {"temperature": 0, "max_tokens": len(STORY_OPENING)}, await engine.label()
        whole = asyncio.create_task(sample(pool, STORY, **options))
        await engine.running(1)
        asked = generation(STORY, stream=True, stream_interval=INTERVAL, **options)
        async with aclosing(pool.generate(asked)) as stream:
            first = await anext(stream)
            await engine.admin("/pause_generation", mode=mode)
            try:
                new = await engine.label()
                assert await pool.ready()
            finally:
                await engine.admin("/continue_generation")
            streamed = join([first, *[chunk async for chunk in stream]])
        scores = await pool.score(STORY + STORY_OPENING, len(STORY))
        for reply in (await whole, streamed):
            assert (reply.ids, reply.finish.reason) == (STORY_OPENING, "length")
            assert reply.logprobs == pytest.approx(scores, abs=1e-3)
            if not (engine.has_version_spans or reply is streamed or mode == "abort"):
                assert spans(reply) == [(new, 0, len(STORY_OPENING))]
                continue
            seam = spans(reply)[0][2]
            assert spans(reply) == [(old, 0, seam), (new, seam, len(STORY_OPENING))]
            assert reply.finish.resumed_tokens == (seam if mode == "abort" else 0)

    async def test_weights_that_a_session_has_left_behind_do_not_sample(self, engine, pool):
        options = {"temperature": 0, "max_tokens": 1, "weight_version": "step-2"}
        await engine.admin("/update_weight_version", new_version="step-3")
        assert (await sample(pool, HELLO, **options)).ids == HELLO_REPLY[:1]
        assert await pool.latest_weights() == "step-3"
        await engine.admin("/update_weight_version", new_version="default")
        with pytest.raises(FallenBack):
            await sample(pool, HELLO, **options)

    @streamed_and_whole
    async def test_an_abort_fails_a_generation_that_opted_out(self, engine, pool, stream):
        request = asyncio.create_task(sample(pool, STORY, temperature=0, resume=False, stream=stream))
        await engine.running(1)
        await engine.admin("/update_weight_version", new_version="aborting")
        with pytest.raises(Unavailable, match="on_abort"):
            await request
        await engine.running(0)
