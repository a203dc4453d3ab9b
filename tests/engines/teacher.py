"""An episode of three turns with a fork, for a teacher on any real engine to score."""

from contextlib import asynccontextmanager

from client_sdk import GatewayClient, TaskResult
from gateway_service.server import running
from gateway_service.settings import Settings
from tests.engines.tiny_vision import data_url, row_logprobs
from tools.support.gateway import SessionUnderTest, assistant, connect, user

TOLERANCE = 1e-3
CALL = {"id": "call-1", "type": "function", "function": {"name": "look", "arguments": "{}"}}


@asynccontextmanager
async def gateway_of(folder, engine):
    async with running(Settings(model=folder, engines=(engine.url,), port=0)) as url, connect(url) as gateway:
        yield gateway


def shown(text, files):
    parts = [{"type": "image_url", "image_url": {"url": data_url(file)}} for file in files]
    return [{"type": "text", "text": text}, *parts] if files else text


async def forked_batch(gateway, files=()):
    """The first file is in a user's message, and the others in a tool's result."""

    async def play(*, session):
        agent = SessionUnderTest(gateway, session.session_id, session.base_url, "", session.api_key)
        opening = [user(shown("Name a colour, in Chinese (中文).", files[:1]))]
        opening.append(await agent.chat(opening))
        result = {"role": "tool", "tool_call_id": CALL["id"], "content": shown("A screen.", files[1:])}
        await agent.chat([*opening, user("Why?")])
        await agent.chat([*opening, user("Look."), assistant("") | {"tool_calls": [CALL]}, result])
        return TaskResult(reward=1.0)

    async with GatewayClient(gateway.url, gateway.admin_key) as client:
        batch = await client.run_batch([{}], play, n=2, sampling={"max_tokens": 6, "seed": 0}, select="all")
    for episode in batch.episodes:
        assert (len(episode.turns), len(episode.trajectories)) == (3, 2), episode
    return batch


def rows_of(batch):
    return [row for episode in batch.episodes for row in episode.trajectories]


def gap(model, row, logprobs, files=None):
    """From one forward pass of a tiny vision model."""
    return max(abs(a - b) for a, b in zip(row_logprobs(model, row, files), logprobs, strict=True))


def assert_taught_by(teacher, student, batch):
    rows = rows_of(batch)
    largest = max(gap(teacher, row, row.teacher_logprobs) for row in rows)
    print(f"Teacher's gap: {largest:.1e} over {sum(sum(row.response_mask) for row in rows)} tokens")
    assert largest < TOLERANCE
    assert max(gap(student, row, row.response_logprobs) for row in rows) < TOLERANCE
    assert min(gap(student, row, row.teacher_logprobs) for row in rows) > 10 * TOLERANCE
