"""A replica that was away finds work whose agent has left, before its event loop tells of the hang-up."""

import asyncio
import json
import socket
import struct
import sys
from urllib.parse import urlsplit

import pytest

from gateway_service.runtime import control
from gateway_service.runtime.replica import SessionCache
from gateway_service.turn.sampler import Sampler
from tools.support.gateway import system, trained_ids, user

pytestmark = pytest.mark.skipif(sys.platform != "linux", reason="Only Linux tells the state of a connection.")

HI = [user("Hi.")]


def send(session, messages=HI):
    """Gives what the balancer does to the request when it gives up on the replica."""
    body = json.dumps({"model": "policy", "messages": messages})
    client = socket.create_connection(("127.0.0.1", urlsplit(session.base_url).port))
    client.setsockopt(socket.SOL_SOCKET, socket.SO_LINGER, struct.pack("ii", 1, 0))
    head = f"POST {session.path}/v1/chat/completions HTTP/1.1\r\nHost: x\r\nContent-Length: {len(body)}"
    client.sendall(f"{head}\r\n\r\n{body}".encode())
    return client.close


async def until_counted(gateway, metric):
    async with asyncio.timeout(30):
        while not await gateway.metric(metric):
            await asyncio.sleep(0.01)


async def outcome_of(session):
    outcome = await session.finalize()
    assert (outcome["incidents"], outcome.get("limit")) == ({}, None)
    return [(row.kind, trained_ids(row)) for row in await session.rows()]


async def test_a_reply_for_an_agent_that_has_left_is_not_stored(start_gateway, monkeypatch):
    async with start_gateway() as gateway:
        session, parse = await gateway.session(), Sampler.parse
        gateway.say("Lost.")
        monkeypatch.setattr(Sampler, "parse", lambda *arguments: cut() or parse(*arguments))
        cut = send(session)
        await until_counted(gateway, "gateway_hang_ups_total")
        assert await outcome_of(session) == []


@pytest.mark.parametrize("next_request", [HI, [user("Something else.")]])
async def test_one_that_is_stored_late_is_superseded(start_gateway, monkeypatch, next_request):
    monkeypatch.setattr("gateway_service.runtime.receipts.DELAY_SECONDS", 0)
    async with start_gateway() as gateway:
        session, commit = await gateway.session(), SessionCache.commit
        lost, answer = gateway.say("Lost."), gateway.say("Answer.")

        async def commit_late(*arguments):
            monkeypatch.setattr(SessionCache, "commit", commit)
            await session.chat(next_request)
            cut()
            await commit(*arguments)

        monkeypatch.setattr(SessionCache, "commit", commit_late)
        cut = send(session)
        await until_counted(gateway, "gateway_hang_ups_total")
        assert await outcome_of(session) == [("main", answer), ("superseded", lost)]


async def test_a_request_that_reads_its_session_after_its_retry_reaches_no_limit(start_gateway, monkeypatch):
    async with start_gateway() as gateway:
        session, open_for_agent = await gateway.session(max_turns=1), control.open_for_agent
        answer = gateway.say("Answer.")

        async def open_late(*arguments):
            monkeypatch.setattr(control, "open_for_agent", open_for_agent)
            await session.chat(HI)
            cut()
            return await open_for_agent(*arguments)

        monkeypatch.setattr(control, "open_for_agent", open_late)
        cut = send(session)
        await until_counted(gateway, 'gateway_errors_total{code="max_turns_exceeded"}')
        assert await outcome_of(session) == [("main", answer)]


async def test_the_turns_before_a_lost_reply_keep_their_row(start_gateway, monkeypatch):
    async with start_gateway() as gateway:
        session, commit = await gateway.session(), SessionCache.commit
        heard, messages = [], [system("Solve it."), *HI]
        for text in ("One.", "Two."):
            heard += gateway.say(text)
            messages += [await session.chat(messages), user("Go on.")]
        lost, title = gateway.say("Lost."), gateway.say("A title.")

        async def commit_late(*arguments):
            monkeypatch.setattr(SessionCache, "commit", commit)
            await session.chat([system("Give it a title."), *HI])
            cut()
            await commit(*arguments)

        monkeypatch.setattr(SessionCache, "commit", commit_late)
        cut = send(session, messages)
        await until_counted(gateway, "gateway_hang_ups_total")
        assert await outcome_of(session) == [("main", heard), ("branch", title), ("superseded", lost)]
