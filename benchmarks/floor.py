"""The relay, with only the work that no gateway of tokens can leave out.

It tokenizes the last message, sends the session's ids, reads the sampled ones, writes them to Redis and
spells them. With no template, matching, parsing, checks or failover, its ids are of no use.
"""

import sys
from collections import defaultdict

import aiohttp
import msgspec
import uvloop
from redis.asyncio import Redis
from starlette.applications import Starlette
from starlette.responses import Response
from starlette.routing import Route

from benchmarks.workloads import MODEL
from gateway_service.codec import Codec
from gateway_service.core.tokens import ids_json, pack_ids
from gateway_service.engines.base import splice
from gateway_service.runtime import serving
from gateway_service.stores.batching import Batcher
from tools.support.models import model_folder

CALLS = [{"id": "call_0"}]


class MetaInfo(msgspec.Struct):
    output_token_logprobs: list[tuple[float, int, None]]


class Sampled(msgspec.Struct):
    output_ids: list[int]
    meta_info: MetaInfo


async def main(port, engine_url, redis_url):
    codec, prompts = Codec.load(str(model_folder(MODEL))), defaultdict(list)
    redis = Redis.from_url(redis_url)
    batcher, append = (
        Batcher(redis, 10),
        redis.register_script("return redis.call('RPUSH', KEYS[1], ARGV[1])"),
    )

    async def turn(request):
        session, body = request.path_params["session"], await request.body()
        last = msgspec.json.decode(b"[" + body[body.rindex(b'{"role":') :].partition(b',"tools":[')[0])[0]
        context, prompt = codec.encode(last["content"]), prompts[session]
        prompt.append(ids_json(context))
        answer = await http.post(
            f"{engine_url}/generate", data=splice(b"input_ids", prompt, {"stream": False})
        )
        sampled = msgspec.json.decode(await answer.read(), type=Sampled)
        prompt.append(ids_json(sampled.output_ids))
        record = [last, pack_ids(context), sampled.meta_info.output_token_logprobs]
        await batcher.run(append, f"floor:{session}", [msgspec.msgpack.encode(record)])
        message = {"role": "assistant", "content": codec.decode(sampled.output_ids), "tool_calls": CALLS}
        return Response(msgspec.json.encode({"choices": [{"message": message}]}))

    app = Starlette(routes=[Route("/sessions/{session}/v1/chat/completions", turn, methods=["POST"])])
    async with aiohttp.ClientSession(connector=aiohttp.TCPConnector(limit=0)) as http:
        await serving.serve(app, serving.listen("127.0.0.1", port), serving.stop_signal(), drain_seconds=1)


if __name__ == "__main__":
    uvloop.run(main(int(sys.argv[1]), *sys.argv[2:]))
