"""The session option `record`: a session that could not have what it asks for is not created."""

import json

from client_sdk.records import Sampling, SessionOptions
from gateway_service.core.routing import Routing, routing_in
from gateway_service.engines.experts import EXPERTS_FLAG
from gateway_service.errors import CannotRecord, InvalidRequest, StartupError
from gateway_service.hub import open_model
from gateway_service.runtime.gateway import Gateway
from gateway_service.sessions.agents import is_trained, sampling_of


async def check_recording(gateway: Gateway, options: SessionOptions) -> Routing | None:
    """Gives the model's routing, if the session records that."""
    routing = await _routing(gateway) if "routed_experts" in options.record else None
    masked = _masked_samplings(options) if "sampling_mask" in options.record else []
    if routing or masked:
        try:
            await gateway.engines.vet_recording(routing, masked)
        except CannotRecord as refusal:
            raise InvalidRequest(f"`record`: {refusal}", "record") from None
    return routing


async def _routing(gateway: Gateway) -> Routing:
    if gateway.routing is None:
        gateway.routing = await gateway.compute(lambda: gateway.routing or _read(gateway.model), large=True)
    return gateway.routing


def _read(model: str) -> Routing:
    try:
        config = open_model(model, "tokenizer.json").find("config.json")
    except StartupError:
        config = None
    if config is None:
        raise InvalidRequest(
            "`record`: `routed_experts` needs the model's config.json, and finds none.", "record"
        )
    if routing := routing_in(json.loads(config.read_bytes())):
        return routing
    raise InvalidRequest(
        f"`record`: `routed_experts` needs a mixture of experts, served with {EXPERTS_FLAG}. "
        "This model is dense: its config.json names no experts.",
        "record",
    )


def _masked_samplings(options: SessionOptions) -> list[Sampling]:
    """A bound that is left to the agent would fail its turns, and one of our own would change the policy."""
    trained = [agent for agent in options.agents or [None] if is_trained(options, agent)]
    for agent in trained:
        sampling = sampling_of(options, agent)
        if (sampling.top_k or -1) < 1 and sampling.temperature != 0:
            whose = "the session's" if agent is None else f"the agent {agent!r}'s"
            raise InvalidRequest(
                f"`record`: `sampling_mask` needs a `top_k` in {whose} `sampling`, since engines report "
                "only sets of a bounded size. With `top_p` alone, add one that seldom cuts, such as 1024. "
                "With neither, each set is the whole vocabulary, and no mask is needed.",
                "record",
            )
    return [sampling_of(options, agent) for agent in trained]
