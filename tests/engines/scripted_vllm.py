"""The scripted engine in the shapes of vLLM 0.35's source. vLLM itself has not been run."""

from aiohttp import web

from tools.support.scripted_engine import Exchange, ScriptedEngine, json_response, logprob_of

SAMPLING_KEYS = {
    *("max_tokens", "temperature", "top_p", "top_k", "min_p", "frequency_penalty", "presence_penalty"),
    *("repetition_penalty", "seed", "stop", "stop_token_ids", "logit_bias", "logprobs", "prompt_logprobs"),
    "structured_outputs",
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

    def routes(self):
        return [
            *(route for route in super().routes() if route.path not in SGLANG_ONLY),
            *([web.post("/inference/v1/generate", self.generate)] if self.token_route else []),
            web.get("/health", self._alive),
            web.get("/v1/models", self._models),
        ]

    async def _alive(self, request):
        return web.Response()

    async def _models(self, request):
        model = {"id": "policy", "owned_by": "vllm", "root": self.model, "max_model_len": self.context_length}
        return json_response({"object": "list", "data": [model]})

    async def generate(self, request):
        if "token_ids" not in await request.json():
            return self.refusal(400, "1 validation error: token_ids: Field required", False)
        return await super().generate(request)

    def exchange_of(self, body, headers):
        return Exchange(body, headers, body["token_ids"])

    def budget_of(self, exchange):
        return min(exchange.sampling["max_tokens"], self.context_length - len(exchange.prompt))

    def problem_with(self, exchange):
        size = len(exchange.prompt)
        if unknown := exchange.sampling.keys() - SAMPLING_KEYS:
            return f"Unknown sampling parameter {min(unknown)}"
        if size > self.context_length:
            return (
                f"This model's maximum context length is {self.context_length} tokens. However, your prompt "
                f"contains {size} input tokens, which exceeds this limit even without any output tokens."
            )
        return None

    def refusal(self, status, message, stream):
        return json_response({"error": {"message": message, "param": None, "code": status}}, status)

    def event_of(self, exchange, reply, start):
        finish, count = exchange.finish or {}, exchange.sampling.get("logprobs")
        scored = zip(exchange.ids[start:], exchange.logprobs[start:], strict=True)
        content = [self._entry(*pair) | {"top_logprobs": self._top(*pair, count or 0)} for pair in scored]
        choice = {
            "index": 0,
            "token_ids": exchange.ids[start:],
            "logprobs": None if count is None else {"content": content},
            "finish_reason": finish.get("type"),
            "stop_reason": reply.stop_string if finish.get("type") == "stop" else None,
            "weight_versions": exchange.versions if finish else None,
        }
        event = {"request_id": "generate-tokens-1", "choices": [choice], "usage": None}
        if "prompt_logprobs" in exchange.sampling:
            later = list(enumerate(exchange.prompt))[1:]
            entries = [{token: {"logprob": logprob_of(at, token), "rank": 1}} for at, token in later]
            event["prompt_logprobs"] = [None, *entries]
        return event

    def _entry(self, token, logprob):
        return {"logprob": logprob} | (
            {"token": f"token_id:{token}"} if self.ids_as_text else {"token_id": token}
        )

    def _top(self, token, logprob, count):
        return [self._entry(token + rank, logprob - rank) for rank in range(max(count, 1))]
