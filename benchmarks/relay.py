"""Starlette on Hypercorn, passing bytes to the engine and back and doing nothing else."""

import sys

import aiohttp
import uvloop
from starlette.applications import Starlette
from starlette.responses import Response, StreamingResponse
from starlette.routing import Route

from gateway_service.runtime import serving


async def main(port, engine_url):
    async def relay(request):
        answer = await http.post(f"{engine_url}/v1/chat/completions", data=await request.body())
        if answer.content_type == "text/event-stream":
            return StreamingResponse(answer.content.iter_any(), media_type=answer.content_type)
        return Response(await answer.read(), media_type=answer.content_type)

    app = Starlette(routes=[Route("/sessions/{session}/v1/chat/completions", relay, methods=["POST"])])
    async with aiohttp.ClientSession(connector=aiohttp.TCPConnector(limit=0)) as http:
        await serving.serve(app, serving.listen("127.0.0.1", port), serving.stop_signal(), drain_seconds=1)


if __name__ == "__main__":
    uvloop.run(main(int(sys.argv[1]), sys.argv[2]))
