"""A last reply that was asked for twice is a vote only if it was sent."""

import pytest
from starlette.requests import ClientDisconnect

from gateway_service.http.answer import Answer
from gateway_service.runtime.receipts import Receipts
from tools.support.gateway import trained_ids, user

HI = [user("Hi.")]


@pytest.mark.parametrize("in_redis", [False, True])
async def test_a_stored_reply_that_was_never_sent_shares_no_reward(
    start_gateway, redis_url, in_redis, monkeypatch
):
    async def die_before_the_reply(self, events):
        if events and hasattr(events[-1], "message"):
            raise ClientDisconnect

    monkeypatch.setattr("gateway_service.runtime.receipts.DELAY_SECONDS", 0.1)
    async with start_gateway(redis=redis_url if in_redis else None) as gateway:
        session = await gateway.session()
        vote, lost, answer = map(gateway.say, ["Vote.", "Lost.", "Answer."])
        await session.chat(HI)
        with monkeypatch.context() as dying:
            dying.setattr(Answer, "emit", die_before_the_reply)
            assert (await session.ask(HI)).status == 500
        await session.chat(HI)
        rows = [(row.kind, trained_ids(row)) for row in await session.rows()]
    assert rows == [("main", answer), ("branch", vote), ("superseded", lost)]


async def test_a_vote_that_another_replica_has_just_sent_is_waited_for(start_gateway, redis_url, monkeypatch):
    async def stall(self, session_id):
        pass

    monkeypatch.setattr(Receipts, "write_soon", stall)
    monkeypatch.setattr("gateway_service.runtime.receipts.DELAY_SECONDS", 60)
    async with start_gateway(redis=redis_url) as one, start_gateway(redis=redis_url) as other:
        session = await one.session()
        for text in ("Yes.", "No."):
            one.say(text)
            await session.chat(HI)
        assert [row.kind for row in await session.on(other).rows()] == ["main", "branch"]


async def test_votes_do_not_wait_for_a_later_write_that_a_crash_would_take(
    start_gateway, redis_url, monkeypatch
):
    monkeypatch.setattr(Receipts, "unwritten_sessions", lambda self: [])
    async with start_gateway(redis=redis_url) as one, start_gateway(redis=redis_url) as other:
        session = await one.session()
        for text in ("Yes.", "No.", "Maybe."):
            one.say(text)
            await session.chat(HI)
        assert [row.kind for row in await session.on(other).rows()] == ["main", "branch", "branch"]
