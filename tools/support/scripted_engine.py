"""A server with SGLang's native routes that answers what it is told to. It knows no tokenizer.

async with ScriptedEngine() as engine:
    engine.say([5, 6, 2])                        # one reply; see `Scripted` for the options
    engine.script = lambda body: [7, 2]          # for when nothing is queued
    ...                                          # send requests to engine.url
    engine.log[-1].prompt, engine.log[-1].ids    # what was really asked and answered
"""

import asyncio
import inspect
from collections import deque
from contextlib import suppress
from dataclasses import dataclass, field, replace

import msgspec
from aiohttp import web

from tools.support.recording import logprob_in_mask, mask_of

SAMPLING_KEYS = {
    *("max_new_tokens", "min_new_tokens", "temperature", "top_p", "top_k", "min_p", "frequency_penalty"),
    *("presence_penalty", "repetition_penalty", "stop", "stop_token_ids", "logit_bias", "sampling_seed"),
    *("ignore_eos", "json_schema", "stream_interval"),
}
ABORTED = {"type": "abort", "message": "Aborted", "status_code": None}
RECORDING_KEYS = ("return_routed_experts", "routed_experts_start_len", "return_sampling_mask")
LARGEST_MASK = 4096


@dataclass
class Scripted:
    """One reply. It ends with `stop`, matched on its last id, unless `max_new_tokens` cuts it."""

    ids: list
    per_event: int = 1
    delay: float = 0.0
    """Seconds a token."""
    abort_after: int | None = None
    """Aborts after this many tokens. A request that goes on from them gets the rest."""
    die_after: int | None = None
    """Cuts the connection after this many tokens. A request that goes on from them gets the rest."""
    loses_experts: bool = False
    """Its abort comes without routed experts, as for a request that was retracted."""
    stop_string: str | None = None
    hold: asyncio.Event | None = None
    """Waits for this event, after `hold_after` tokens."""
    hold_after: int = 0
    logprobs: list | None = None
    broken: str | None = None
    """`null_logprob`, `few_logprobs`, `no_logprobs`, `wrong_ids`, `nan_logprob` or `nan` (SGLang's stop)."""
    status: int | None = None
    """Refuses the request with this status and `message`."""
    message: str = "The request queue is full."


@dataclass
class Exchange:
    """One request to generate, and what has been answered so far."""

    body: dict
    headers: dict
    prompt: list
    ids: list = field(default_factory=list)
    logprobs: list = field(default_factory=list)
    versions: list = field(default_factory=list)
    finish: dict | None = None
    events: int = 0
    hung_up: bool = False
    ended: asyncio.Event = field(default_factory=asyncio.Event)

    @property
    def sampling(self):
        return self.body["sampling_params"]


def logprob_of(position, token):
    """Differs from token to token and from place to place, and is exact in float32."""
    return -((position * 7919 + token * 31) % 99991 + 1) / 32768


def json_response(value, status=200):
    return web.Response(body=msgspec.json.encode(value), status=status, content_type="application/json")


class ScriptedEngine:
    def __init__(
        self,
        context_length=131072,
        *,
        incremental=True,
        model="scripted",
        api_key=None,
        skip_tokenizer=False,
        vocab_size=None,
        tokenize=None,
        server_info=None,
        router=False,
        script=None,
        keep_log=True,
        port=0,
        mixture=None,
    ):
        """`tokenize(text)` turns on /tokenize, and a `Mixture` routed experts. A `router` hides its settings,
        and drops `logit_bias` and the keys in `drops`."""
        self.context_length, self.incremental, self.model = context_length, incremental, model
        self.api_key, self.skip_tokenizer, self.vocab_size = api_key, skip_tokenizer, vocab_size
        self.tokenize, self.server_info, self.router = tokenize, server_info or {}, router
        self.script, self.keep_log, self.port = script, keep_log, port
        self.mixture, self.drops = mixture, RECORDING_KEYS if router else ()
        self.damage = lambda meta: None
        """Changes the `meta_info` of each answer's last event."""
        self.version = "default"
        self.gathers = False
        """Whether it heeds `stream_interval`. Tokens before a `hold` may then stay unsent."""
        self.keep_rests = True
        """Whether a request that goes on from a cut reply gets its rest, or the next reply."""
        self.queue = deque()
        self.log = []
        self._unfinished = {}
        self._unrouted = set()
        self._running = {}
        self._aborting = set()
        self._unpaused = asyncio.Event()
        self._unpaused.set()
        self._runner = None

    @property
    def url(self):
        return f"http://127.0.0.1:{self.port}"

    @property
    def in_flight(self):
        return len(self._running)

    def say(self, ids, **options):
        self.queue.append(Scripted(list(ids), **options))

    def pause(self, mode="abort"):
        self._unpaused.clear()
        if mode == "abort":
            self.abort_all()

    def resume(self):
        self._unpaused.set()

    def update_version(self, version, abort=True):
        self.version = version
        if abort:
            self.abort_all()

    def abort_all(self):
        """A request that is in a `hold` is aborted once it is let go."""
        self._aborting.update(self._running)

    async def asked(self, count=1):
        """Waits until the log has `count` requests, and gives the last of those."""
        async with asyncio.timeout(60):
            while len(self.log) < count:
                await asyncio.sleep(0.005)
        return self.log[count - 1]

    async def start(self):
        """Listens on the same port as before, if it has run before."""
        app = web.Application(client_max_size=2**30, middlewares=[self._guard])
        app.add_routes(self.routes())
        self._runner = web.AppRunner(app, access_log=None, handler_cancellation=True, shutdown_timeout=0.01)
        await self._runner.setup()
        await web.TCPSite(self._runner, "127.0.0.1", self.port, backlog=4096).start()
        self.port = self._runner.addresses[0][1]

    async def stop(self):
        """Dies: open connections are cut."""
        if runner := self._runner:
            self._runner = None
            for site in runner.sites:
                await site.stop()
            for connection in runner.server.connections:
                if connection.transport:
                    connection.transport.abort()
            await runner.cleanup()

    async def __aenter__(self):
        await self.start()
        return self

    async def __aexit__(self, *_):
        await self.stop()

    def routes(self):
        of_workers = {
            "/ready": self._ready,
            "/model_info": self._model_info,
            "/server_info": self._server_info,
        }
        return [
            web.post("/generate", self.generate),
            web.get("/health", self._ready),
            web.get("/get_model_info", self._model_info),
            web.get("/v1/models", self._models),
            web.get("/v1/loads", self._loads),
            web.post("/pause_generation", self._pause),
            web.post("/continue_generation", self._continue),
            web.post("/update_weight_version", self._update_version),
            *([] if self.router else [web.get(*route) for route in of_workers.items()]),
            *([web.post("/tokenize", self._tokenize)] if self.tokenize else []),
        ]

    @web.middleware
    async def _guard(self, request, handler):
        guarded = self.api_key and request.path not in ("/health", "/ready")
        if guarded and request.headers.get("Authorization") != f"Bearer {self.api_key}":
            return json_response({"error": "Unauthorized"}, 401)
        return await handler(request)

    async def _ready(self, request):
        return web.Response(status=200 if self._unpaused.is_set() else 503)

    async def _model_info(self, request):
        paths = {"model_path": self.model, "tokenizer_path": self.model}
        return json_response(paths | {"weight_version": self.version})

    async def _models(self, request):
        model = {"id": self.model, "owned_by": "sglang", "max_model_len": self.context_length}
        return json_response({"object": "list", "data": [{"id": self.model} if self.router else model]})

    async def _loads(self, request):
        return json_response({"loads": [{"num_running_reqs": self.in_flight, "num_waiting_reqs": 0}]})

    async def _server_info(self, request):
        info = {
            "tokenizer_path": self.model,
            "max_req_input_len": self.context_length - 6,
            "incremental_streaming_output": self.incremental,
            "skip_tokenizer_init": self.skip_tokenizer,
            "allow_auto_truncate": False,
            "api_key": self.api_key,
            "enable_return_routed_experts": self.mixture is not None,
            "sampling_mask_max_tokens": LARGEST_MASK,
        }
        return json_response(info | self.server_info)

    async def _tokenize(self, request):
        return json_response({"tokens": self.tokenize((await request.json())["prompt"])})

    async def _pause(self, request):
        self.pause((await request.json()).get("mode", "abort"))
        return json_response({"status": "ok"})

    async def _continue(self, request):
        self.resume()
        return json_response({"status": "ok"})

    async def _update_version(self, request):
        body = await request.json()
        self.update_version(body["new_version"], body.get("abort_all_requests", True))
        return json_response({"success": True})

    async def generate(self, request):
        body = msgspec.json.decode(await request.read())
        exchange = self.exchange_of(body, dict(request.headers) if self.keep_log else {})
        if self.keep_log:
            self.log.append(exchange)
        try:
            return await self._answer(request, exchange)
        except (asyncio.CancelledError, ConnectionError):
            exchange.hung_up = exchange.finish is None
            raise
        finally:
            self._running.pop(id(exchange), None)
            self._aborting.discard(id(exchange))
            exchange.ended.set()

    def exchange_of(self, body, headers):
        if self.router:
            body["sampling_params"].pop("logit_bias", None)
            body.pop("cache_salt", None)
        for key in self.drops:
            body.pop(key, None)
        return Exchange(body, headers, body["input_ids"])

    def budget_of(self, exchange):
        return exchange.sampling.get("max_new_tokens", 128)

    def problem_with(self, exchange):
        sampling, size = exchange.sampling, len(exchange.prompt)
        if unknown := sampling.keys() - SAMPLING_KEYS:
            return f"unknown field `{min(unknown)}`"
        if sampling.get("top_k") == 0 or sampling.get("top_p") == 0:
            return "top_k and top_p must not be 0."
        top_k = 1 if sampling.get("temperature") == 0 else sampling.get("top_k", -1)
        if exchange.body.get("return_sampling_mask") and not 1 <= top_k <= LARGEST_MASK:
            return "A mask needs a top_k from 1 to --sampling-mask-max-tokens."
        if not 0 <= exchange.body.get("routed_experts_start_len", 0) <= size:
            return "routed_experts_start_len lies outside the prompt."
        if self.skip_tokenizer and (sampling.get("stop") or sampling.get("json_schema")):
            return "Stop strings and grammars are unavailable when skip_tokenizer_init=True."
        if self.vocab_size and not 0 <= min(exchange.prompt) <= max(exchange.prompt) < self.vocab_size:
            return "An input id is outside the vocabulary, which would have killed SGLang."
        if size > (longest := self.context_length - 6):
            return f"Input length ({size} tokens) exceeds the maximum allowed length ({longest} tokens)."
        if (total := size + self.budget_of(exchange)) > self.context_length:
            return (
                "Requested token count exceeds the model's maximum context length. This model's maximum "
                f"context length is {self.context_length} tokens on this server. You requested a total of "
                f"{total} tokens: {size} tokens from the input messages."
            )
        return None

    async def _answer(self, request, exchange):
        stream = exchange.body.get("stream")
        if problem := self.problem_with(exchange):
            return self.refusal(400, problem, stream)
        await self._unpaused.wait()
        self._running[id(exchange)] = exchange
        reply = await self._next_reply(exchange)
        if reply is None:
            return self.refusal(500, "The scripted engine has nothing to say.", False)
        if reply.status:
            return self.refusal(reply.status, reply.message, stream)
        response, sent = web.StreamResponse(headers={"Content-Type": "text/event-stream"}), 0
        interval = exchange.sampling.get("stream_interval", 1) if self.gathers else 1
        if stream:
            await response.prepare(request)
        while not exchange.finish:
            if len(exchange.ids) == reply.die_after:
                self._keep_rest(exchange, reply)
                await asyncio.sleep(0.05)
                request.transport.abort()
                return response
            await self._step(exchange, reply, stream)
            if stream and (exchange.finish or not sent or len(exchange.ids) - sent >= interval):
                event = self._encode(exchange, reply, sent if self.incremental else 0)
                await response.write(b"data: %b\n\n" % event)
                sent = len(exchange.ids)
                exchange.events += 1
        if not stream:
            return web.Response(body=self._encode(exchange, reply, 0), content_type="application/json")
        with suppress(ConnectionError):
            await response.write_eof(b"data: [DONE]\n\n")
        return response

    def refusal(self, status, message, stream):
        if not stream:
            flat = {"object": "error", "message": message, "code": status}
            return json_response({"error": {"message": message}} if status == 400 else flat, status)
        event = {"error": {"message": message, "code": status}}
        if status != 400:
            finish = {"type": "abort", "message": message, "status_code": status}
            event = {"output_ids": [], "meta_info": {"finish_reason": finish, "completion_tokens": 0}}
        events = b"data: %b\n\ndata: [DONE]\n\n" % msgspec.json.encode(event)
        return web.Response(body=events, content_type="text/event-stream")

    async def _next_reply(self, exchange):
        if not self.budget_of(exchange) or self._is_for_records_alone(exchange):
            return Scripted([0])
        if self._unfinished and (rests := self._unfinished.pop(key := hash(tuple(exchange.prompt)), None)):
            if rests[1:]:
                self._unfinished[key] = rests[1:]
            return rests[0]
        if self.queue:
            return self.queue.popleft()
        reply = self.script(exchange.body) if self.script else None
        reply = await reply if inspect.isawaitable(reply) else reply
        return reply if reply is None or isinstance(reply, Scripted) else Scripted(list(reply))

    def _is_for_records_alone(self, exchange):
        """The gateway's trial, or its request for the experts of a reply that ended without them."""
        if self.budget_of(exchange) != 1:
            return False
        return exchange.prompt == [1, 2, 3] or hash(tuple(exchange.prompt)) in self._unrouted

    async def _step(self, exchange, reply, stream):
        done, budget = len(exchange.ids), self.budget_of(exchange)
        if reply.hold and done == reply.hold_after:
            await reply.hold.wait()
        count = reply.per_event if stream or reply.delay else len(reply.ids)
        marks = (reply.abort_after, reply.die_after, reply.hold_after)
        end = min(done + count, len(reply.ids), budget, *(mark for mark in marks if mark and mark > done))
        if reply.delay:
            await asyncio.sleep(reply.delay * (end - done))
        if id(exchange) not in self._aborting:
            await self._unpaused.wait()
        if id(exchange) in self._aborting or done == reply.abort_after:
            exchange.finish = ABORTED
            self._keep_rest(exchange, reply)
            return
        self._sample(exchange, reply, done, end)
        if end == len(reply.ids):
            matched = "NaN happened" if reply.broken == "nan" else reply.stop_string or reply.ids[-1]
            exchange.finish = {"type": "stop", "matched": matched}
        elif end == budget:
            exchange.finish = {"type": "length", "length": budget}

    def _sample(self, exchange, reply, start, end):
        ids, position = reply.ids[start:end], len(exchange.prompt) + start
        exchange.ids += ids
        if reply.logprobs:
            exchange.logprobs += reply.logprobs[start:end]
        else:
            exchange.logprobs += [logprob_of(at, token) for at, token in enumerate(ids, position)]
        if exchange.versions and exchange.versions[-1]["version"] == self.version:
            exchange.versions[-1]["end"] = end
        else:
            exchange.versions.append({"version": self.version, "start": start, "end": end})

    def _keep_rest(self, exchange, reply):
        if exchange.body.get("return_routed_experts") and exchange.ids:
            self._unrouted.add(hash((*exchange.prompt, *exchange.ids[:-1])))
        if not self.keep_rests:
            return
        done = len(exchange.ids)
        rest = replace(reply, ids=reply.ids[done:], logprobs=reply.logprobs and reply.logprobs[done:])
        rest.abort_after = rest.die_after = rest.hold = None
        self._unfinished.setdefault(hash((*exchange.prompt, *exchange.ids)), []).append(rest)

    def _encode(self, exchange, reply, start):
        encoded = msgspec.json.encode(self.event_of(exchange, reply, start))
        return encoded.replace(b'"NaN"', b"NaN") if reply.broken else encoded

    def event_of(self, exchange, reply, start):
        ids = exchange.ids[start:]
        entries = [
            [logprob, token, None] for logprob, token in zip(exchange.logprobs[start:], ids, strict=True)
        ]
        meta = {
            "id": exchange.body.get("rid"),
            "finish_reason": exchange.finish,
            "prompt_tokens": len(exchange.prompt),
            "weight_version": self.version,
            "output_token_logprobs": entries,
            "completion_tokens": len(exchange.ids),
            "cached_tokens": 0,
        }
        if count := exchange.body.get("top_logprobs_num"):
            meta["output_top_logprobs"] = [
                [[logprob - rank, token + rank, None] for rank in range(count)]
                for logprob, token, _ in entries
            ]
        if (first := exchange.body.get("logprob_start_len", -1)) >= 0:
            scored = enumerate(exchange.prompt[first:], first)
            meta["input_token_logprobs"] = [
                [logprob_of(at, token) if at > first else None, token, None] for at, token in scored
            ]
        if exchange.body.get("return_sampling_mask"):
            placed = enumerate(ids, len(exchange.prompt) + start)
            meta["output_token_sampling_mask"] = [mask_of(at, token) for at, token in placed]
            meta["output_token_sampling_logprobs"] = [logprob_in_mask(entry[0]) for entry in entries]
        if exchange.finish:
            meta["weight_versions"] = exchange.versions
            is_lost = reply.loses_experts and exchange.finish == ABORTED
            if self.mixture and exchange.body.get("return_routed_experts") and not is_lost:
                first = exchange.body.get("routed_experts_start_len", 0)
                meta["routed_experts"] = self.mixture.route(exchange.prompt + exchange.ids, first).tobytes()
            _damage(meta, reply.broken)
            self.damage(meta)
        return {"text": "not the reply", "output_ids": ids, "meta_info": meta}


def _damage(meta, how):
    entries = meta["output_token_logprobs"]
    match how:
        case "null_logprob":
            entries[-1][0] = None
        case "nan_logprob":
            entries[-1][0] = "NaN"
        case "wrong_ids":
            entries[-1][1] += 1
        case "few_logprobs":
            entries.pop()
        case "no_logprobs":
            del meta["output_token_logprobs"]
