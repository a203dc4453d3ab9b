"""The scripted engine in the shapes of vLLM's source, from 0.23 to 0.36."""

import math
from uuid import uuid4

from aiohttp import web

from tools.support.scripted_engine import Exchange, Scripted, ScriptedEngine, json_response, logprob_of

SAMPLING_KEYS = {
    *("max_tokens", "temperature", "top_p", "top_k", "min_p", "frequency_penalty", "presence_penalty"),
    *("repetition_penalty", "seed", "stop", "stop_token_ids", "logit_bias", "logprobs", "prompt_logprobs"),
    *("structured_outputs", "watermarking", "stream_interval"),
}
SGLANG_ONLY = (
    "/generate",
    "/ready",
    "/health",
    "/model_info",
    "/get_model_info",
    "/server_info",
    "/v1/models",
)


class ScriptedVllm(ScriptedEngine):
    """SGLang's routes for pausing stay, since only the tests call them."""

    token_route = True
    ids_as_text = False

    def __init__(
        self, *args, release=36, mode="processed_logprobs", dev_mode=True, loras=(), spell=None, **options
    ):
        """`release` is the number after "0.", and `spell(ids)` turns on /detokenize."""
        super().__init__(*args, **options)
        self.release, self.mode, self.dev_mode, self.loras, self.spell = release, mode, dev_mode, loras, spell
        self.checks_names = True
        self.first_logits = [2.0, 1.0, 0.0, -1.0, -2.0]
        """Of the ids from 0 up, for a request of one token after the prompt [1]. It needs no script."""
        self.edit = lambda event: None
        """Changes each event before it is sent."""

    def routes(self):
        return [
            *(route for route in super().routes() if route.path not in SGLANG_ONLY),
            *([web.post("/inference/v1/generate", self.generate)] if self.token_route else []),
            *([web.get("/server_info", self._server_info)] if self.dev_mode else []),
            *([web.get("/weight_info", self._weight_info)] if self.dev_mode and self.release >= 30 else []),
            *([web.post("/detokenize", self._detokenize)] if self.spell else []),
            web.get("/health", self._alive),
            web.get("/v1/models", self._models),
        ]

    async def _alive(self, request):
        return web.Response()

    async def _models(self, request):
        model = {"id": "policy", "owned_by": "vllm", "root": self.model, "max_model_len": self.context_length}
        loras = [
            {"id": name, "owned_by": "vllm", "root": f"/{name}", "parent": "policy"} for name in self.loras
        ]
        return json_response({"object": "list", "data": [model | {"parent": None}, *loras]})

    async def _server_info(self, request):
        if self.dev_mode == "without pip":
            return self.refusal(500, "'NoneType' object has no attribute 'splitlines'", False)
        if request.query.get("config_format") != "json":
            return json_response({"vllm_config": f"model={self.model!r}"})
        return json_response({"vllm_config": {"model_config": {"logprobs_mode": self.mode}}})

    async def _weight_info(self, request):
        return json_response({"weight_version": self.version})

    async def _detokenize(self, request):
        return json_response({"prompt": self.spell((await request.json())["tokens"])})

    async def generate(self, request):
        body = await request.json()
        if "token_ids" not in body:
            return self.refusal(400, "1 validation error: token_ids: Field required", False)
        if self.checks_names and body.get("model") not in (None, "policy", *self.loras):
            return self.refusal(404, f"The model `{body['model']}` does not exist.", False)
        return await super().generate(request)

    def exchange_of(self, body, headers):
        return Exchange(body, headers, body["token_ids"])

    def budget_of(self, exchange):
        return min(exchange.sampling["max_tokens"], self.context_length - len(exchange.prompt))

    def problem_with(self, exchange):
        size, salt = len(exchange.prompt), exchange.body.get("cache_salt", "")
        if unknown := exchange.sampling.keys() - SAMPLING_KEYS:
            return f"Unknown sampling parameter {min(unknown)}"
        if len(salt) > 128 or set(salt) & set("@/\\\0"):
            return "Parameter 'cache_salt' is too long or has a forbidden character."
        if size > self.context_length:
            return (
                f"This model's maximum context length is {self.context_length} tokens. However, your prompt "
                f"contains {size} input tokens, which exceeds this limit even without any output tokens."
            )
        return None

    def refusal(self, status, message, stream):
        return json_response({"error": {"message": message, "param": None, "code": status}}, status)

    async def _next_reply(self, exchange):
        if not is_trial(exchange):
            return await super()._next_reply(exchange)
        temperature = exchange.sampling["temperature"] if self.mode.startswith("processed") else 1
        total = sum(math.exp(logit / temperature) for logit in self.first_logits)
        return Scripted([0], logprobs=[self.first_logits[0] / temperature - math.log(total)])

    def event_of(self, exchange, reply, start):
        stream, name = exchange.body.get("stream"), exchange.body.get("model")
        request_id = exchange.headers.get("X-Request-Id") or exchange.body.get("request_id")
        choice = self._choice(exchange, reply, start)
        event = {"request_id": f"generate-tokens-{request_id}", "choices": [choice], "usage": None}
        if exchange.finish:
            event["usage"] = {"prompt_tokens": len(exchange.prompt), "completion_tokens": len(exchange.ids)}
        if not stream:
            event["model"] = name if name in self.loras else "policy"
        if self.release <= 30:
            del choice["stop_reason"], choice["weight_versions"]
            if stream and not choice["token_ids"]:
                event["choices"] = []
        if self.release <= 23 and not stream:
            event = {"request_id": uuid4().hex[:16], "choices": [choice]}
        if "prompt_logprobs" in exchange.sampling:
            later = list(enumerate(exchange.prompt))[1:]
            entries = [{token: {"logprob": logprob_of(at, token), "rank": 1}} for at, token in later]
            event["prompt_logprobs"] = [None, *entries]
        self.edit(event)
        return event

    def _choice(self, exchange, reply, start):
        finish, count = exchange.finish or {}, exchange.sampling.get("logprobs")
        scored = zip(exchange.ids[start:], exchange.logprobs[start:], strict=True)
        content = [self._entry(*pair) | {"top_logprobs": self._top(*pair, count or 0)} for pair in scored]
        return {
            "index": 0,
            "token_ids": exchange.ids[start:],
            "logprobs": None if count is None else {"content": content},
            "finish_reason": finish.get("type"),
            "stop_reason": reply.stop_string if finish.get("type") == "stop" else None,
            "weight_versions": exchange.versions if finish else None,
        }

    def _entry(self, token, logprob):
        if self.ids_as_text or self.release <= 30:
            return {"logprob": logprob, "token": f"token_id:{token}"}
        return {"logprob": logprob, "token_id": token}

    def _top(self, token, logprob, count):
        return [self._entry(token + rank, logprob - rank) for rank in range(max(count, 1))]


def is_trial(exchange):
    return exchange.prompt == [1] and exchange.sampling["max_tokens"] == 1
