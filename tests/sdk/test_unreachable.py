"""A gateway that an agent cannot reach is an outage, and a tool that it cannot reach is not."""

import asyncio
import socket
import urllib.request

import aiohttp
import anthropic
import httpx
import openai
import pytest
import requests

from client_sdk import GatewayClient, InfrastructureError
from tests.sdk.agents import ADMIN_KEY, chat, user

LOST, OWN = ("infrastructure", None), ("error", -1)


@pytest.fixture(scope="module")
def dead():
    """Two addresses that refuse connections."""
    with socket.socket() as gateway, socket.socket() as tool:
        for one in (gateway, tool):
            one.bind(("127.0.0.1", 0))
        yield [f"http://127.0.0.1:{one.getsockname()[1]}" for one in (gateway, tool)]


@pytest.fixture(scope="module")
async def cut_off(start_gateway, dead):
    """The SDK reaches it, but the address that it gives to agents is dead."""
    async with start_gateway("smollm2", public_url=dead[0], admin_key=ADMIN_KEY) as gateway:
        yield gateway


async def by_aiohttp(url):
    async with aiohttp.ClientSession() as http:
        await http.post(url)


async def by_httpx(url):
    async with httpx.AsyncClient(trust_env=False, verify=False) as http:
        await http.post(url)


async def by_requests(url):
    with requests.Session() as http:
        http.trust_env = False
        http.post(url)


async def by_urllib(url):
    urllib.request.build_opener(urllib.request.ProxyHandler({})).open(url)


async def by_openai(url):
    async with openai.AsyncOpenAI(base_url=url, api_key="key", max_retries=0) as agent:
        await agent.chat.completions.create(model="policy", messages=[user("Hi")])


async def by_anthropic(url):
    async with anthropic.AsyncAnthropic(base_url=url, api_key="key", max_retries=0) as agent:
        await agent.messages.create(model="policy", max_tokens=1, messages=[user("Hi")])


async def by_its_own_word(url):
    raise InfrastructureError


async def by_socket(url):
    await asyncio.open_connection("127.0.0.1", int(url.rpartition(":")[2]))


async def plain(work):
    await work


async def wrapped(work):
    try:
        async with asyncio.TaskGroup() as tasks:
            tasks.create_task(work)
    except ExceptionGroup as error:
        raise RuntimeError("The agent failed") from error


@pytest.mark.parametrize("wrap", [plain, wrapped])
@pytest.mark.parametrize(
    "request_", [by_aiohttp, by_httpx, by_requests, by_urllib, by_openai, by_anthropic, by_its_own_word]
)
async def test_a_gateway_out_of_reach_costs_the_policy_nothing(cut_off, request_, wrap):
    async with GatewayClient(cut_off.url, ADMIN_KEY) as client:
        episode = await client.run_episode(
            {}, lambda session: wrap(request_(session.base_url)), error_reward=-1
        )
    assert (episode.stop_reason, episode.reward_score) == LOST


@pytest.mark.parametrize("wrap", [plain, wrapped])
@pytest.mark.parametrize("request_", [by_aiohttp, by_httpx, by_requests, by_urllib, by_socket])
async def test_a_tool_out_of_reach_is_no_way_out_but_by_a_bare_connection_error(client, dead, request_, wrap):
    async def runner(*, session):
        await chat(session)
        await wrap(request_(dead[1]))

    episode = await client.run_episode({}, runner, error_reward=-1)
    is_bare = (request_, wrap) == (by_socket, plain)
    assert (episode.stop_reason, episode.reward_score) == (LOST if is_bare else OWN)
