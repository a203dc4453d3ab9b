"""The scripted engine with what SGLang's versions and flags change, written from their source."""

import random
from functools import partial

from aiohttp import web

from tools.support.scripted_engine import ScriptedEngine, json_response

DEFAULT_SEED = 42


class ScriptedSglang(ScriptedEngine):
    """Version 1.0.1. It samples one id that depends on the seed, as far as its flags heed one."""

    version_name = "1.0.1"
    drops_adapters = False

    def __init__(self, context_length=256, *, flags=None, adapters=(), draft_tokens=0, **options):
        self.flags, self.adapters, self.draft_tokens = flags or {}, list(adapters), draft_tokens
        self.failures = {}
        """By path, how many more times it answers 500."""
        self.paths = []
        self._chance = random.Random(0)
        shown = {
            "version": self.version_name,
            "max_req_input_len": self.longest_prompt(context_length),
            "enable_lora": bool(adapters) or None,
        }
        super().__init__(context_length, server_info=shown | self.flags, script=self._sample_one, **options)

    @property
    def sampled(self):
        return [exchange for exchange in self.log if exchange.ids]

    def longest_prompt(self, context_length):
        return context_length - 6 - self.draft_tokens

    def overflow(self, limit):
        return f"maximum context length. This model's maximum context length is {limit} tokens on this server"

    def _sample_one(self, body):
        if self.flags.get("enable_deterministic_inference"):
            return [
                random.Random(body["sampling_params"].get("sampling_seed", DEFAULT_SEED)).randrange(10**9)
            ]
        return [self._chance.randrange(10**9)]

    @web.middleware
    async def _guard(self, request, handler):
        self.paths.append(request.path)
        if self.failures.get(request.path):
            self.failures[request.path] -= 1
            return web.Response(status=500, text="Internal Server Error")
        return await super()._guard(request, handler)

    async def _model_info(self, request):
        preferred = {"preferred_sampling_params": self.flags.get("preferred_sampling_params")}
        paths = {"model_path": self.model, "tokenizer_path": self.model}
        return json_response(paths | preferred | {"weight_version": self.version})

    def exchange_of(self, body, headers):
        if self.drops_adapters:
            body.pop("lora_path", None)
        return super().exchange_of(body, headers)

    def problem_with(self, exchange):
        name, size = exchange.body.get("lora_path"), len(exchange.prompt) + self.draft_tokens
        if name and not self.adapters:
            return f"LoRA adapter '{name}' was requested, but LoRA is not enabled. Please launch the server."
        if name and name not in self.adapters:
            return f"Got LoRA adapter that has never been loaded: {name}\nAll loaded adapters: dict_keys([])."
        if (total := size + self.budget_of(exchange)) > self.context_length:
            return (
                f"Requested token count exceeds the model's {self.overflow(self.context_length)}. "
                f"You requested a total of {total} tokens: {size} tokens from the input messages."
            )
        return super().problem_with(exchange)


class OlderSglang(ScriptedSglang):
    """Versions 0.5.12 to 0.5.16."""

    version_name = "0.5.12"

    def routes(self):
        return [route for route in super().routes() if route.path != "/ready"]

    def longest_prompt(self, context_length):
        return context_length - 6

    def overflow(self, limit):
        return f"maximum context length of {limit} tokens"

    def refusal(self, status, message, stream):
        if not stream or status != 400:
            return super().refusal(status, message, stream)
        event = json_response({"error": {"message": message}}).body
        return web.Response(body=b"data: %b\n\ndata: [DONE]\n\n" % event, content_type="text/event-stream")


class UnderVerl(OlderSglang):
    def __init__(self, *, skip_tokenizer=True, **options):
        super().__init__(skip_tokenizer=skip_tokenizer, tokenize=lambda text: [7], **options)
        self.failures = {"/server_info": 10**9, "/tokenize": 10**9 * skip_tokenizer}


SETUPS = {
    "1.0": ScriptedSglang,
    "0.5": OlderSglang,
    "1.0 router": partial(ScriptedSglang, router=True),
    "0.5 router": partial(OlderSglang, router=True),
    "verl": UnderVerl,
}
