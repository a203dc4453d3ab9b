import asyncio
from pathlib import Path

import pytest
from aiohttp import web
from aiohttp.test_utils import TestServer as Server

from client_sdk import RolloutError
from client_sdk.export import push_weights

ORDER = ["pause_generation", "flush_cache", "update_weights_from_disk", "continue_generation"]


@pytest.fixture
async def workers():
    """Any number of workers, at `/NAME`. The one named `broken` cannot load."""
    calls = []

    async def handle(request):
        name, route = request.match_info["name"], request.match_info["route"]
        if request.headers.get("Authorization") != "Bearer secret":
            return web.json_response({"error": "Unauthorized"}, status=401)
        calls.append((route, name, await request.json()))
        if (name, route) == ("broken", "update_weights_from_disk"):
            return web.json_response({"success": False, "message": "No such folder"}, status=400)
        return web.json_response({"success": True})

    app = web.Application()
    app.router.add_post("/{name}/{route}", handle)
    async with Server(app) as server:

        async def push(*names, admin_key="secret"):
            urls = [str(server.make_url(f"/{name}/")) for name in names]
            await asyncio.to_thread(push_weights, urls, "new", "7", admin_key=admin_key)

        yield push, calls


async def test_all_workers_finish_a_step_before_any_takes_the_next(workers):
    push, calls = workers
    await push("a", "b")
    assert [route for route, _, _ in calls] == [route for route in ORDER for _ in "ab"]
    assert calls[4][2] == {"model_path": str(Path.cwd() / "new"), "weight_version": "7"}


async def test_a_failed_load_is_raised_and_no_worker_stays_paused(workers):
    push, calls = workers
    with pytest.raises(RolloutError, match=r"broken/update_weights_from_disk answered 400.*No such folder"):
        await push("broken", "b")
    assert {name for route, name, _ in calls if route == "continue_generation"} == {"broken", "b"}


async def test_a_missing_key_is_named(workers):
    push, _ = workers
    with pytest.raises(RolloutError, match=r"pause_generation answered 401.*admin_key"):
        await push("a", admin_key=None)


@pytest.mark.parametrize(("engines", "message"), [([], "each SGLang worker"), ("host:1", "must look like")])
def test_bad_urls_are_refused(engines, message):
    with pytest.raises(ValueError, match=message):
        push_weights(engines, "new", "7")
