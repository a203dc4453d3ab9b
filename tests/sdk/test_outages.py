import asyncio
import time
from contextlib import suppress
from itertools import pairwise

import msgspec
import pytest
from aiohttp import web
from aiohttp.test_utils import TestServer

from client_sdk import (
    CommandRunner,
    GatewayClient,
    GatewayRefusal,
    InfrastructureError,
    RolloutError,
    Session,
    TaskResult,
)
from client_sdk.runners import run_command
from tests.sdk.agents import ADMIN_KEY, chat, solve
from tests.sdk.proxy import client_through, is_create, is_finalize


@pytest.mark.parametrize("how", ["hang-up", "503"])
async def test_an_answer_lost_on_the_way_loses_no_episode(client, gateway, how):
    seen = []

    def lose_every_other(request):
        seen.append(request.path)
        if len(seen) % 2:
            return None
        if how == "hang-up":
            request.transport.abort()
        return web.Response(status=503, headers={"Retry-After": "0"})

    async with client_through(gateway, lose_every_other) as flaky:
        batch = await flaky.run_batch([{}], solve)
        await flaky.run_batch([], solve)
    assert (batch.episodes[0].status, batch.episodes[0].main.num_turns) == ("ok", 1)
    assert (seen.count("/sessions"), seen.count("/vocabulary")) == (2, 1)


@pytest.mark.parametrize("ending", [404, 503])
async def test_an_earlier_outage_costs_a_later_request_none_of_its_patience(client, gateway, ending):
    statuses = []

    def mishap(request):
        if is_finalize(request) and statuses:
            return web.Response(status=statuses.pop(0), headers={"Retry-After": "10"})
        return None

    async def runner(*, session):
        await chat(session)
        statuses[:] = [503, ending]
        with suppress(RolloutError):
            await flaky.finalize("another")
        await asyncio.sleep(0.3)
        statuses[:] = [503]
        return TaskResult(1)

    async with client_through(gateway, mishap, patience=0.2) as flaky:
        episode = await flaky.run_episode({}, runner)
    assert (episode.error, episode.reward_score, statuses) == (None, 1, [])


@pytest.mark.parametrize("status", [503, 403, 404, 200])
async def test_a_session_whose_rows_were_not_fetched_is_kept(client, gateway, status, caplog):
    def mishap(request):
        return web.Response(status=status) if is_finalize(request) else None

    async with client_through(gateway, mishap, patience=0) as flaky:
        episode = await flaky.run_episode({}, solve)
        async with flaky.session() as by_hand:
            await chat(by_hand)
            with pytest.raises(RolloutError):
                await flaky.finalize(by_hand)
    assert episode.status == "failed"
    for session_id in (episode.session_id, by_hand.session_id):
        assert [row.num_turns for row in await client.finalize(session_id)] == [1]
        assert f"{session_id} is kept" in caplog.text
        await gateway.request("DELETE", f"/sessions/{session_id}")


async def test_a_session_is_deleted_once_a_second_finalize_has_its_rows(client, gateway):
    answers = [web.Response(status=503), None]
    async with (
        client_through(
            gateway, lambda one: answers.pop(0) if is_finalize(one) else None, patience=0
        ) as flaky,
        flaky.session() as session,
    ):
        with pytest.raises(InfrastructureError):
            await flaky.finalize(session)
        await flaky.finalize(session)
    assert await client.list_sessions() == []


@pytest.mark.parametrize("status", [403, 404])
@pytest.mark.parametrize("body", [{}, {"error": {"message": "No", "code": "no"}}])
async def test_a_refused_create_fails_only_its_episode_once_one_has_succeeded(client, gateway, status, body):
    refused = iter([True, False, True, False])

    def mishap(request):
        return web.json_response(body, status=status) if is_create(request) and next(refused) else None

    async with client_through(gateway, mishap, patience=1) as flaky:
        with pytest.raises(GatewayRefusal):
            await flaky.run_batch([{}], solve)
        batch = await flaky.run_batch([{}] * 3, solve, concurrency=1)
    assert [episode.status for episode in batch.episodes] == ["ok", "failed", "ok"]
    assert f"answered {status}" in batch.episodes[1].error


async def test_a_proxy_that_refuses_a_later_single_episode_fails_it(client, gateway):
    answers = [None, web.Response(status=403)]
    async with client_through(gateway, lambda one: answers.pop(0) if is_create(one) else None) as flaky:
        assert [(await flaky.run_episode({}, solve)).status for _ in range(2)] == ["ok", "failed"]


async def test_rows_of_a_later_version_ask_for_an_upgrade_whatever_their_shape(client, gateway):
    def later_rows(request):
        body = msgspec.msgpack.encode({"rows": {}, "schema_version": 99})
        return web.Response(body=body, content_type="application/msgpack") if is_finalize(request) else None

    async with client.session() as session, client_through(gateway, later_rows) as proxied:
        with pytest.raises(GatewayRefusal, match=r"rows of version 99\. Upgrade this SDK"):
            await proxied.finalize(session)


async def test_retries_back_off(client, gateway):
    starts = []

    async def runner():
        starts.append(time.monotonic())
        raise InfrastructureError

    async with GatewayClient(gateway.url, ADMIN_KEY, patience=6) as patient:
        await patient.run_episode({}, runner, retries=4)
    pauses = [later - earlier for earlier, later in pairwise(starts)]
    assert all(pause >= least for pause, least in zip(pauses, [0.05, 0.1, 0.2, 0.4], strict=True))


@pytest.mark.parametrize("down", ["gateway", "engine"])
async def test_an_outage_longer_than_the_patience_spares_most_of_the_queue(client, gateway, down):
    ends = []

    def is_out(part):
        if part == down and not ends:
            ends.append(time.monotonic() + 1)
        return part == down and time.monotonic() < ends[0]

    async def runner(*, session):
        if is_out("engine"):
            raise InfrastructureError
        return await solve(session=session, repeat_index=0)

    def mishap(request):
        return web.Response(status=503) if "sessions" in request.path and is_out("gateway") else None

    async with client_through(gateway, mishap, patience=0.5) as flaky:
        batch = await flaky.run_batch([{}] * 20, runner, concurrency=1)
    assert batch.episodes[0].status == "failed"
    assert {episode.status for episode in batch.episodes[12:]} == {"ok"}


async def test_a_gateway_that_stays_dead_leaves_the_finished_episodes_and_is_given_up(client, gateway):
    creates = []

    def die_after_one_episode(request):
        if is_create(request):
            creates.append(request)
        return web.Response(status=503) if is_create(request) and len(creates) > 1 else None

    async with client_through(gateway, die_after_one_episode, patience=0.2) as flaky:
        batch = await flaky.run_batch([{}] * 40, solve, concurrency=1)
    assert [episode.status for episode in batch.episodes] == ["ok"] + ["failed"] * 39
    assert len(creates) < 2 * 39


@pytest.mark.parametrize(
    ("agent", "grader"),
    [
        ("exit 1", lambda: TaskResult(0)),
        ("exit 1", ["sh", "-c", """echo '{"reward": 0}' > "$ROLLOUT_RESULT_FILE" """]),
        ("""echo '{"reward": 0}' > "$ROLLOUT_RESULT_FILE"; exit 1""", None),
    ],
    ids=["function", "command", "own result"],
)
async def test_a_command_that_fails_in_an_outage_is_lost_and_not_graded(start_gateway, agent, grader):
    command = CommandRunner(["sh", "-c", agent], grader=grader, prompt_key=None)

    async def runner(**arguments):
        await gateway.engine.start()
        gateway.say("Hello")
        await chat(arguments["session"])
        await gateway.engine.stop()
        return await command(**arguments)

    async with start_gateway("smollm2") as gateway, GatewayClient(gateway.url, patience=0) as client:
        await gateway.engine.stop()
        episode = await client.run_episode({}, runner, retries=1)
    assert (episode.status, episode.reward_score, episode.attempts) == ("failed", None, 2)
    assert "/readyz answered 503" in episode.error


async def test_a_gateway_out_of_reach_is_an_outage_and_a_hidden_route_is_not():
    async with TestServer(web.Application()) as proxy:
        root = str(proxy.make_url("/sessions/one"))
        session = Session("one", f"{root}/v1", root, "key")
        assert (await run_command(["false"], session)).returncode == 1
    assert (await run_command(["true"], session)).returncode == 0
    with pytest.raises(InfrastructureError, match="cannot be reached"):
        await run_command(["false"], session)
