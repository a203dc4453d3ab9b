"""The scripted engine as a process. It also answers chat requests, for the relay to pass on."""

import asyncio
import json
import sys
import time
import zlib

import msgspec
import uvloop
from aiohttp import web

from benchmarks.workloads import MIXTURE, MODEL, decode
from tools.support.models import model_folder
from tools.support.scripted_engine import Scripted, ScriptedEngine, json_response

LOGPROB = -0.5078125238418579


class Request(msgspec.Struct):
    input_ids: msgspec.Raw
    stream: bool = False
    return_routed_experts: bool = False


def seal(ids_json):
    """A reply's first logprob. From it, a row shows whether its ids are the ones that the engine got."""
    return -(zlib.crc32(ids_json) % 2**20 + 1) / 2**20


class BenchmarkEngine(ScriptedEngine):
    def __init__(self, port):
        super().__init__(2**20, model=str(model_folder(MODEL)), script=self.answer, keep_log=False, port=port)
        self.mixture, self.timings = MIXTURE, []

    def routes(self):
        ours = [web.post("/v1/chat/completions", self.chat), web.post("/plan", self.plan)]
        return [*super().routes(), *ours, web.get("/timings", self.take_timings)]

    async def plan(self, request):
        plan = await request.json()
        self.ids, self.message, self.delay = plan["ids"], plan["message"], plan["delay"]
        self.incremental, self.gathers = plan["incremental"], plan["gathers"]
        self.pieces = [decode([token]) for token in self.ids]
        self.timings.clear()
        return web.Response()

    async def take_timings(self, request):
        return web.json_response(self.timings)

    def answer(self, body):
        logprobs = [seal(msgspec.json.encode(body["input_ids"]))] + [LOGPROB] * (len(self.ids) - 1)
        return Scripted(self.ids, logprobs=logprobs, delay=self.delay)

    async def generate(self, request):
        return await self.timed(self._generate, request)

    async def chat(self, request):
        return await self.timed(self._chat, request)

    async def timed(self, handle, request):
        await request.read()
        began = time.perf_counter()
        response = await handle(request)
        self.timings.append(time.perf_counter() - began)
        return response

    async def _generate(self, request):
        """A whole reply is as quick to give as the relay's, so that both meet the same pace."""
        asked = msgspec.json.decode(await request.read(), type=Request)
        if asked.stream or asked.return_routed_experts:
            return await super().generate(request)
        self._running[id(request)] = request
        try:
            await self._unpaused.wait()
        finally:
            del self._running[id(request)]
        prompt = bytes(asked.input_ids).replace(b" ", b"")
        entries = [(LOGPROB, token, None) for token in self.ids]
        entries[0] = (seal(prompt), self.ids[0], None)
        meta = {
            "finish_reason": {"type": "stop", "matched": self.ids[-1]},
            "prompt_tokens": prompt.count(b",") + 1,
            "completion_tokens": len(self.ids),
            "output_token_logprobs": entries,
            "weight_versions": [{"version": self.version, "start": 0, "end": len(self.ids)}],
        }
        return json_response({"text": "".join(self.pieces), "output_ids": self.ids, "meta_info": meta})

    async def _chat(self, request):
        if b'"stream":true' not in (await request.read())[:64]:
            return web.json_response({"id": "relayed", "choices": [{"index": 0, "message": self.message}]})
        response = web.StreamResponse(headers={"Content-Type": "text/event-stream"})
        await response.prepare(request)
        deltas = [{"content": piece} for piece in self.pieces]
        for delta in [*deltas, {"tool_calls": self.message.get("tool_calls")}]:
            await asyncio.sleep(self.delay)
            chunk = {
                "id": "relayed",
                "object": "chat.completion.chunk",
                "choices": [{"index": 0, "delta": delta}],
            }
            await response.write(f"data: {json.dumps(chunk)}\n\n".encode())
        await response.write_eof(b"data: [DONE]\n\n")
        return response


async def main(port):
    async with BenchmarkEngine(port):
        await asyncio.Event().wait()


if __name__ == "__main__":
    uvloop.run(main(int(sys.argv[1])))
