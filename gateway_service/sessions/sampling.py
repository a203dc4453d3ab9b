"""Decides how a turn is sampled, and whether its prompt fits."""

from msgspec import structs

from client_sdk.records import Sampling, SessionOptions
from gateway_service.errors import ContextOverflow

NEUTRAL = Sampling(
    temperature=1.0,
    top_p=1.0,
    top_k=-1,
    min_p=0.0,
    frequency_penalty=0.0,
    presence_penalty=0.0,
    repetition_penalty=1.0,
)

# SGLang keeps the last few positions of its context for itself; these are the widest margins of any version.
PROMPT_MARGIN = 7
REPLY_MARGIN = 2


def prompt_limit(context_length: int, options: SessionOptions) -> int:
    return min(context_length - PROMPT_MARGIN, (options.max_context_tokens or context_length) - 1)


def room_for_reply(prompt_tokens: int, context_length: int, options: SessionOptions) -> int:
    if prompt_tokens > (limit := prompt_limit(context_length, options)):
        raise ContextOverflow(prompt_tokens, limit)
    return min(context_length - REPLY_MARGIN, options.max_context_tokens or context_length) - prompt_tokens


def sampling_in_force(session: Sampling, agent: Sampling, *, room: int, seed: int | None) -> Sampling:
    """The session's values, else the agent's, else neutral ones. Each `max_tokens` is a cap."""
    choices = zip(Sampling.__struct_fields__, *map(structs.astuple, (session, agent, NEUTRAL)), strict=True)
    values = {
        name: ours if ours is not None else theirs if theirs is not None else neutral
        for name, ours, theirs, neutral in choices
    }
    values["max_tokens"] = min(room, session.max_tokens or room, agent.max_tokens or room)
    values["top_k"] = values["top_k"] or -1
    values["seed"] = seed
    return Sampling(**values)
