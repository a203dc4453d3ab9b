"""One generation, joined from as many requests as aborts, crashes and stops in reasoning make of it."""

from msgspec.structs import replace

from client_sdk.records import VersionSpan
from gateway_service.core.tokens import SampledTokens, ids_json
from gateway_service.engines.base import Chunk, Finish, Generation, Output, StopReason
from gateway_service.errors import Breakdown, GatewayError, Unavailable


class Progress:
    def __init__(self, generation: Generation) -> None:
        self._generation = generation
        self.tokens = SampledTokens()
        self.reason: StopReason | None = None
        self._versions: list[VersionSpan] = []
        self._output: Output | None = None
        self._offset = self._given = self._resumed = self._cached = 0
        self._experts = bytearray()
        self._lost_experts = False
        self._has_ended = False
        """An earlier request has ended the reply, so the current one is for its experts alone."""

    @property
    def is_done(self) -> bool:
        return self.reason is not None and not self._lacks_experts

    @property
    def has_advanced(self) -> bool:
        """In the current request."""
        return len(self.tokens) > self._offset or bool(self._output and self._output.experts)

    def note(self, output: Output) -> None:
        """Takes what is new in the output of the current request."""
        self._output = output
        if self._has_ended:
            return
        self.tokens.extend(output.tokens[len(self.tokens) - self._offset :])
        if output.reason and output.reason != "abort":
            self.reason = output.reason

    def take_back(self, fault: GatewayError) -> None:
        """Drops what the current request has answered. What has been given out must be sound."""
        if self._has_ended:
            self._output = None
        elif self._given <= self._offset:
            self.tokens = self.tokens[: self._offset] if self._offset else SampledTokens()
            self.reason = self._output = None
        elif not isinstance(fault, Breakdown):
            raise fault

    def settle(self) -> None:
        """Closes the current request, however it ended, and sees whether anything is left to sample."""
        if (output := self._output) is None:
            return
        self._output = None
        self._experts += output.experts or b""
        if not self._has_ended:
            self._settle_tokens(output)
            self._has_ended = self.reason is not None
            self._lost_experts |= self._lacks_experts

    def overflowed(self) -> None:
        """An engine takes a slightly shorter prompt than it can sample up to."""
        if self._has_ended:
            raise Unavailable(
                "The engine lost a reply's routed experts, and has no room to redo it. Ask again."
            )
        self.reason, self._has_ended = "length", True

    def _settle_tokens(self, output: Output) -> None:
        if not self._offset:
            # An engine that had to put the request back in its queue may count its cache hits twice.
            self._cached = min(output.cached_tokens, self._generation.prompt_tokens)
        self._join(output.versions)
        new_ids, self._offset = self.tokens.ids[self._offset :], len(self.tokens)
        if output.reason == "abort" and not self._generation.resume:
            raise Unavailable("The engine aborted the generation, and this session has on_abort=fail.")
        is_interrupted = self.reason is None
        if new_ids and (is_interrupted or self._may_go_on(output)):
            self.reason = self._reached_end(new_ids)
        if is_interrupted and not self.reason:
            self._resumed = len(self.tokens)

    def rest(self) -> Generation:
        """What to ask for next."""
        generation = self._generation
        if not self.tokens.ids:
            return generation
        if generation.images and not generation.images.placeholder_ids.isdisjoint(self.tokens.ids):
            # The engine would look for an image to put there.
            raise Unavailable("A reply with an image's placeholder in it cannot be resumed. Ask again.")
        if generation.weight_version and self._versions:
            generation = replace(generation, weight_version=self._versions[-1].version)
        if generation.experts:
            generation = replace(generation, experts=generation.experts.after(self._experts))
        if self._has_ended:
            return _for_experts_alone(generation, self.tokens.ids[:-1])
        if generation.json_schema is not None or (generation.sampling.stop and not generation.watcher):
            # An engine would start its grammar, or its search for a stop string, afresh.
            raise Unavailable("The engine was interrupted where this reply cannot be resumed. Ask again.")
        budget = generation.sampling.max_tokens
        sampling = replace(generation.sampling, max_tokens=budget and budget - len(self.tokens))
        prompt = [*generation.prompt, ids_json(self.tokens.ids)]
        rest = replace(
            generation,
            prompt=prompt,
            prompt_tokens=generation.prompt_tokens + len(self.tokens),
            sampled_before=len(self.tokens),
            sampling=sampling,
        )
        return generation.watcher.narrow(rest) if generation.watcher else rest

    @property
    def has_news(self) -> bool:
        return len(self.tokens) > self._given

    def chunk(self, finish: Finish | None = None) -> Chunk:
        start, self._given = self._given, len(self.tokens)
        return Chunk(self.tokens[start:], finish)

    def finish(self, reason: StopReason, worker: str, *, waited: bool) -> Finish:
        return Finish(
            reason=reason,
            weight_versions=self._versions,
            cached_tokens=self._cached,
            resumed_tokens=self._resumed,
            worker=worker,
            experts=bytes(self._experts),
            experts_recomputed=self._lost_experts,
            waited=waited,
        )

    @property
    def _lacks_experts(self) -> bool:
        """They come only with an answer's end. The next request then gives those of this one too."""
        if not (self.tokens.ids and (wanted := self._generation.experts)):
            return False
        return wanted.after(self._experts).count(self._generation.prompt_tokens + len(self.tokens)) > 0

    def _join(self, spans: list[VersionSpan]) -> None:
        """The engine's spans may cover tokens that it never sent."""
        for span in spans:
            start, end = (min(self._offset + at, len(self.tokens)) for at in (span.start, span.end))
            last = self._versions[-1] if self._versions else None
            if last and last.version == span.version and last.end == start:
                self._versions[-1] = replace(last, end=end)
            elif start < end:
                self._versions.append(VersionSpan(span.version, start, end))

    def _may_go_on(self, output: Output) -> bool:
        """Whether the request may have stopped where the reply does not. No grammar can be resumed."""
        asked = output.generation
        if asked.watcher is None or asked.json_schema is not None:
            return False
        if output.reason == "stop_token":
            return output.tokens.ids[-1] in asked.stop_ids
        return output.reason == "stop_string" or len(output.tokens) == asked.sampling.max_tokens

    def _reached_end(self, new_ids: list[int]) -> StopReason | None:
        """An abort can come with the very token that would have ended the reply."""
        generation = self._generation
        if new_ids[-1] in generation.stop_ids:
            return "stop_token"
        if generation.watcher and generation.watcher.ends_with(new_ids):
            return "stop_string"
        return "length" if len(self.tokens) == generation.sampling.max_tokens else None


def _for_experts_alone(generation: Generation, ids: list[int]) -> Generation:
    """Has the model read `ids` after the prompt. The one token that it then samples is thrown away."""
    return replace(
        generation,
        prompt=[*generation.prompt, ids_json(ids)] if ids else generation.prompt,
        prompt_tokens=generation.prompt_tokens + len(ids),
        sampled_before=len(ids),
        sampling=replace(generation.sampling, max_tokens=1, stop=None),
        json_schema=None,
        watcher=None,
    )
