"""One request to generate, from its prompt to its last event."""

import asyncio
from collections.abc import Callable, Collection
from typing import Any

import torch

from gateway_service.local_engine.adapter import Adapter
from gateway_service.local_engine.cache import Memory
from gateway_service.local_engine.model import Segment
from gateway_service.local_engine.pictures import Prompt
from gateway_service.local_engine.sampler import Sampler
from gateway_service.local_engine.wire import GenerateRequest

Entry = tuple[float | None, int, None]


class Job:
    def __init__(
        self,
        request: GenerateRequest,
        prompt: Prompt,
        adapter: Adapter | None,
        sampler: Sampler,
        eos_ids: Collection[int],
        decode: Callable[[list[int]], str],
    ) -> None:
        self.request, self._params = request, request.sampling_params
        self._prompt, self.ids = prompt, list(prompt.keys)
        self.adapter = adapter
        self.memory = Memory((request.cache_salt, adapter and adapter.id))
        self.cached_tokens = 0
        self.finish: dict[str, Any] | None = None
        self.events: asyncio.Queue[dict[str, Any]] = asyncio.Queue()
        self._sampler, self._decode = sampler, decode
        self._stop_ids = set() if self._params.ignore_eos else {*eos_ids, *self._params.stop_token_ids}
        self._sampled: list[Entry] = []
        self._top: list[list[Entry]] = []
        self._versions: list[dict[str, Any]] = []
        self._published = 0
        start = request.logprob_start_len
        self._scored: list[Entry] = [(None, prompt.ids[start], None)] if 0 <= start < len(self.ids) else []

    @property
    def reusable(self) -> int:
        """How many positions may come from a cache, since their logits are not needed."""
        unscored = self.request.logprob_start_len + len(self._scored) - 1
        return unscored if self._scored and not self._sampled else len(self.ids) - 1

    @property
    def pending(self) -> int:
        return len(self.ids) - len(self.memory.ids)

    def segment(self, limit: int) -> Segment:
        start = len(self.memory.ids)
        ids = self.ids[start : start + limit]
        wanted = max(0, start + len(ids) - self.reusable)
        return Segment(self.memory, ids, wanted, self.adapter, self._prompt.pictures)

    def advance(self, logits: torch.Tensor, version: str) -> None:
        """Takes the logits that its last segment wanted."""
        end = len(self.memory.ids)
        for position, row in enumerate(logits, end - len(logits) + 1):
            if position < len(self.ids):
                token = self._prompt.ids[position]
                self._scored.append((float(row.log_softmax(-1)[token]), token, None))
            elif self._params.max_new_tokens:
                self._sample(row, version)
            else:
                self.finish = {"type": "length", "length": 0}

    def abort(self, message: str = "Aborted", status: int | None = None) -> None:
        self.finish = {"type": "abort", "message": message, "status_code": status}

    def publish(self, version: str) -> None:
        """Queues what is new, in the shape of SGLang's incremental stream."""
        start = self._published
        if not self.finish and not (self.request.stream and len(self._sampled) > start):
            return
        self._published = len(self._sampled)
        meta: dict[str, Any] = {
            "finish_reason": self.finish,
            "prompt_tokens": len(self._prompt.ids),
            "completion_tokens": len(self._sampled),
            "cached_tokens": self.cached_tokens,
            "weight_version": version,
            "output_token_logprobs": self._sampled[start:],
            "output_top_logprobs": self._top[start:],
        }
        if self.finish:
            meta |= {"weight_versions": self._versions, "input_token_logprobs": self._scored}
        event = {"output_ids": [entry[1] for entry in self._sampled[start:]], "meta_info": meta}
        if self.request.return_prompt_token_ids:
            event["prompt_token_ids"] = self._prompt.ids
        self.events.put_nowait(event)

    def _sample(self, logits: torch.Tensor, version: str) -> None:
        output = self.ids[len(self._prompt.ids) :]
        token, logprobs = self._sampler.pick(logits, output, len(self.ids))
        self.ids.append(token)
        self._sampled.append((float(logprobs[token]), token, None))
        if count := self.request.top_logprobs_num:
            values, tokens = logprobs.topk(min(count, len(logprobs)))
            self._top.append([(v, t, None) for v, t in zip(values.tolist(), tokens.tolist(), strict=True)])
        if not self._versions or self._versions[-1]["version"] != version:
            self._versions.append({"version": version, "start": len(output)})
        self._versions[-1]["end"] = len(self._sampled)
        self.finish = self._end_of([*output, token])

    def _end_of(self, output: list[int]) -> dict[str, Any] | None:
        if output[-1] in self._stop_ids:
            return {"type": "stop", "matched": output[-1]}
        if stops := self._params.stop:
            # A token holds a byte at least; one more keeps the space that a first token can lose.
            tail = self._decode(output[-max(len(stop.encode()) for stop in stops) - 1 :])
            if found := [stop for stop in stops if stop in tail]:
                return {"type": "stop", "matched": min(found, key=tail.index)}
        if len(output) == self._params.max_new_tokens:
            return {"type": "length", "length": len(output)}
        return None
