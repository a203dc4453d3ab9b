"""A short episode on a real engine, which then scores the row as a trainer would."""

from statistics import fmean
from typing import Any

from msgspec.structs import replace

from client_sdk.columns import LOGPROBS
from client_sdk.records import NEUTRAL_SAMPLING
from gateway_service.check.findings import Finding
from gateway_service.codec import Codec, Context
from gateway_service.core.conversation import Conversation, Message
from gateway_service.engines.base import Chunk, Generation
from gateway_service.engines.pool import EnginePool
from gateway_service.errors import GatewayError, StartupError

QUESTIONS = ["Name three animals.", "Which of them is the largest?", "Say that in French."]
SAMPLING = replace(NEUTRAL_SAMPLING, max_tokens=24)
WAIT_SECONDS = 60

# Any language model finds this likely, unless the ids mean other words to it.
COMMONPLACE = (
    "The days of the week are Monday, Tuesday, Wednesday, Thursday, Friday, Saturday and Sunday. "
    "The months of the year are January, February, March, April, May, June, July and August."
)
LEAST_MEAN_LOGPROB = -4.0


async def check_engine(
    codec: Codec,
    url: str,
    api_key: str | None,
    tolerance: float,
    template_kwargs: dict[str, Any] | None = None,
) -> list[Finding]:
    async with EnginePool([url], api_key=api_key, wait_seconds=WAIT_SECONDS) as engine:
        model = (await engine.describe()).model
        try:
            await engine.verify(COMMONPLACE, codec.encode(COMMONPLACE))
            vocabulary = await _vocabulary(codec, engine, model)
            return (
                [vocabulary]
                if vocabulary.verdict == "FAIL"
                else [vocabulary, await _logprobs(codec, engine, tolerance, template_kwargs or {})]
            )
        except (GatewayError, StartupError) as error:
            return [Finding("engine", "FAIL", str(error))]


async def _vocabulary(codec: Codec, engine: EnginePool, model: str | None) -> Finding:
    mean = fmean(await engine.score(codec.encode(COMMONPLACE), 1))
    detail = f"serves {model or 'an unnamed model'}; plain English has a mean logprob of {mean:.2f}"
    if mean < LEAST_MEAN_LOGPROB:
        return Finding("engine", "FAIL", f"{detail}, so it has another vocabulary or broken weights")
    return Finding("engine", "ok", detail)


async def _logprobs(codec: Codec, engine: EnginePool, tolerance: float, kwargs: dict[str, Any]) -> Finding:
    row, recorded = await _run(codec, engine, kwargs)
    start = min(recorded)
    scores = dict(enumerate(await engine.score(row, start), start))
    worst = max(recorded, key=lambda at: abs(recorded[at] - scores[at]))
    difference = abs(recorded[worst] - scores[worst])
    detail = f"largest difference {difference:.2g} over {len(recorded)} sampled tokens"
    if difference <= tolerance:
        return Finding("logprobs", "ok", detail)
    at = next(at for at in recorded if abs(recorded[at] - scores[at]) > tolerance)
    token = f"{row[at]}={codec.decode([row[at]])!r}"
    return Finding(
        "logprobs",
        "FAIL",
        f"{detail}; first at token {at}, {token}: sampled {recorded[at]:.4f}, scored {scores[at]:.4f}",
    )


async def _run(
    codec: Codec, engine: EnginePool, kwargs: dict[str, Any]
) -> tuple[list[int], dict[int, float]]:
    """The row, and the logprob at each of its sampled places. It ends early if the template forks."""
    row: list[int] = []
    recorded: dict[int, float] = {}
    conversation = Conversation(messages=[Message("user", QUESTIONS[0])], template_kwargs=kwargs)
    context: Context | None = codec.start(conversation)
    for question in [*QUESTIONS[1:], "Thanks."]:
        if context is None:
            break
        if context.drops_last_id:
            del recorded[len(row) - 1], row[-1]
        row += context.ids
        chunk = await _sample(codec, engine, row)
        recorded.update(enumerate(chunk.tokens.columns[LOGPROBS.name], len(row)))
        row += chunk.tokens.ids
        parser = codec.parser(conversation, context)
        parser.feed(chunk.tokens.ids)
        _, reply = parser.finish(cut=len(chunk.tokens.ids) == SAMPLING.max_tokens)
        conversation = replace(
            conversation, messages=[*conversation.messages, reply, Message("user", question)]
        )
        first_new = len(conversation.messages) - 1
        context = codec.extend(
            conversation, first_new, reply_prefix=context.reply_prefix, sampled=chunk.tokens.ids, reply=reply
        )
    return row, recorded


async def _sample(codec: Codec, engine: EnginePool, row: list[int]) -> Chunk:
    generation = Generation(
        prompt=[",".join(map(str, row)).encode()], sampling=SAMPLING, stop_ids=codec.stop_ids
    )
    (chunk,) = [chunk async for chunk in engine.generate(generation)]
    return chunk
