"""A short episode on a real engine, which then scores the row as a trainer would."""

import base64
from collections.abc import Sequence
from concurrent.futures import ThreadPoolExecutor
from itertools import chain
from statistics import fmean
from typing import Any, NamedTuple

import msgspec

from client_sdk.records import Sampling, SessionOptions, Trajectory
from client_sdk.rows.building import rows_in
from gateway_service.check.findings import Finding
from gateway_service.codec import Codec
from gateway_service.core.conversation import Event, Reply, Started
from gateway_service.core.pixels import plain_png
from gateway_service.engines.pool import EnginePool
from gateway_service.errors import GatewayError, InvalidRequest, StartupError
from gateway_service.protocols import openai_chat
from gateway_service.protocols.base import Writer
from gateway_service.runtime import control, finalizing
from gateway_service.runtime.attempts import Attempt, Claim
from gateway_service.runtime.gateway import Gateway
from gateway_service.settings import Settings
from gateway_service.stores.memory import MemoryStore
from gateway_service.turn import take_turn
from gateway_service.turn.prompts import Received

QUESTIONS = ["Name three animals.", "Which of them is the largest?", "Say that in French."]
IMAGE_SIZES = [(320, 240), (100, 150)]
SAMPLING = Sampling(max_tokens=24)
# Ample for the episode, and needed where the engine names no context length.
CONTEXT_LENGTH = 8192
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
            if vocabulary.verdict == "FAIL":
                return [vocabulary]
            rows = await _record(codec, engine, template_kwargs or {}, QUESTIONS)
            findings = [vocabulary, await _logprobs(codec, engine, rows, tolerance)]
            if codec.vision.marker:
                findings.append(await _images(codec, engine, template_kwargs or {}))
            return findings
        except (GatewayError, StartupError) as error:
            return [Finding("engine", "FAIL", str(error))]


async def _vocabulary(codec: Codec, engine: EnginePool, model: str | None) -> Finding:
    mean = fmean(await engine.score(codec.encode(COMMONPLACE), 1))
    detail = f"serves {model or 'an unnamed model'}; plain English has a mean logprob of {mean:.2f}"
    if mean < LEAST_MEAN_LOGPROB:
        return Finding("engine", "FAIL", f"{detail}, so it has another vocabulary or broken weights")
    return Finding("engine", "ok", detail)


class _Agent:
    """Keeps each reply in its history."""

    def __init__(self) -> None:
        self.messages: list[dict[str, Any]] = []

    def ask(self, question: object) -> Received:
        self.messages.append({"role": "user", "content": question})
        return Received(msgspec.json.encode({"messages": self.messages}))

    def start(self, writer: Writer, started: Started, *, stream: bool) -> None:
        pass

    async def check_awaited(self) -> None:
        pass

    async def emit(self, events: Sequence[Event]) -> None:
        for event in events:
            if isinstance(event, Reply):
                self.messages.append({"role": "assistant", "content": event.message.text})


async def _images(codec: Codec, engine: EnginePool, template_kwargs: dict[str, Any]) -> Finding:
    """The gateway itself compares the engine's ids with its own, and each prompt's length."""
    urls = (f"data:image/png;base64,{base64.b64encode(plain_png(*size)).decode()}" for size in IMAGE_SIZES)
    questions = [[{"type": "image_url", "image_url": {"url": url}}] for url in urls]
    try:
        row, *_ = await _record(codec, engine, template_kwargs, questions)
    except InvalidRequest as refused:
        return Finding("images", "note", f"refused, so the model can be trained on text only. {refused}")
    counts = " and ".join(str(image.end - image.start) for image in row.images)
    sizes = " and ".join(f"{width}x{height}" for width, height in IMAGE_SIZES)
    return Finding("images", "ok", f"the engine keeps the ids around them; {sizes} take {counts} tokens")


async def _record(
    codec: Codec, engine: EnginePool, template_kwargs: dict[str, Any], questions: Sequence[object]
) -> list[Trajectory]:
    """One row, unless the template forks."""
    with ThreadPoolExecutor(1) as side_thread:
        gateway = Gateway(
            Settings(context_length=CONTEXT_LENGTH), "", codec, engine, MemoryStore(), side_thread
        )
        options = SessionOptions(sampling=SAMPLING, template_kwargs=template_kwargs)
        session_id, _ = await control.create(gateway, options)
        session = await control.open_for_agent(gateway, Claim(session_id))
        agent = _Agent()
        for question in questions:
            await take_turn(
                gateway, session, openai_chat.TURN, agent.ask(question), agent, Attempt(Claim(session_id))
            )
        async with finalizing.finalize(gateway, session_id) as outcome:
            blobs = await gateway.store.blobs(session_id, list(chain(*outcome.blob_batches)))
            return [row.packed().unpack(blobs) for row in rows_in(outcome.tree)]


class _Scored(NamedTuple):
    position: int
    token: int
    sampled: float
    scored: float

    @property
    def difference(self) -> float:
        return abs(self.sampled - self.scored)


async def _logprobs(codec: Codec, engine: EnginePool, rows: list[Trajectory], tolerance: float) -> Finding:
    tokens = [token for row in rows for token in await _scored(engine, row)]
    largest = max(token.difference for token in tokens)
    detail = f"largest difference {largest:.2g} over {len(tokens)} sampled tokens"
    if largest <= tolerance:
        return Finding("logprobs", "ok", detail)
    first = next(token for token in tokens if token.difference > tolerance)
    where = f"first at token {first.position}, {first.token}={codec.decode([first.token])!r}"
    return Finding(
        "logprobs", "FAIL", f"{detail}; {where}: sampled {first.sampled:.4f}, scored {first.scored:.4f}"
    )


async def _scored(engine: EnginePool, row: Trajectory) -> list[_Scored]:
    start = len(row.prompt_ids)
    scores = await engine.score(row.prompt_ids + row.response_ids, start)
    return [
        _Scored(start + at, row.response_ids[at], row.response_logprobs[at], scores[at])
        for at, trained in enumerate(row.response_mask)
        if trained
    ]
