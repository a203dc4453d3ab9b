"""Picks a token as SGLang does: logprobs come after penalties, bias, grammar and temperature, before cuts."""

import random
from functools import cached_property
from typing import Any

import llguidance.hf
import torch
from llguidance import LLMatcher, LLTokenizer

from gateway_service.errors import InvalidRequest
from gateway_service.local_engine.wire import SamplingParams

GREEDY_BELOW = 1e-6


class Grammars:
    def __init__(self, tokenizer: Any, vocab_size: int) -> None:
        self._tokenizer, self._vocab_size = tokenizer, vocab_size

    @cached_property
    def _vocabulary(self) -> LLTokenizer:
        return llguidance.hf.from_tokenizer(self._tokenizer, self._vocab_size)

    def matcher(self, schema: str) -> LLMatcher:
        try:
            # With free whitespace, a small model can write blanks until its budget ends.
            grammar = LLMatcher.grammar_from_json_schema(schema, {"whitespace_pattern": " ?"})
        except ValueError as error:
            raise InvalidRequest(f"json_schema: {error}") from None
        matcher = LLMatcher(self._vocabulary, grammar, log_level=0)
        if matcher.is_error():
            raise InvalidRequest(f"json_schema: {matcher.get_error()}")
        return matcher


class Sampler:
    def __init__(self, params: SamplingParams, matcher: LLMatcher | None) -> None:
        self._params, self._matcher = params, matcher

    def pick(self, logits: torch.Tensor, sampled: list[int], position: int) -> tuple[int, torch.Tensor]:
        """The next token, and the logprobs of the whole vocabulary."""
        params = self._params
        logits = self._adjust(logits.clone(), sampled)
        greedy = params.temperature < GREEDY_BELOW
        logprobs = (logits if greedy else logits / params.temperature).log_softmax(-1)
        if logprobs.isnan().any():
            raise ArithmeticError("The logits hold a NaN.")
        token = int(logprobs.argmax()) if greedy else self._draw(logprobs.exp(), position)
        if self._matcher and not self._matcher.consume_token(token):
            raise ArithmeticError(f"The grammar failed: {self._matcher.get_error()}")
        return token, logprobs

    def _adjust(self, logits: torch.Tensor, sampled: list[int]) -> torch.Tensor:
        params = self._params
        if sampled and (
            params.frequency_penalty or params.presence_penalty or params.repetition_penalty != 1
        ):
            tokens, counts = torch.tensor(sampled).unique(return_counts=True)  # type: ignore[no-untyped-call]
            seen = logits[tokens] - counts * params.frequency_penalty - params.presence_penalty
            logits[tokens] = torch.where(
                seen < 0, seen * params.repetition_penalty, seen / params.repetition_penalty
            )
        if params.logit_bias:
            logits[list(params.logit_bias)] += torch.tensor(list(params.logit_bias.values()))
        if self._matcher:
            allowed = torch.frombuffer(bytearray(self._matcher.compute_logit_bias()), dtype=torch.uint8)
            logits.masked_fill_(allowed[: len(logits)] == 0, -torch.inf)
        return logits

    def _draw(self, chances: torch.Tensor, position: int) -> int:
        params = self._params
        if params.top_k > 0 or params.top_p < 1:
            best, tokens = chances.topk(min(params.top_k, len(chances)) if params.top_k > 0 else len(chances))
            best[best.cumsum(0) - best > params.top_p] = 0
            chances = torch.zeros_like(chances).scatter_(0, tokens, best)
        if params.min_p:
            chances[chances < chances.max() * params.min_p] = 0
        # Seeded by position, so that a resumed request goes on as the whole one would have.
        seed = None if params.sampling_seed is None else f"{params.sampling_seed} {position}"
        totals = chances.cumsum(0, dtype=torch.float64)
        return int(torch.searchsorted(totals, totals[-1] * random.Random(seed).random(), right=True))
