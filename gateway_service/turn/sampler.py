"""Samples one reply, and reads it as it comes."""

import time
from collections.abc import Awaitable, Callable, Sequence
from contextlib import aclosing
from functools import partial
from itertools import islice

from msgspec import Struct

from client_sdk.blobs import Blobs, StoredExperts
from client_sdk.columns import LOGPROBS
from client_sdk.records import FinishReason, Sampling
from gateway_service.core.conversation import Delta, Reply, TokenLogprob, TurnRequest
from gateway_service.core.routing import Routing
from gateway_service.core.tokens import TOP_LOGPROBS, UNCUT_LOGPROBS, SampledTokens
from gateway_service.engines.base import Finish, Generation
from gateway_service.engines.experts import WantedExperts
from gateway_service.engines.waiting import Wait
from gateway_service.errors import EngineFault
from gateway_service.runtime.gateway import Gateway
from gateway_service.runtime.replica import SessionCopy
from gateway_service.sessions.agents import adapter_of, is_trained
from gateway_service.turn.prompts import Prompt
from gateway_service.turn.stops import ReplyWatcher

Alternatives = Sequence[tuple[int, float]]

LARGE_EXPERTS_BYTES = 4 * 2**20
MOST_PARALLEL_TURNS = 256


class Completion(Struct, frozen=True):
    tokens: SampledTokens
    sampling: Sampling
    adapter: str | None
    finish: Finish
    seconds: float
    experts: StoredExperts | None
    blobs: Blobs
    stray_placeholder: bool


class Sampler:
    def __init__(
        self, gateway: Gateway, session: SessionCopy, request: TurnRequest, prompt: Prompt, sampling: Sampling
    ) -> None:
        codec, options, latest = gateway.codec, session.header.options, session.tree.latest
        self._gateway, self._request, self._prompt = gateway, request, prompt
        new_parser = partial(codec.parser, prompt.conversation, prompt.context, sampling.stop or ())
        self._parser = new_parser()
        trained = is_trained(options, prompt.match.agent)
        self._generation = Generation(
            prompt=prompt.json_parts,
            prompt_tokens=prompt.length,
            images=prompt.images.for_engine,
            sampling=sampling,
            adapter=adapter_of(options, prompt.match.agent),
            embedding_size=codec.embedding_size,
            stop_ids=codec.stop_ids,
            json_schema=prompt.context.json_schema,
            top_logprobs=request.top_logprobs or 0,
            stream=request.stream,
            stream_interval=gateway.settings.stream_interval,
            watcher=ReplyWatcher(codec, new_parser()) if sampling.stop else None,
            session_id=session.id,
            turn_id=request.id,
            cache_salt=options.cache_salt,
            resume=options.on_abort == "resume",
            worker=latest.worker if latest else None,
            experts=_wanted_experts(session.header.routing if trained else None, prompt),
            sampling_mask=trained and "sampling_mask" in options.record,
            weight_version=_expected_weights(gateway, session),
            session_began=session.header.created_at,
        )

    async def sample(self, emit: Callable[[list[Delta]], Awaitable[None]], wait: Wait) -> Completion:
        began = time.perf_counter()
        tokens, finish = SampledTokens(), None
        async with aclosing(self._gateway.engines.generate(self._generation, wait)) as chunks:
            async for chunk in chunks:
                tokens.extend(chunk.tokens)
                finish = chunk.finish
                await emit(self._parser.feed(chunk.tokens.ids))
        if finish is None:
            raise EngineFault("The engine ended a generation without finishing it.")
        generation, seconds = self._generation, time.perf_counter() - began
        experts, blobs = await self._stored(finish.experts)
        stray = any(token in tokens.ids for token in self._gateway.codec.vision.placeholder_ids)
        return Completion(
            tokens, generation.sampling, generation.adapter, finish, seconds, experts, blobs, stray
        )

    async def _stored(self, experts: bytes) -> tuple[StoredExperts | None, Blobs]:
        if (wanted := self._generation.experts) is None:
            return None, {}
        work = partial(wanted.routing.stored, experts)
        return await self._gateway.compute(work, large=len(experts) > LARGE_EXPERTS_BYTES)

    def parse(self, completion: Completion) -> tuple[list[Delta], Reply]:
        """The text that was held back until the end, and the whole reply."""
        parser, cut = self._parser, completion.finish.reason == "length"
        last_deltas, message = parser.finish(cut=cut)
        finish_reason: FinishReason = "tool_calls" if message.tool_calls else "stop"
        if cut and parser.stop_string is None:
            finish_reason = "length"
        return last_deltas, Reply(
            message=message,
            finish_reason=finish_reason,
            malformed=parser.malformed,
            stop_string=parser.stop_string,
            prompt_tokens=self._prompt.length,
            cached_tokens=completion.finish.cached_tokens,
            completion_tokens=len(completion.tokens),
            logprobs=None if self._request.top_logprobs is None else self._token_logprobs(completion.tokens),
        )

    def _token_logprobs(self, tokens: SampledTokens) -> list[TokenLogprob]:
        def spelled(token_id: int, logprob: float, others: Alternatives = ()) -> TokenLogprob:
            token = self._gateway.codec.token_bytes(token_id)
            return TokenLogprob(token, logprob, [spelled(*other) for other in others])

        alternatives = tokens.columns.get(TOP_LOGPROBS, [()] * len(tokens))
        logprobs = tokens.columns.get(UNCUT_LOGPROBS, tokens.columns[LOGPROBS.name])
        return list(map(spelled, tokens.ids, logprobs, alternatives))


def _expected_weights(gateway: Gateway, session: SessionCopy) -> str | None:
    """A session that expects weights never goes back from those that it has been sampled from."""
    if (expected := session.header.options.weight_version) is None:
        return None
    # Of parallel turns, the last to end need not have had the latest weights.
    recent = islice(reversed(session.tree.turns.values()), MOST_PARALLEL_TURNS)
    sampled = (span.version for turn in recent for span in reversed(turn.weight_versions))
    return gateway.engines.latest_of(dict.fromkeys([*sampled, expected]))


def _wanted_experts(routing: Routing | None, prompt: Prompt) -> WantedExperts | None:
    """The parent has those of all its tokens but the last, which this prompt keeps or replaces."""
    if routing is None:
        return None
    parent_length = prompt.start + prompt.context.drops_last_id
    return WantedExperts(routing, parent_length - 1 if prompt.parent else 0)
