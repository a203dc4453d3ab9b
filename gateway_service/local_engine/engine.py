"""A model and its tokenizer, and the checks that a request must pass to reach them."""

import asyncio
from collections.abc import Mapping

from gateway_service.errors import InvalidRequest, StartupError
from gateway_service.local_engine.checkpoint import checkpoint_folder
from gateway_service.local_engine.job import Job
from gateway_service.local_engine.loading import load_image_processor, load_tokenizer
from gateway_service.local_engine.model import Model
from gateway_service.local_engine.pictures import PictureReader, Prompt
from gateway_service.local_engine.sampler import Grammars, Sampler
from gateway_service.local_engine.scheduler import Scheduler
from gateway_service.local_engine.wire import GenerateRequest, SamplingParams


class Engine:
    def __init__(
        self, name: str, context_length: int | None, lora_paths: Mapping[str, str] | None = None
    ) -> None:
        self.name = name
        folder = checkpoint_folder(name)
        self.tokenizer, model = load_tokenizer(folder), Model(folder)
        if not (length := context_length or model.context_length):
            raise StartupError(
                f"The model {name!r} does not state its context length. Give --context-length."
            )
        if length > (model.context_length or length):
            raise StartupError(f"--context-length is above the {model.context_length} tokens of {name!r}.")
        self.context_length = length
        # SGLang's margin, from which the gateway works out the context length.
        self.longest_prompt = length - 6
        self.scheduler = Scheduler(model)
        for adapter, path in (lora_paths or {}).items():
            self.scheduler.adapters[adapter] = model.load_adapter(adapter, path)
        self.pictures: PictureReader | None = None
        if model.placeholder is not None:
            self.pictures = PictureReader(load_image_processor(name), model.placeholder)
        self._eos_ids = {*model.eos_ids, self.tokenizer.eos_token_id}
        self._grammars = Grammars(self.tokenizer, model.vocab_size)

    async def job(self, request: GenerateRequest) -> Job:
        self._check_ids(request)
        prompt = await self._prompt(request)
        self._check_length(len(prompt.ids), request.sampling_params)
        params, matcher = request.sampling_params, None
        if params.json_schema is not None:
            matcher = await asyncio.to_thread(self._grammars.matcher, params.json_schema)
        adapter = None if request.lora_path is None else await self.scheduler.adapter(request.lora_path)
        return Job(request, prompt, adapter, Sampler(params, matcher), self._eos_ids, self.tokenizer.decode)

    async def _prompt(self, request: GenerateRequest) -> Prompt:
        if not (urls := request.image_data):
            return Prompt(request.input_ids, request.input_ids)
        if self.pictures is None:
            raise InvalidRequest("image_data cannot be used: this engine runs its model on text only.")
        urls = [urls] if isinstance(urls, str) else urls
        return await asyncio.to_thread(self.pictures.prompt, request.input_ids, urls)

    def _check_length(self, size: int, params: SamplingParams) -> None:
        if size > self.longest_prompt:
            raise InvalidRequest(
                f"Input length ({size} tokens) exceeds the maximum ({self.longest_prompt} tokens)."
            )
        if size + params.max_new_tokens > self.context_length:
            raise InvalidRequest(
                f"This model's maximum context length is {self.context_length} tokens. "
                f"You requested a total of {size + params.max_new_tokens} tokens."
            )

    def _check_ids(self, request: GenerateRequest) -> None:
        params, vocab_size = request.sampling_params, self.scheduler.model.vocab_size
        for name, ids in (("input_ids", request.input_ids), ("logit_bias", params.logit_bias)):
            if ids and not 0 <= min(ids) <= max(ids) < vocab_size:
                raise InvalidRequest(f"{name} holds an id outside the vocabulary of {vocab_size} tokens.")
