"""The routes that agents call, and how many of their requests may be in flight."""

import asyncio
from collections import Counter
from collections.abc import Iterator
from contextlib import contextmanager, suppress

from starlette.requests import ClientDisconnect, Request
from starlette.responses import Response
from starlette.routing import Route
from starlette.types import Receive, Scope, Send

from gateway_service.errors import Busy, SessionClosed, Unavailable
from gateway_service.http.answer import Answer
from gateway_service.http.exchange import (
    JSON,
    Refusal,
    gateway_of,
    most_body_bytes,
    read_body,
    report,
)
from gateway_service.protocols.base import AgentRoute, CountRoute, ModelsRoute, TurnRoute, WireProtocol
from gateway_service.protocols.registry import PROTOCOLS
from gateway_service.runtime import control
from gateway_service.runtime.gateway import Gateway
from gateway_service.runtime.replica import SessionCopy
from gateway_service.turn import count_tokens, take_turn
from gateway_service.turn.prompts import Received

SESSION_SHARE = 256


def agent_routes() -> list[Route]:
    return [
        Route(root + route.path, Endpoint(protocol, route), methods=[_method_of(route)])
        for root in ("/sessions/{session_id}", "")
        for protocol in PROTOCOLS
        for route in protocol.routes
    ]


def _method_of(route: AgentRoute) -> str:
    return "GET" if isinstance(route, ModelsRoute) else "POST"


class Endpoint:
    """Admits an agent to its session, and answers any failure in the agent's protocol."""

    def __init__(self, protocol: WireProtocol, route: AgentRoute) -> None:
        self._protocol = protocol
        self._route = route

    async def __call__(self, scope: Scope, receive: Receive, send: Send) -> None:
        request, answer = Request(scope, receive), Answer(send)
        response = None
        try:
            response = await self._admit(request, answer)
        except ClientDisconnect:
            gateway_of(request).metrics.hang_ups.inc()
        except Exception as error:
            if answer.begun:
                await answer.fail(*report(request, error))
            else:
                response = Refusal(request, self._protocol, error)
        if response:
            await response(scope, receive, send)

    async def _admit(self, request: Request, answer: Answer) -> Response | None:
        gateway, load = gateway_of(request), request.scope["state"]["load"]
        limit = gateway.settings.max_body_bytes
        with load.request():
            session = await control.open_for_agent(
                gateway, request.path_params.get("session_id"), self._protocol.read_keys(request)
            )
            request.scope["session_id"] = session.id
            with load.share(session.id, most_body_bytes(request, limit)):
                received = Received(await read_body(request, limit), request.path_params)
                return await self._answer(request, session, received, answer)

    async def _answer(
        self, request: Request, session: SessionCopy, received: Received, answer: Answer
    ) -> Response | None:
        """None where the answer has been sent."""
        gateway, route = gateway_of(request), self._route
        if isinstance(route, TurnRoute):
            await _turn(request, session, route, received, answer)
            return None
        if isinstance(route, CountRoute):
            body = route.body(await count_tokens(gateway, session, route, received))
        else:
            own_limit = session.header.options.max_context_tokens or gateway.context_length
            body = route.body(gateway.model, min(gateway.context_length, own_limit))
        return Response(body, media_type=JSON)


async def _turn(
    request: Request, session: SessionCopy, route: TurnRoute, received: Received, answer: Answer
) -> None:
    """Runs the turn for as long as its agent waits and its session is open."""
    gateway = gateway_of(request)
    interval = min(gateway.settings.keep_alive_seconds, session.header.options.ttl_seconds / 3)
    turn = asyncio.create_task(take_turn(gateway, session, route, received, answer))
    hang_up = asyncio.ensure_future(request.receive())
    try:
        while True:
            await asyncio.wait((turn, hang_up), timeout=interval, return_when=asyncio.FIRST_COMPLETED)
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
    """This renews the session's time to live too. A store that is away now may be back for the commit."""
    with suppress(Unavailable):
        status = (await gateway.store.read(session.id, session.log_head)).status
        if status != "active" and not answer.replied:
            raise SessionClosed(status)


class Load:
    """Refuses requests past what one process, or one session in it, may have in flight."""

    def __init__(self, max_requests: int) -> None:
        self._max_requests = max_requests
        self._requests = 0
        self._sessions: Counter[str] = Counter()

    @contextmanager
    def request(self) -> Iterator[None]:
        if self._requests >= self._max_requests:
            raise Busy(f"This replica has its limit of {self._max_requests} requests in flight. Try again.")
        self._requests += 1
        try:
            yield
        finally:
            self._requests -= 1

    @contextmanager
    def share(self, session_id: str, body_bytes: int) -> Iterator[None]:
        """A request counts once more for each MiB of its body."""
        if self._sessions[session_id] >= SESSION_SHARE:
            raise Busy("This session has too many requests in flight, or too large ones. Try again.")
        weight = 1 + body_bytes // 2**20
        self._sessions[session_id] += weight
        try:
            yield
        finally:
            self._sessions[session_id] -= weight
            if not self._sessions[session_id]:
                del self._sessions[session_id]
