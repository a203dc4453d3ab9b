"""Each stated limit gives a quick refusal, and leaves the session as it was."""

import asyncio
import re
import tracemalloc

import openai
import pytest

from client_sdk.records import FAULT_HEADER
from tests.gateway.agents import talk
from tools.support.gateway import assistant, user


async def announce(session, body_bytes):
    """Sends a request's headers, and no body."""
    reader, writer = await asyncio.open_connection(*session.gateway.url.removeprefix("http://").split(":"))
    head = f"POST {session.path}/v1/chat/completions HTTP/1.1\r\nHost: x\r\nContent-Length: {body_bytes}"
    writer.write(f"{head}\r\n\r\n".encode())
    session.gateway.cleanups.callback(writer.close)
    return asyncio.ensure_future(reader.readline())


async def test_a_large_body_is_refused_before_it_is_sent(session):
    assert b" 413 " in await (await announce(session, 2**25 + 1))


async def test_a_body_that_never_comes_is_given_up(session, monkeypatch):
    monkeypatch.setattr("gateway_service.http.exchange.BODY_SECONDS", 0.1)
    assert b" 408 " in await (await announce(session, 100))


async def test_one_session_cannot_take_a_whole_replica(gateway, session):
    answers = [await announce(session, 2**25) for _ in range(9)]
    [refused], _ = await asyncio.wait(answers, return_when=asyncio.FIRST_COMPLETED)
    assert b" 429 " in refused.result()
    await talk(await gateway.session(), [user("Hi.")], "One.")


async def post_in_chunks(session, padding, go_on):
    async def pieces():
        yield b'{"model": "policy", "messages": [{"role": "user", "content": "Hi."}]' + b" " * padding
        await go_on.wait()
        yield b"}"

    async with session.gateway.http.post(f"{session.base_url}/chat/completions", data=pieces()) as response:
        return response.status


async def test_small_bodies_with_no_stated_length_run_side_by_side(gateway, session):
    hold, go_on = asyncio.Event(), asyncio.Event()
    go_on.set()
    for _ in range(12):
        gateway.say("One.", hold=hold)
    asking = asyncio.gather(*(post_in_chunks(session, 0, go_on) for _ in range(12)))
    await gateway.engine.asked(12)
    hold.set()
    assert await asking == [200] * 12


async def test_a_body_with_no_stated_length_is_charged_as_it_arrives(gateway, session, monkeypatch):
    monkeypatch.setattr("gateway_service.http.load.SESSION_SHARE", 4)
    gateway.engine.script = lambda _: gateway.encode("Yes.<|im_end|>")
    go_on = asyncio.Event()
    asking = [asyncio.create_task(post_in_chunks(session, 3 * 2**20, go_on)) for _ in range(3)]
    refused, _ = await asyncio.wait(asking, timeout=30, return_when=asyncio.FIRST_COMPLETED)
    go_on.set()
    assert {task.result() for task in refused} == {429}
    assert 200 in await asyncio.gather(*asking)
    assert await post_in_chunks(session, 5 * 2**20, go_on) == 200


async def test_a_context_counts_again_for_each_row_that_holds_it(start_gateway):
    async with start_gateway(max_session_tokens=1000) as gateway:
        session = await gateway.session()
        history = [*await talk(session, [user(" word" * 300)], "One."), user("Vote.")]
        gateway.engine.script = lambda _: gateway.encode("Yes.<|im_end|>")
        assert [(await session.ask(history)).status for _ in range(4)] == [200, 200, 200, 400]


async def test_a_client_that_sends_all_before_it_reads_still_gets_the_refusal(start_gateway):
    async with start_gateway(max_body_bytes=1000) as gateway:
        session = await gateway.session()
        with pytest.raises(openai.APIStatusError, match="limit of 1000 bytes") as caught:
            await session.openai.chat.completions.create(model="policy", messages=[user("x" * 20_000_000)])
        assert caught.value.status_code == 413


async def test_a_body_with_no_stated_length_is_cut_off_at_the_limit(start_gateway):
    async def pieces():
        for _ in range(100):
            yield b" " * 100

    async with start_gateway(max_body_bytes=1000) as gateway:
        session = await gateway.session()
        async with gateway.http.post(f"{session.base_url}/chat/completions", data=pieces()) as response:
            assert response.status == 413


async def test_turns_and_tokens_of_a_session_are_limited(start_gateway):
    async with start_gateway(max_session_turns=2, max_session_tokens=100) as gateway:
        session = await gateway.session()
        too_long = await session.ask([user("word " * 100)])
        assert "limit of 100 tokens (--max-session-tokens)" in too_long.error["message"]
        await talk(session, [user("Hi.")], "One.", "Two.")
        refused = await session.ask([user("Hi.")])
        assert (refused.status, refused.error["code"]) == (400, "session_limit_exceeded")
        assert (await session.rows())[0].num_turns == 2


async def test_load_past_the_limit_is_told_to_retry(start_gateway):
    async with start_gateway(max_requests=1) as gateway:
        session = await gateway.session()
        gateway.say("One.", hold=(hold := asyncio.Event()))
        first = asyncio.create_task(session.chat([user("Hi.")]))
        await gateway.engine.asked()
        refused = await session.ask([user("Hi.")])
        assert (refused.status, refused.headers["retry-after"]) == (429, "1")
        assert (await gateway.request("GET", "/healthz")).status == 200
        hold.set()
        await talk(session, [user("Hi."), await first, user("More.")], "Two.")
        assert await gateway.metric('gateway_errors_total{code="too_many_requests"}') == 1


LONG = " word" * 20_000


async def hold_turn(session, messages, hold):
    gateway = session.gateway
    gateway.say("One.", hold=hold)
    asking = asyncio.create_task(session.chat(messages))
    await gateway.engine.asked(len(gateway.engine.log) + 1)
    return asking


async def test_requests_are_admitted_by_their_memory(start_gateway):
    async with start_gateway(max_in_flight_bytes=1_700_000) as gateway:
        hold, sessions = asyncio.Event(), [await gateway.session() for _ in range(4)]
        held = [await hold_turn(session, [user(LONG)], hold) for session in sessions[:2]]
        refused = await sessions[2].ask([user(LONG)])
        assert (refused.status, refused.headers["retry-after"]) == (429, "1")
        assert "--max-in-flight-bytes" in refused.error["message"]
        await talk(sessions[3], [user("Hi.")], "A small one still fits.")
        assert (await gateway.request("GET", f"{sessions[2].path}/rows")).json["incidents"] == {"capacity": 1}
        hold.set()
        await asyncio.gather(*held)
        await talk(sessions[2], [user(LONG)], "Two.")
        assert not (await sessions[2].finalize()).get("incidents")


@pytest.mark.parametrize("text", ["7" * 20_000, " " * 80_000 + "\N{PARTY POPPER}"], ids=["digits", "emoji"])
async def test_a_prompt_that_takes_more_than_its_body_tells_is_counted_in_full(start_gateway, text):
    async with start_gateway(max_in_flight_bytes=900_000) as gateway, asyncio.timeout(30):
        first, second, hold = await gateway.session(), await gateway.session(), asyncio.Event()
        asking = await hold_turn(first, [user(text)], hold)
        assert (await second.ask([user(text)], stream=True)).status == 429
        hold.set()
        await asking
        await talk(second, [user(text)], "Two.")
        assert not (await second.finalize()).get("incidents")


async def test_small_requests_side_by_side_are_not_blamed_for_the_memory_of_others(start_gateway):
    async with start_gateway(max_in_flight_bytes=1_150_000) as gateway:
        large, small, hold = await gateway.session(), await gateway.session(), asyncio.Event()
        held = [await hold_turn(large, [user("Hi." + " " * 220_000)], hold)]
        held += [await hold_turn(small, [user(f"Vote {number}.")], hold) for number in range(3)]
        refused = await small.ask([user("Vote again.")])
        hold.set()
        await asyncio.gather(*held)
        assert (refused.status, refused.headers.get(FAULT_HEADER)) == (429, None)


async def test_few_large_bodies_are_awaited_after_their_refusal(start_gateway, monkeypatch):
    monkeypatch.setattr("gateway_service.http.agent.REFUSED_BODY_SECONDS", 600)
    async with start_gateway(max_in_flight_bytes=1) as gateway, asyncio.timeout(10):
        asking = await hold_turn(await gateway.session(), [user("Hi.")], hold := asyncio.Event())
        answers = [await announce(await gateway.session(), 2**25) for _ in range(3)]
        assert b" 429 " in await next(asyncio.as_completed(answers))
        hold.set()
        await asking


async def test_a_small_request_counts_for_the_large_session_that_it_holds(start_gateway):
    async with start_gateway(max_in_flight_bytes=300_000) as gateway:
        large, other, hold = await gateway.session(), await gateway.session(), asyncio.Event()
        await talk(large, [user(LONG)], "Alone, it may pass the limit.")
        asking = await hold_turn(large, [user("Hi.")], hold)
        assert (await other.ask([user("Hi.")])).status == 429
        hold.set()
        await asking
        await talk(other, [user("Hi.")], "Two.")


@pytest.mark.parametrize("stream", [False, True])
async def test_a_waiting_request_keeps_no_body_and_no_list_of_ids(gateway, session, stream):
    history = await talk(session, [user("Hi.")], "One.")
    gateway.say("One.", hold=(hold := asyncio.Event()))
    tracemalloc.start()
    try:
        asking = asyncio.create_task(session.ask([*history, user(LONG)], user="x" * 500_000, stream=stream))
        await gateway.engine.asked(2)
        ours = tracemalloc.take_snapshot().filter_traces([tracemalloc.Filter(True, "*/gateway_service/*")])
    finally:
        tracemalloc.stop()
    hold.set()
    assert (await asking).status == 200
    # The text, and the ids packed and as JSON.
    assert sum(trace.size for trace in ours.traces) < len(LONG) + 20_000 * (4 + 5) + 80_000


async def test_large_prompts_give_the_same_rows(gateway, session):
    text = " ".join(map(str, range(20_000)))
    history = await talk(session, [user("Hi.")], "One.")
    padding = {"user": "x" * 2**20}
    await talk(session, [*history, user(text)], "Two.", **padding)
    [row] = await session.rows()
    assert gateway.decode(row.response_ids) == (
        f"One.<|im_end|>\n<|im_start|>user\n{text}<|im_end|>\n<|im_start|>assistant\nTwo.<|im_end|>"
    )


async def test_a_body_of_too_many_values_is_refused_but_commas_in_text_are_not_values(gateway, session):
    tool = {"type": "function", "function": {"name": "f", "parameters": {"enum": [[]] * 300_000}}}
    assert "more than 500000 values" in (await session.ask([user("Hi.")], tools=[tool])).error["message"]
    await talk(session, [user("Hi.")], "One.", user='\\",[{' * 300_000)


@pytest.mark.parametrize(
    "place",
    [
        lambda text: {"messages": [user(text)]},
        lambda text: {"messages": [user("Hi."), assistant(text)], "continue_final_message": True},
        lambda text: {"messages": [user("Hi.")], "tools": [{"function": {"name": "f", "description": text}}]},
    ],
    ids=["message", "prefill", "tool"],
)
async def test_a_prompt_far_over_the_limit_is_told_about_how_long_it_is(gateway, place):
    session = await gateway.session(max_context_tokens=1000)
    message = (await session.ask(**place(" word" * 1_000_000))).error["message"]
    tokens = int(re.match(r"prompt is too long: (\d+) tokens > 999 maximum", message)[1])
    assert tokens == pytest.approx(1_000_000, rel=0.01)


async def test_a_huge_message_gets_the_overflow_error_without_being_decoded(session):
    refused = await session.ask([{"role": "no such role", "content": "x" * 9 * 2**20}])
    assert refused.error["code"] == "context_length_exceeded"
