"""One generation, joined from as many requests as aborts and crashes make of it."""

from msgspec.structs import replace

from client_sdk.records import VersionSpan
from gateway_service.core.tokens import SampledTokens, ids_json
from gateway_service.engines.base import Chunk, Finish, Generation, Output, StopReason
from gateway_service.errors import Breakdown, EngineFault, Unavailable


class Progress:
    def __init__(self, generation: Generation) -> None:
        self._generation = generation
        self.tokens = SampledTokens()
        self.reason: StopReason | None = None
        self._versions: list[VersionSpan] = []
        self._output: Output | None = None
        self._offset = self._given = self._resumed = self._cached = 0

    def note(self, output: Output) -> None:
        """Takes what is new in the output of the current request."""
        self._output = output
        news = output.tokens[len(self.tokens) - self._offset :]
        if self._offset:
            # The prompt of a resumed request ends with the tokens that were sampled before it.
            news.context_columns = {
                name: items[: -self._offset] for name, items in news.context_columns.items()
            }
        self.tokens.extend(news)
        if output.reason and output.reason != "abort":
            self.reason = output.reason

    def take_back(self, fault: EngineFault) -> None:
        """Drops what the current request has answered. What has been given out must be sound."""
        if self._given <= self._offset:
            self.tokens = self.tokens[: self._offset] if self._offset else SampledTokens()
            self.reason = self._output = None
        elif not isinstance(fault, Breakdown):
            raise fault

    def settle(self) -> None:
        """Closes the current request, however it ended, and sees whether anything is left to sample."""
        if (output := self._output) is None:
            return
        if not self._offset:
            self._cached = output.cached_tokens
        self._join(output.versions)
        self._output = None
        self._resumed, self._offset = self._offset, len(self.tokens)
        if output.reason == "abort" and not self._generation.resume:
            raise Unavailable("The engine aborted the generation, and this session has on_abort=fail.")
        if self.tokens.ids and not self.reason:
            self.reason = self._reached_end()

    def rest(self) -> Generation:
        """What to ask for next."""
        generation = self._generation
        if not self.tokens.ids:
            return generation
        if generation.json_schema is not None or self._inside_stop_string():
            # An engine would start its grammar, or its search for a stop string, afresh.
            raise Unavailable("The engine was interrupted where this reply cannot be resumed. Ask again.")
        budget = generation.sampling.max_tokens
        sampling = replace(generation.sampling, max_tokens=budget and budget - len(self.tokens))
        prompt = [*generation.prompt, ids_json(self.tokens.ids)]
        return replace(
            generation,
            prompt=prompt,
            prompt_tokens=generation.prompt_tokens + len(self.tokens),
            sampling=sampling,
        )

    @property
    def has_news(self) -> bool:
        return len(self.tokens) > self._given

    def chunk(self, finish: Finish | None = None) -> Chunk:
        start, self._given = self._given, len(self.tokens)
        return Chunk(self.tokens[start:], finish)

    def finish(self, reason: StopReason, worker: str) -> Finish:
        return Finish(
            reason=reason,
            weight_versions=self._versions,
            cached_tokens=self._cached,
            resumed_tokens=self._resumed,
            worker=worker,
        )

    def _join(self, spans: list[VersionSpan]) -> None:
        """Each span runs up to the start of the next, since a cut stream does not tell their ends."""
        starts = [min(self._offset + span.start, len(self.tokens)) for span in spans]
        for span, start, end in zip(spans, starts, [*starts[1:], len(self.tokens)], strict=False):
            last = self._versions[-1] if self._versions else None
            if last and last.version == span.version and last.end == start:
                self._versions[-1] = replace(last, end=end)
            elif start < end:
                self._versions.append(VersionSpan(span.version, start, end))

    def _reached_end(self) -> StopReason | None:
        """An abort can come with the very token that would have ended the reply."""
        generation = self._generation
        if self.tokens.ids[-1] in generation.stop_ids:
            return "stop_token"
        if generation.sampling.stop and generation.decode:
            text = generation.decode(self.tokens.ids)
            if any(stop in text for stop in generation.sampling.stop):
                return "stop_string"
        return "length" if len(self.tokens) == generation.sampling.max_tokens else None

    def _inside_stop_string(self) -> bool:
        stops, decode = self._generation.sampling.stop, self._generation.decode
        if not stops or decode is None:
            return bool(stops)
        openings = tuple(stop[:length] for stop in stops for length in range(1, len(stop)))
        return decode(self.tokens.ids).endswith((*openings, "\N{REPLACEMENT CHARACTER}"))
