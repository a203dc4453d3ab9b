"""Ids are never spelled with another tokenizer's text."""

import json
import shutil

import pytest
from playwright.async_api import expect
from redis.asyncio import Redis

from gateway_service.stores.redis import SESSION_PREFIX
from tests.full.viewer.browsers import press
from tests.full.viewer.front import front_of, talk, tick
from tools.support.gateway import user
from tools.support.models import model_folder

HI = [user("Hi")]


@pytest.fixture
async def other(start_gateway, redis_url):
    async with start_gateway("smollm2", redis=redis_url) as other:
        yield other


async def test_a_restart_with_another_tokenizer_at_the_same_path(page, start_gateway, tmp_path):
    folder = shutil.copytree(model_folder("smollm2"), tmp_path / "model")
    async with start_gateway("smollm2", folder=folder) as first, front_of(page, first) as front:
        await talk(await first.session(session_id="s"), HI, "Hello")
        await front.visit("session=s")
        await expect(page.locator(".cursor")).to_have_text("Hello")
        definition = json.loads((folder / "tokenizer.json").read_text())
        ids = definition["model"]["vocab"]
        ids["Hello"], ids["World"] = ids["World"], ids["Hello"]
        (folder / "tokenizer.json").write_text(json.dumps(definition))
        # Tests share a codec for as long as its options are the same.
        async with start_gateway("smollm2", folder=folder, escape_special_tokens=False) as second:
            session = await second.session(session_id="s")
            second.engine.say([ids["World"], *second.encode("<|im_end|>")])
            await session.chat(HI)
            front.serve(second)
            await tick(page)
            await expect(page.locator(".overview")).to_contain_text("another has its id")
            await press(page, "r")
            await expect(page.locator(".cursor")).to_have_text("World")


async def test_a_session_of_another_model_has_ids_until_a_replica_has_its_text(page, session, other):
    await talk(session, HI, "Hello")
    async with front_of(page, other) as front:
        await front.visit(f"session={session.session_id}")
        await expect(page.locator(".cursor")).to_have_text(f"id {session.gateway.encode('Hello')[0]}")
        await expect(page.locator(".overview")).to_contain_text("tokenizer that the gateway does not have")
        await expect(page.locator(".node")).to_contain_text("Hello")
        front.serve(session.gateway, other, other)
        await press(page, "r")
        await expect(page.locator(".cursor")).to_have_text("Hello")
        await expect(page.locator(".overview")).not_to_contain_text("tokenizer")
        assert front.paths[-1].startswith("/vocabulary")
        front.paths.clear()
        await press(page, "r")
        await tick(page, 0, once_due_in=3)
        assert not any(path.startswith("/vocabulary") for path in front.paths)


async def test_a_restart_between_two_requests(page, gateway, start_gateway):
    async with start_gateway("smollm2") as second, front_of(page, gateway) as front:
        first_session = await gateway.session()
        await talk(first_session, HI, "Hello")
        await talk(await second.session(session_id=first_session.session_id), HI, "World")
        summary = front.hold(first_session.session_id)
        await front.visit(f"session={first_session.session_id}")
        await summary.reached.wait()
        front.serve(second)
        summary.let_go()
        await expect(page.get_by_role("alert")).to_contain_text("Another session took this id")
        await tick(page)
        await expect(page.locator(".cursor")).to_have_text("World")


async def test_a_session_that_an_earlier_release_stored(page, session, other, redis_url):
    await talk(session, HI, "Hello")
    async with Redis.from_url(redis_url) as redis:
        [key] = await redis.keys(f"{SESSION_PREFIX}*{session.session_id}*")
        header = json.loads(await redis.hget(key, "header"))
        del header["tokenizer_id"]
        await redis.hset(key, "header", json.dumps(header))
    async with front_of(page, other) as front:
        await front.visit(f"session={session.session_id}")
        await expect(page.locator(".cursor")).to_contain_text("id ")
        front.serve(session.gateway)
        await press(page, "r")
        await expect(page.locator(".cursor")).to_have_text("Hello")
