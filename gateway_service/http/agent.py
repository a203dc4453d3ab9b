"""The routes that agents call."""

import asyncio
from collections.abc import Awaitable, Callable
from contextlib import suppress

from starlette.requests import ClientDisconnect, Request
from starlette.responses import Response
from starlette.routing import Route
from starlette.types import Receive, Scope, Send

from gateway_service import control
from gateway_service.errors import Busy, SessionClosed, Unavailable
from gateway_service.gateway import Gateway
from gateway_service.http.answer import Answer
from gateway_service.http.exchange import JSON, Refusal, gateway_of, keys_of, read_body, report
from gateway_service.protocols import anthropic_messages, openai_chat, openai_responses
from gateway_service.protocols.base import WireProtocol
from gateway_service.replica import SessionCopy
from gateway_service.turn import count_tokens, take_turn

Handler = Callable[[Request, SessionCopy, WireProtocol, bytes, Answer], Awaitable[Response | None]]


def agent_routes() -> list[Route]:
    endpoints = [
        ("POST", "chat/completions", Endpoint(openai_chat, _turn)),
        ("POST", "messages", Endpoint(anthropic_messages, _turn)),
        ("POST", "responses", Endpoint(openai_responses, _turn)),
        ("POST", "messages/count_tokens", Endpoint(anthropic_messages, _count_tokens)),
        ("GET", "models", Endpoint(openai_chat, _models)),
    ]
    return [
        Route(f"{root}/{path}", endpoint, methods=[method])
        for root in ("/sessions/{session_id}/v1", "/v1")
        for method, path, endpoint in endpoints
    ]


class Endpoint:
    """Admits an agent to its session, and answers any failure in the agent's protocol."""

    def __init__(self, protocol: WireProtocol, handle: Handler) -> None:
        self._protocol = protocol
        self._handle = handle

    async def __call__(self, scope: Scope, receive: Receive, send: Send) -> None:
        request, answer = Request(scope, receive), Answer(send)
        gateway = gateway_of(request)
        gateway.requests_in_flight += 1
        response = None
        try:
            if gateway.requests_in_flight > (limit := gateway.settings.max_requests):
                raise Busy(
                    f"This replica has {limit} requests in flight, which is its limit. Try again shortly."
                )
            session = await control.open_for_agent(
                gateway, scope["path_params"].get("session_id"), keys_of(request)
            )
            scope["session_id"] = session.id
            body = await read_body(request, gateway.settings.max_body_bytes)
            response = await self._handle(request, session, self._protocol, body, answer)
        except ClientDisconnect:
            gateway.metrics.hang_ups.inc()
        except Exception as error:
            if answer.begun:
                await answer.fail(*report(request, error))
            else:
                response = Refusal(request, self._protocol, error)
        finally:
            gateway.requests_in_flight -= 1
        if response:
            await response(scope, receive, send)


async def _turn(
    request: Request, session: SessionCopy, protocol: WireProtocol, body: bytes, answer: Answer
) -> None:
    """Runs the turn for as long as its agent waits and its session is open."""
    gateway = gateway_of(request)
    turn = asyncio.create_task(take_turn(gateway, session, protocol, body, answer))
    hang_up = asyncio.ensure_future(request.receive())
    try:
        while True:
            timeout = gateway.settings.keep_alive_seconds
            await asyncio.wait((turn, hang_up), timeout=timeout, return_when=asyncio.FIRST_COMPLETED)
            if turn.done() or answer.replied:
                return await turn
            if hang_up.done():
                raise ClientDisconnect
            await answer.keep_alive()
            await _check_still_open(gateway, session, answer)
    finally:
        turn.cancel()
        hang_up.cancel()


async def _check_still_open(gateway: Gateway, session: SessionCopy, answer: Answer) -> None:
    # A store that is away now may be back for the commit.
    with suppress(Unavailable):
        status = (await gateway.store.counts(session.id)).status
        if status != "active" and not answer.replied:
            raise SessionClosed(status)


async def _count_tokens(
    request: Request, session: SessionCopy, _: WireProtocol, body: bytes, __: Answer
) -> Response:
    tokens = await count_tokens(gateway_of(request), session, anthropic_messages.decode_count, body)
    return Response(anthropic_messages.count_body(tokens), media_type=JSON)


async def _models(request: Request, session: SessionCopy, *_: object) -> Response:
    gateway = gateway_of(request)
    length = min(gateway.context_length, session.header.options.max_context_tokens or gateway.context_length)
    return Response(openai_chat.models_body(gateway.model, length), media_type=JSON)
