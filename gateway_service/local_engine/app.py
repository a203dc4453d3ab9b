"""SGLang's routes over the embedded engine, served until it is told to stop."""

import asyncio
import hmac
import ipaddress
import socket
from collections.abc import AsyncIterator, Awaitable, Callable, Mapping
from typing import Any, TypeVar

import msgspec
import torch
from starlette.applications import Starlette
from starlette.requests import Request
from starlette.responses import Response, StreamingResponse
from starlette.routing import Route

from gateway_service.core.decoding import decode
from gateway_service.errors import InvalidRequest
from gateway_service.local_engine import wire
from gateway_service.local_engine.engine import Engine
from gateway_service.local_engine.job import Job
from gateway_service.local_engine.process import READY
from gateway_service.runtime.serving import serve, stop_signal, url_of

T = TypeVar("T")
Handler = Callable[[Request], Awaitable[Response]]

# A request holds all the images of its conversation.
MAX_BODY_BYTES = 2**30


def create_app(engine: Engine, *, api_key: str | None, admin_key: str | None, local: bool) -> Starlette:
    """Beyond loopback, the routes that change the engine stay shut unless there is an admin key."""
    routes = Routes(engine)
    for_users = {
        "/generate": routes.generate,
        "/tokenize": routes.tokenize,
        "/detokenize": routes.detokenize,
        "/model_info": routes.info,
        "/server_info": routes.info,
        "/v1/models": routes.models,
        "/v1/loads": routes.loads,
    }
    for_admins = {
        "/pause_generation": routes.pause,
        "/continue_generation": routes.resume,
        "/update_weight_version": routes.relabel,
        "/update_weights_from_disk": routes.load,
        "/flush_cache": routes.flush,
        "/load_lora_adapter": routes.load_adapter,
        "/unload_lora_adapter": routes.unload_adapter,
    }
    if not admin_key and not local:
        for_admins = dict.fromkeys(for_admins, _forbidden)
    return Starlette(
        routes=[
            Route("/health", routes.ready),
            Route("/ready", routes.ready),
            *(Route(path, _guarded(to, api_key), methods=["GET", "POST"]) for path, to in for_users.items()),
            *(
                Route(path, _guarded(to, admin_key or api_key), methods=["POST"])
                for path, to in for_admins.items()
            ),
        ]
    )


class Routes:
    def __init__(self, engine: Engine) -> None:
        self._engine, self._scheduler = engine, engine.scheduler

    async def generate(self, request: Request) -> Response:
        job = await self._engine.job(await _read(request, wire.GenerateRequest))
        if job.request.stream:
            return StreamingResponse(self._stream(job), media_type="text/event-stream")
        self._scheduler.submit(job)
        answer, hang_up = asyncio.create_task(job.events.get()), asyncio.ensure_future(request.receive())
        try:
            await asyncio.wait((answer, hang_up), return_when=asyncio.FIRST_COMPLETED)
            return _json(answer.result()) if answer.done() else Response(status_code=499)
        finally:
            answer.cancel()
            hang_up.cancel()
            self._scheduler.cancel(job)

    async def _stream(self, job: Job) -> AsyncIterator[bytes]:
        self._scheduler.submit(job)
        try:
            while True:
                event = await job.events.get()
                yield b"data: %b\n\n" % msgspec.json.encode(event)
                if event["meta_info"]["finish_reason"]:
                    break
            yield b"data: [DONE]\n\n"
        finally:
            self._scheduler.cancel(job)

    async def tokenize(self, request: Request) -> Response:
        body = await _read(request, wire.TokenizeRequest)
        encode = self._engine.tokenizer.encode
        return _json({"tokens": await asyncio.to_thread(encode, body.prompt, None, body.add_special_tokens)})

    async def detokenize(self, request: Request) -> Response:
        body = await _read(request, wire.DetokenizeRequest)
        spell = self._engine.tokenizer.decode
        text = await asyncio.to_thread(spell, body.tokens, skip_special_tokens=body.skip_special_tokens)
        return _json({"text": text})

    async def ready(self, request: Request) -> Response:
        return Response(status_code=503 if self._scheduler.paused else 200)

    async def info(self, request: Request) -> Response:
        engine = self._engine
        return _json(
            {
                "model_path": engine.name,
                "tokenizer_path": engine.name,
                "weight_version": self._scheduler.version,
                "max_req_input_len": engine.longest_prompt,
                "incremental_streaming_output": True,
                "enable_lora": True,
                "has_image_understanding": engine.pictures is not None,
                "enable_token_space_processor": engine.pictures is not None,
            }
        )

    async def models(self, request: Request) -> Response:
        model = {"id": self._engine.name, "object": "model", "max_model_len": self._engine.context_length}
        adapters = [
            {"id": name, "object": "model", "root": adapter.folder, "parent": self._engine.name}
            for name, adapter in self._scheduler.adapters.items()
        ]
        return _json({"object": "list", "data": [model, *adapters]})

    async def loads(self, request: Request) -> Response:
        running, waiting = len(self._scheduler.running), len(self._scheduler.waiting)
        return _json({"loads": [{"num_running_reqs": running, "num_waiting_reqs": waiting}]})

    async def pause(self, request: Request) -> Response:
        body = await _read(request, wire.PauseRequest)
        await self._scheduler.pause(abort=body.mode == "abort")
        return _json({"status": "ok"})

    async def resume(self, request: Request) -> Response:
        self._scheduler.resume()
        return _json({"status": "ok"})

    async def relabel(self, request: Request) -> Response:
        body = await _read(request, wire.VersionRequest)
        await self._scheduler.relabel(body.new_version, abort=body.abort_all_requests)
        return _json({"success": True, "new_version": body.new_version})

    async def load(self, request: Request) -> Response:
        body = await _read(request, wire.WeightsRequest)
        try:
            await self._scheduler.load(body.model_path, body.weight_version, abort=body.abort_all_requests)
        except InvalidRequest as error:
            return _json({"success": False, "message": str(error)}, 400)
        return _json({"success": True, "message": "The weights are loaded."})

    async def load_adapter(self, request: Request) -> Response:
        body = await _read(request, wire.LoadAdapterRequest)
        return await self._changing_adapters(self._scheduler.load_adapter(body.lora_name, body.lora_path))

    async def unload_adapter(self, request: Request) -> Response:
        body = await _read(request, wire.UnloadAdapterRequest)
        return await self._changing_adapters(self._scheduler.unload_adapter(body.lora_name))

    async def _changing_adapters(self, change: Awaitable[None]) -> Response:
        try:
            await change
        except InvalidRequest as error:
            return _json({"success": False, "error_message": str(error)}, 400)
        folders = {name: adapter.folder for name, adapter in self._scheduler.adapters.items()}
        return _json({"success": True, "error_message": "", "loaded_adapters": folders})

    async def flush(self, request: Request) -> Response:
        await self._scheduler.flush()
        return _json({"success": True})


def _guarded(handler: Handler, key: str | None) -> Handler:
    async def guarded(request: Request) -> Response:
        given = request.headers.get("authorization", "").encode("latin-1")
        if key and not hmac.compare_digest(given, f"Bearer {key}".encode()):
            return _json({"error": "Unauthorized"}, 401)
        try:
            return await handler(request)
        except InvalidRequest as error:
            return _json({"error": {"message": str(error)}}, 400)

    return guarded


async def _forbidden(request: Request) -> Response:
    return _json({"error": "Start the engine with --admin-api-key to use this route."}, 403)


async def _read(request: Request, shape: type[T]) -> T:
    body = bytearray()
    async for piece in request.stream():
        body += piece
        if len(body) > MAX_BODY_BYTES:
            raise InvalidRequest(f"The request body is over {MAX_BODY_BYTES} bytes.")
    return decode(bytes(body) or b"{}", shape)


def _json(value: Any, status: int = 200) -> Response:
    return Response(msgspec.json.encode(value), status, media_type="application/json")


async def run(
    listener: socket.socket,
    model: str,
    *,
    context_length: int | None,
    lora_paths: Mapping[str, str],
    threads: int | None,
    api_key: str | None,
    admin_key: str | None,
) -> None:
    if threads:
        torch.set_num_threads(threads)
    engine = Engine(model, context_length, lora_paths)
    local = ipaddress.ip_address(listener.getsockname()[0]).is_loopback
    app = create_app(engine, api_key=api_key, admin_key=admin_key, local=local)
    stop = stop_signal()
    print(f"{READY}{url_of(listener)} with {model}, {engine.context_length} tokens of context", flush=True)
    async with asyncio.TaskGroup() as tasks:
        stepping = tasks.create_task(engine.scheduler.run())
        await serve(app, listener, stop, drain_seconds=1)
        stepping.cancel()
