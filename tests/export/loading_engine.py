"""A scripted engine that takes pushes of weights."""

import asyncio

from aiohttp import web

from tools.support.scripted_engine import ScriptedEngine, json_response

ADMIN_KEY = "admin"


class Worker(ScriptedEngine):
    """As in SGLang, the admin key opens the routes that change it, and no other."""

    def __init__(self, **options):
        super().__init__(**options)
        self.loaded, self.missing, self.polls, self.is_warm = [], set(), 0, True
        self.before = {}
        """What to await before a route answers."""
        self.thawed = asyncio.Event()
        self.thawed.set()

    def routes(self):
        loads = ("/flush_cache", "/update_weights_from_disk", "/load_lora_adapter", "/unload_lora_adapter")
        return [*super().routes(), *(web.post(path, self._load) for path in loads)]

    @property
    def is_paused(self):
        return not self._unpaused.is_set()

    async def restart(self, version="default"):
        await self.stop()
        self.version, self.loaded = version, []
        self.resume()
        await self.start()

    async def watched(self):
        """Long enough for a keeper to do what it would."""
        polls = self.polls
        await until(lambda: self.polls > polls + 8)

    @web.middleware
    async def _guard(self, request, handler):
        await self.thawed.wait()
        if request.path == "/model_info":
            self.polls, self.polled_on = self.polls + 1, request.transport
        is_open = request.path in ("/health", "/ready")
        is_for_users = request.method == "GET" or request.path.endswith(("/generate", "tokenize"))
        key = self.api_key if is_for_users else ADMIN_KEY
        if key and not is_open and request.headers.get("Authorization") != f"Bearer {key}":
            return json_response({"error": "Unauthorized"}, 401)
        if is_open and not self.is_warm:
            return web.Response(status=503)
        await request.read()
        if step := self.before.pop(request.path, None):
            await step()
        return await handler(request)

    async def _load(self, request):
        body = await request.json()
        if path := body.get("model_path") or body.get("lora_path"):
            if path in self.missing:
                return json_response({"success": False, "message": "No such folder"}, 400)
            self.loaded.append(path)
            self.version = body.get("weight_version", self.version)
        return json_response({"success": True})


async def until(condition):
    async with asyncio.timeout(20):
        while not condition():
            await asyncio.sleep(0.002)
