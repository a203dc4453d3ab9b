"""How each kind of engine is asked for the logprobs of given tokens, and what its answer must show."""

from typing import Any, Protocol, Self

from msgspec import Struct

from client_sdk.blobs import RowImage, data_url
from client_sdk.errors import RolloutError
from client_sdk.records import Trajectory
from client_sdk.teacher.link import Interrupted, Link

# Rounding can lift the logprob of a certain token a little above 0.
HIGHEST_LOGPROB = 1e-3
IMAGE_REMEDY = (
    "It needs the student's image processor and settings, and on SGLang --enable-token-space-processor."
)


class Question(Struct, frozen=True):
    ids: list[int]
    images: list[RowImage]
    positions: list[int]
    """Of the trained tokens. The last is that of the last id."""

    @classmethod
    def about(cls, row: Trajectory) -> Self:
        positions = [at for at, mask in enumerate(row.response_mask, len(row.prompt_ids)) if mask]
        if positions[0] == 0:
            raise RolloutError("It has no prompt, and a first token has no logprob.")
        end = positions[-1] + 1
        images = [image for image in row.images if image.start < end]
        return cls((row.prompt_ids + row.response_ids)[:end], images, positions)

    def unexpanded_ids(self) -> list[int]:
        """An engine takes one placeholder for each image, and repeats it itself."""
        ids, start = [], 0
        for image in self.images:
            ids += self.ids[start : image.start + 1]
            start = image.end
        return ids + self.ids[start:]

    def image_urls(self) -> list[str]:
        return list(map(data_url, self.images))

    def confirm_prompt(self, length: int, ids: list[int] | None) -> None:
        if length != len(self.ids):
            remedy = IMAGE_REMEDY if self.images else "Does it run with --allow-auto-truncate?"
            raise RolloutError(f"The teacher ran {length} tokens in place of {len(self.ids)}. {remedy}")
        if self.images and ids != self.ids:
            raise RolloutError(f"The teacher does not show that it ran the row's own ids. {IMAGE_REMEDY}")


class Api(Protocol):
    async def score(self, link: Link, question: Question) -> list[float]:
        """One logprob for each of the positions."""


class _Finish(Struct):
    type: str
    message: str | None = None
    status_code: int | None = None


class _MetaInfo(Struct):
    finish_reason: _Finish | None = None
    prompt_tokens: int = 0
    input_token_logprobs: list[tuple[float | None, int, Any]] = []


class _SGLangAnswer(Struct):
    meta_info: _MetaInfo
    prompt_token_ids: list[int] | None = None


class SGLang:
    async def score(self, link: Link, question: Question) -> list[float]:
        # The first position that is asked for comes back without a logprob.
        start = question.positions[0] - 1
        body = {
            "input_ids": question.unexpanded_ids(),
            "sampling_params": {"max_new_tokens": 0, "temperature": 0},
            "return_logprob": True,
            "logprob_start_len": start,
        }
        if question.images:
            body |= {"image_data": question.image_urls(), "return_prompt_token_ids": True}
        try:
            answer = await link.ask("/generate", body, _SGLangAnswer, self._require_unaborted)
        except RolloutError as error:
            # A teacher that gives the images fewer tokens, or none, finds the start out of range.
            if question.images and "logprob_start_len" in str(error):
                raise RolloutError(f"{error} {IMAGE_REMEDY}") from None
            raise
        question.confirm_prompt(answer.meta_info.prompt_tokens, answer.prompt_token_ids)
        # SGLang writes 0 for the last id of its vocabulary.
        entries = zip(answer.meta_info.input_token_logprobs, question.ids[start:], strict=False)
        found = {at: value for at, ((value, token, _), own) in enumerate(entries, start) if token in (own, 0)}
        return [_checked(found.get(at), at) for at in question.positions]

    def _require_unaborted(self, answer: _SGLangAnswer) -> None:
        if (finish := answer.meta_info.finish_reason) and finish.type == "abort":
            cause = f"aborted the request: {finish.message!r:.400}."
            if finish.status_code == 400:
                raise RolloutError(f"The teacher {cause}")
            raise Interrupted(cause)


class _Candidate(Struct):
    logprob: float | None


class _Choice(Struct):
    finish_reason: str | None = None


class _VllmAnswer(Struct):
    choices: list[_Choice]
    prompt_logprobs: list[dict[int, _Candidate] | None] | None = None
    prompt_token_ids: list[int] | None = None


class Vllm:
    async def score(self, link: Link, question: Question) -> list[float]:
        sampling = {"max_tokens": 1, "temperature": 0, "prompt_logprobs": 0}
        body: dict[str, Any] = {"token_ids": question.unexpanded_ids(), "sampling_params": sampling}
        if question.images:
            parts = [{"type": "image_url", "url": url} for url in question.image_urls()]
            body |= {"content_parts": parts, "return_token_ids": True}
        answer = await link.ask("/inference/v1/generate", body, _VllmAnswer, self._require_unaborted)
        entries = answer.prompt_logprobs or []
        question.confirm_prompt(len(entries), answer.prompt_token_ids)
        found = ((at, (entries[at] or {}).get(question.ids[at])) for at in question.positions)
        return [_checked(candidate.logprob if candidate else None, at) for at, candidate in found]

    def _require_unaborted(self, answer: _VllmAnswer) -> None:
        if any(choice.finish_reason == "abort" for choice in answer.choices):
            raise Interrupted("aborted the request.")


def _checked(logprob: float | None, position: int) -> float:
    if logprob is None:
        raise RolloutError(f"The teacher gave no logprob for the token at position {position}.")
    if logprob > HIGHEST_LOGPROB:
        raise RolloutError(
            f"The teacher gave {logprob} as a logprob. Does its --logprobs-mode ask for logits?"
        )
    return logprob


class _Model(Struct):
    owned_by: str | None = None


class _Models(Struct):
    data: list[_Model]


async def api_of(link: Link) -> Api:
    models = await link.ask("/v1/models", None, _Models)
    return Vllm() if any(model.owned_by == "vllm" for model in models.data) else SGLang()
