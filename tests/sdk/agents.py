"""Small agents and helpers for the SDK's tests."""

import asyncio
import json
import urllib.request

import aiohttp
import psutil

from client_sdk import TaskResult

ADMIN_KEY = "the-admin-key-0123"
REPLY = "Hello there"

# The start of a Python program that has had one reply from its session.
CHATTING = """
import json, os, sys, urllib.request
def chat(text):
    body = json.dumps({"model": "policy", "messages": [{"role": "user", "content": text}]}).encode()
    headers = {"Authorization": "Bearer " + os.environ["OPENAI_API_KEY"]}
    request = urllib.request.Request(os.environ["OPENAI_BASE_URL"] + "/chat/completions", body, headers)
    urllib.request.build_opener(urllib.request.ProxyHandler({})).open(request).read()
def report(**result):
    with open(os.environ["ROLLOUT_RESULT_FILE"], "w") as file:
        json.dump(result, file)
chat("Hi")
"""


def user(text):
    return {"role": "user", "content": text}


def _request(session, messages, **fields):
    body = json.dumps({"model": "policy", "messages": messages or [user("Hi")], **fields}).encode()
    return f"{session.base_url}/chat/completions", body, {"Authorization": f"Bearer {session.api_key}"}


async def ask(session, model, *messages, **fields):
    url, body, headers = _request(session, messages, model=model, **fields)
    async with (
        aiohttp.ClientSession(raise_for_status=True) as http,
        http.post(url, data=body, headers=headers) as reply,
    ):
        return await reply.json()


async def chat(session, *messages):
    return (await ask(session, "policy", *messages))["choices"][0]["message"]


def chat_blocking(session):
    opener = urllib.request.build_opener(urllib.request.ProxyHandler({}))
    with opener.open(urllib.request.Request(*_request(session, []))) as reply:
        return json.load(reply)["choices"][0]["message"]


async def solve(*, session, repeat_index):
    await chat(session)
    return TaskResult(reward=repeat_index)


def giving(*outcomes):
    """A runner that chats, then returns or raises the outcome at its repeat's index."""

    async def runner(*, session, repeat_index):
        await chat(session)
        if isinstance(outcomes[repeat_index], BaseException):
            raise outcomes[repeat_index]
        return outcomes[repeat_index]

    return runner


async def until(condition):
    async with asyncio.timeout(120):
        while not condition():
            await asyncio.sleep(0.02)


def is_running(pid):
    try:
        return psutil.Process(pid).status() != psutil.STATUS_ZOMBIE
    except psutil.NoSuchProcess:
        return False
