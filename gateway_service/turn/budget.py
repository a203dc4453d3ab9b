"""Decides whether a prompt fits, and how its reply is sampled."""

from typing import Any

from msgspec.structs import astuple

from client_sdk.records import MAX_STOP_STRINGS, NEUTRAL_SAMPLING, Sampling, SessionOptions
from gateway_service.core.conversation import TurnRequest, check_logit_bias, digest
from gateway_service.errors import ContextOverflow, InvalidRequest, SessionFull, TooManyTurns
from gateway_service.runtime.gateway import Gateway
from gateway_service.runtime.replica import SessionCopy
from gateway_service.sessions.agents import is_trained, sampling_of, turn_limit
from gateway_service.turn.prompts import Prompt, prompt_limit

# Some versions of SGLang cut a reply this far short of their context length.
REPLY_MARGIN = 2


def check_turn_limit(session: SessionCopy, agent: str | None) -> int | None:
    """Gives the limit, since for requests that run side by side only the commit can hold it."""
    options = session.header.options
    if limit := turn_limit(options, agent):
        used = sum(turns for name, turns in session.tree.turns_of.items() if is_trained(options, name))
        if used >= limit:
            raise TooManyTurns(limit)
    return limit


def check_budget(gateway: Gateway, session: SessionCopy, request: TurnRequest, prompt: Prompt) -> Sampling:
    options, settings, tree = session.header.options, gateway.settings, session.tree
    room = _room_for_reply(prompt.length, gateway.context_length, options)
    if len(tree.turns) >= settings.max_session_turns:
        raise SessionFull(
            f"The session has reached its limit of {settings.max_session_turns} turns (--max-session-turns)."
        )
    new_tokens = (
        prompt.length - prompt.start + tree.repeated_tokens(prompt.parent.id if prompt.parent else None)
    )
    if tree.row_tokens + new_tokens >= settings.max_session_tokens:
        raise SessionFull(
            f"The session's rows have reached their limit of {settings.max_session_tokens} tokens "
            "(--max-session-tokens). Each row counts with its whole prompt."
        )
    new_bytes = sum(map(len, prompt.images.blobs.values()))
    if tree.blob_bytes + new_bytes >= (limit := settings.max_session_blob_bytes):
        raise SessionFull(
            f"The session's images, experts and masks have reached their limit of {limit} bytes "
            "(--max-session-blob-bytes)."
        )
    check_logit_bias(request.sampling, gateway.codec.vocab_size)
    return _in_force(
        sampling_of(options, prompt.match.agent), request.sampling, room=room, turn_id=request.id
    )


def _room_for_reply(prompt_tokens: int, context_length: int, options: SessionOptions) -> int:
    if prompt_tokens > (limit := prompt_limit(context_length, options)):
        raise ContextOverflow(prompt_tokens, limit)
    return min(context_length - REPLY_MARGIN, options.max_context_tokens or context_length) - prompt_tokens


def _in_force(session: Sampling, agent: Sampling, *, room: int, turn_id: str) -> Sampling:
    """The session's values, else the agent's, else neutral ones. Every cap and every stop string holds."""
    chosen = map(_first_not_none, astuple(session), astuple(agent), astuple(NEUTRAL_SAMPLING))
    values = dict(zip(Sampling.__struct_fields__, chosen, strict=True))
    values["max_tokens"] = min(room, session.max_tokens or room, agent.max_tokens or room)
    values["stop"] = _stop_strings(session, agent)
    values["top_k"] = values["top_k"] or -1
    values["logit_bias"] = values["logit_bias"] or None
    values["seed"] = _own_seed(session.seed, turn_id)
    if values["top_k"] == 1:
        # SGLang would put the temperature into the logprobs only in steps shared with other requests.
        values["temperature"] = 0.0
    return Sampling(**values)


def _first_not_none(*choices: Any) -> Any:
    for choice in choices:
        if choice is not None:
            return choice
    return None


def _stop_strings(session: Sampling, agent: Sampling) -> tuple[str, ...] | None:
    strings = tuple(dict.fromkeys((*(session.stop or ()), *(agent.stop or ()))))
    if len(strings) > MAX_STOP_STRINGS:
        raise InvalidRequest(
            f"`stop`: with the session's own there are {len(strings)} stop strings, "
            f"and the limit is {MAX_STOP_STRINGS}.",
            "stop",
        )
    return strings or None


def _own_seed(session_seed: int | None, turn_id: str) -> int | None:
    """One seed for all of a group, or for a repeated request, would make the replies equal."""
    if session_seed is None:
        return None
    return int.from_bytes(digest((session_seed, turn_id))[:4]) >> 1
