"""A real gateway in front of a scripted engine, as tests see it.

async with start_gateway("qwen3", redis=url) as gateway:
    ids = gateway.say("Hello")              # queues a reply: the text's ids and the stop token
    session = await gateway.session()       # takes the options of POST /sessions
    reply = await session.chat([user("Hi")])  # or session.post, .openai, .anthropic, .gemini
    [row] = await session.rows()            # finalizes
"""

import io
import json
import ssl
from contextlib import AsyncExitStack, asynccontextmanager
from dataclasses import dataclass
from functools import cache, cached_property

import aiohttp
import msgspec
from tokenizers import Tokenizer

from client_sdk.formats.saved_blobs import SavedRow
from gateway_service.server import running
from gateway_service.settings import Settings
from tools.support.models import model_folder
from tools.support.scripted_engine import ScriptedEngine


def user(text):
    return {"role": "user", "content": text}


def system(text):
    return {"role": "system", "content": text}


def assistant(text):
    return {"role": "assistant", "content": text}


def tool_result(call, text):
    return {"role": "tool", "tool_call_id": call["id"], "content": text}


def trained_ids(row):
    return [token for token, mask in zip(row.response_ids, row.response_mask, strict=True) if mask]


@cache
def tokenizer_of(model):
    return Tokenizer.from_file(str(model_folder(model) / "tokenizer.json"))


def gemini_client(base_url, api_key, *, blocking=False, **options):
    """Google's client. Left to itself, each one reads all the certificates three times."""
    from google import genai

    no_certificates = ssl.SSLContext(ssl.PROTOCOL_TLS_CLIENT)
    tls = {"verify": no_certificates}
    options |= {"base_url": base_url, "client_args": tls, "async_client_args": tls | {"ssl": no_certificates}}
    client = genai.Client(api_key=api_key, vertexai=False, http_options=options)
    return client if blocking else client.aio


@dataclass
class Response:
    status: int
    headers: dict
    body: bytes

    @property
    def json(self):
        return json.loads(self.body)

    @property
    def error(self):
        return self.json["error"]


class GatewayUnderTest:
    def __init__(self, url, http, engine, model, admin_key=None):
        self.url, self.http, self.engine, self.model, self.admin_key = url, http, engine, model, admin_key
        self.cleanups = AsyncExitStack()

    def encode(self, text):
        return tokenizer_of(self.model).encode(text, add_special_tokens=False).ids

    def decode(self, ids):
        return tokenizer_of(self.model).decode(list(ids), skip_special_tokens=False)

    def say(self, text, *, end="<|im_end|>", **options):
        ids = self.encode(text) + self.encode(end)
        self.engine.say(ids, **options)
        return ids

    async def request(self, method, path, body=None, *, key=None, headers=None):
        """A `body` of bytes is sent as it is, and anything else as JSON. The default key is the admin's."""
        key = self.admin_key if key is None else key
        headers = ({"Authorization": f"Bearer {key}"} if key else {}) | (headers or {})
        data = body if body is None or isinstance(body, bytes) else json.dumps(body).encode()
        payload = data and aiohttp.BytesIOPayload(io.BytesIO(data), content_type="application/json")
        async with self.http.request(method, self.url + path, data=payload, headers=headers) as response:
            return Response(response.status, response.headers, await response.read())

    async def session(self, **options):
        created = await self.request("POST", "/sessions", options)
        assert created.status == 201, created.body
        return SessionUnderTest(self, **created.json)

    async def metric(self, name):
        """The value of one line of /metrics, such as `gateway_forks_total{cause="repeat"}`."""
        lines = (await self.request("GET", "/metrics")).body.decode().splitlines()
        return sum(float(line.rpartition(" ")[2]) for line in lines if line.startswith(f"{name} "))


@dataclass
class SessionUnderTest:
    gateway: GatewayUnderTest
    session_id: str
    base_url: str
    anthropic_base_url: str
    api_key: str

    @property
    def path(self):
        return f"/sessions/{self.session_id}"

    def on(self, replica):
        root = replica.url + self.path
        return SessionUnderTest(replica, self.session_id, f"{root}/v1", root, self.api_key)

    @cached_property
    def openai(self):
        from openai import AsyncOpenAI

        return self._closing(AsyncOpenAI(base_url=self.base_url, api_key=self.api_key, max_retries=0))

    @cached_property
    def anthropic(self):
        from anthropic import AsyncAnthropic

        return self._closing(
            AsyncAnthropic(base_url=self.anthropic_base_url, api_key=self.api_key, max_retries=0)
        )

    @cached_property
    def gemini(self):
        client = gemini_client(self.anthropic_base_url, self.api_key)
        self.gateway.cleanups.push_async_callback(client.aclose)
        return client

    def _closing(self, client):
        self.gateway.cleanups.push_async_callback(client.close)
        return client

    async def post(self, route, body, headers=None):
        return await self.gateway.request(
            "POST", f"{self.path}/v1/{route}", body, key=self.api_key, headers=headers
        )

    async def ask(self, messages, **parameters):
        return await self.post("chat/completions", {"model": "policy", "messages": messages, **parameters})

    async def chat(self, messages, **parameters):
        """The assistant's message, ready to be echoed."""
        response = await self.ask(messages, **parameters)
        assert response.status == 200, response.body
        return response.json["choices"][0]["message"]

    async def summary(self):
        return (await self.gateway.request("GET", self.path)).json

    async def finalize(self):
        response = await self.gateway.request("POST", f"{self.path}/finalize")
        assert response.status == 200, response.body
        return response.json

    async def rows(self):
        answer = await self.finalize()
        blobs = msgspec.convert(answer.get("blobs", {}), dict[str, bytes])
        rows = msgspec.convert(answer["trajectories"], list[SavedRow], str_keys=True)
        return [row.filled(blobs) for row in rows]


@asynccontextmanager
async def connect(url, engine=None, model="qwen3", admin_key=None):
    """For a gateway that runs already."""
    async with aiohttp.ClientSession(connector=aiohttp.TCPConnector(limit=0)) as http:
        gateway = GatewayUnderTest(url, http, engine, model, admin_key)
        async with gateway.cleanups:
            yield gateway


@asynccontextmanager
async def start_gateway(model="qwen3", *, engine=None, folder=None, **settings):
    """`engine` is anything with a `url`; by default, a new scripted one. `folder` stands for the model's
    own. The rest are `Settings`."""
    async with AsyncExitStack() as stack:
        engine = engine or await stack.enter_async_context(ScriptedEngine())
        settings = Settings(
            **{"model": str(folder or model_folder(model)), "engines": (engine.url,), "port": 0} | settings
        )
        url = await stack.enter_async_context(running(settings))
        yield await stack.enter_async_context(connect(url, engine, model, settings.admin_key))
