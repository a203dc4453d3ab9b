import asyncio
import json
import os
from pathlib import Path

import pytest
from aiohttp import web
from aiohttp.test_utils import TestServer as Server

from client_sdk import RolloutError
from client_sdk.export import push_weights

ORDER = ["pause_generation", "flush_cache", "update_weights_from_disk", "continue_generation"]


@pytest.fixture
async def workers():
    """Workers at `/NAME`. `broken` cannot load, `fresh` has no adapter, and `stuck` keeps its."""
    calls, resumed = [], asyncio.Event()

    async def handle(request):
        name, route = request.match_info["name"], request.match_info["route"]
        if name == "keyless":
            return web.json_response({"error": "Forbidden"}, status=403)
        if request.headers.get("Authorization") != "Bearer secret":
            return web.json_response({"error": "Unauthorized"}, status=401)
        calls.append((route, name, await request.json()))
        if (name, route) == ("broken", "update_weights_from_disk"):
            return web.json_response({"success": False, "message": "No such folder"}, status=400)
        if (name, route) == ("fresh", "unload_lora_adapter"):
            return web.json_response({"success": False, "error_message": "It does not exist"}, status=400)
        if (name, route) == ("stuck", "unload_lora_adapter"):
            await resumed.wait()
        if route == "continue_generation":
            resumed.set()
        return web.json_response({"success": True})

    app = web.Application()
    app.router.add_post("/{name}/{route}", handle)
    async with Server(app) as server:

        async def push(*names, folder="new", version="7", admin_key="secret", **options):
            urls = [str(server.make_url(f"/{name}/")) for name in names]
            await asyncio.to_thread(push_weights, urls, folder, version, admin_key=admin_key, **options)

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


async def test_an_adapter_that_never_unloads_is_named_and_the_worker_goes_on(workers):
    push, calls = workers
    with pytest.raises(RolloutError, match=r"unload_lora_adapter did not answer in 1 s.*use SGLang 1\.0"):
        await push("stuck", adapter="policy", worker_folder="/checkpoints/7", timeout=1)
    assert [route for route, _, _ in calls[-2:]] == ["unload_lora_adapter", "continue_generation"]


async def test_a_missing_key_is_named(workers):
    push, _ = workers
    with pytest.raises(RolloutError, match=r"pause_generation answered 401.*admin_key"):
        await push("a", admin_key=None)


async def test_a_worker_that_has_no_admin_key_is_told_to_start_with_one(workers):
    push, _ = workers
    with pytest.raises(RolloutError, match=r"answered 403.*Start SGLang with --admin-api-key"):
        await push("keyless")


async def test_workers_get_the_path_at_which_they_see_the_folder(workers):
    push, calls = workers
    await push("a", worker_folder="/checkpoints/new")
    assert calls[2][2]["model_path"] == "/checkpoints/new"


@pytest.mark.parametrize(("umask", "mode"), [(0o022, 0o644), (0o027, 0o640), (0o077, 0o600)])
async def test_weights_get_the_mode_of_any_new_file(workers, tmp_path, umask, mode):
    push, _ = workers
    weights, secret = tmp_path / "model.safetensors", tmp_path / "token"
    weights.touch(0o600)
    secret.touch(0o600)
    (tmp_path / "link.safetensors").symlink_to(secret)
    before = os.umask(umask)
    try:
        await push("a", folder=tmp_path)
    finally:
        os.umask(before)
    assert [file.stat().st_mode & 0o777 for file in (weights, secret)] == [mode, 0o600]


async def test_an_adapter_replaces_that_of_its_name_if_there_is_one(workers, tmp_path):
    push, calls = workers
    (tmp_path / "adapter_config.json").write_text('{"peft_type": "LORA", "rank_pattern": {}}')
    (tmp_path / "adapter_model.safetensors").touch()
    await push("fresh", folder=tmp_path, version=7, adapter="policy", worker_folder="/checkpoints/7")
    assert [(route, body) for route, _, body in calls[2:]] == [
        ("unload_lora_adapter", {"lora_name": "policy"}),
        ("load_lora_adapter", {"lora_name": "policy", "lora_path": "/checkpoints/7"}),
        ("update_weight_version", {"new_version": "7", "abort_all_requests": False}),
        ("continue_generation", {}),
    ]


@pytest.mark.parametrize(
    ("config", "adapter", "message"),
    [
        ({}, None, "holds a LoRA adapter"),
        (None, "policy", "has no adapter_config"),
        ({"use_rslora": True}, "policy", "use_rslora=True"),
        ({"bias": "all"}, "policy", "bias='all'"),
    ],
)
async def test_a_folder_that_would_load_as_something_else_is_refused(
    workers, tmp_path, config, adapter, message
):
    push, calls = workers
    if config is not None:
        (tmp_path / "adapter_config.json").write_text(json.dumps(config))
    with pytest.raises(ValueError, match=message):
        await push("a", folder=tmp_path, adapter=adapter)
    assert not calls


async def test_an_adapter_stays_loaded_when_its_successor_is_missing(workers, tmp_path):
    push, calls = workers
    with pytest.raises(ValueError, match="is not a folder"):
        await push("a", folder=tmp_path / "typo", adapter="policy")
    assert not calls


@pytest.mark.parametrize(("engines", "message"), [([], "each SGLang worker"), ("host:1", "must look like")])
def test_bad_urls_are_refused(engines, message):
    with pytest.raises(ValueError, match=message):
        push_weights(engines, "new", "7")
