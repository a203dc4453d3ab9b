"""Which of a session's named agents a request belongs to, and what follows from that."""

from msgspec import UNSET, structs

from client_sdk.records import ANY_AGENT, Sampling, SessionOptions
from gateway_service.errors import InvalidRequest


def agent_of(options: SessionOptions, model: str) -> str | None:
    """The name of the entry that a request's `model` picks. None in a session without `agents`."""
    if options.agents is None:
        return None
    for name in (model, ANY_AGENT):
        if name in options.agents:
            return name
    names = ", ".join(map(repr, options.agents))
    raise InvalidRequest(f"`model`: {model!r} is not one of this session's agents: {names}.", "model")


def is_trained(options: SessionOptions, agent: str | None) -> bool:
    return options.agents is None or agent is None or options.agents[agent].train


def sampling_of(options: SessionOptions, agent: str | None) -> Sampling:
    if options.agents is None or agent is None:
        return options.sampling
    own = structs.asdict(options.agents[agent].sampling)
    return structs.replace(options.sampling, **{name: own[name] for name in own if own[name] is not None})


def adapter_of(options: SessionOptions, agent: str | None) -> str | None:
    if options.agents is None or agent is None or (own := options.agents[agent].adapter) is UNSET:
        return options.adapter
    return own


def turn_limit(options: SessionOptions, agent: str | None) -> int | None:
    """A judge or a simulated user takes none of the policy's turns, and is not refused for want of one."""
    return options.max_turns if is_trained(options, agent) else None
