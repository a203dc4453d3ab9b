"""The routes that agents call."""

import asyncio
from contextlib import suppress
from typing import Any

from starlette.exceptions import HTTPException
from starlette.requests import ClientDisconnect, Request
from starlette.responses import Response
from starlette.routing import Route
from starlette.types import Receive, Scope, Send

from client_sdk.records import ANY_AGENT, INFRASTRUCTURE_CAUSES
from gateway_service.errors import EngineBusy, GatewayError, SessionClosed, Unavailable
from gateway_service.http.answer import Answer
from gateway_service.http.exchange import JSON, Refusal, gateway_of, read_body, report, stated_size
from gateway_service.http.load import Charge, Load
from gateway_service.protocols.base import AgentRoute, CountRoute, ModelsRoute, TurnRoute, WireProtocol
from gateway_service.protocols.registry import PROTOCOLS, protocol_of
from gateway_service.runtime import control
from gateway_service.runtime.attempts import Attempt
from gateway_service.runtime.replica import SessionCopy
from gateway_service.sessions.agents import sampling_of
from gateway_service.sessions.incidents import UNHEARD
from gateway_service.turn import count_tokens, take_turn
from gateway_service.turn.prompts import Received, outline

REFUSED_BODY_SECONDS = 5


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
    """Answers any failure in the agent's protocol."""

    def __init__(self, protocol: WireProtocol, route: AgentRoute) -> None:
        self._protocol = protocol
        self._route = route

    async def __call__(self, scope: Scope, receive: Receive, send: Send) -> None:
        request, answer = Request(scope, receive), Answer(send, scope["state"]["peer"])
        if isinstance(self._route, ModelsRoute) and protocol_of(request).why_unserved(request):
            raise HTTPException(404)
        gateway, response = gateway_of(request), None
        try:
            # A request that waited out a freeze would be recorded as later than its own retry.
            await answer.check_awaited()
            keys = self._protocol.read_keys(request)
            claim = control.claim_of(gateway, request.path_params.get("session_id"), keys)
            response = await Call(request, answer, self._route, Attempt(claim)).serve()
        except ClientDisconnect:
            gateway.metrics.hang_ups.inc()
        except Exception as error:
            if answer.begun:
                await answer.fail(*report(request, error))
            else:
                response = Refusal(request, self._protocol, error)
        if response:
            await response(scope, receive, send)


class Call:
    """One request: admits the agent to its session, serves it, and records it there if it fails."""

    def __init__(self, request: Request, answer: Answer, route: AgentRoute, attempt: Attempt) -> None:
        self._request, self._answer, self._route = request, answer, route
        self._attempt = attempt
        self._gateway = gateway_of(request)
        self._load: Load = request.scope["state"]["load"]
        self._session_id = attempt.claim.session_id

    async def serve(self) -> Response | None:
        """None where the answer has been sent."""
        try:
            with self._load.request(self._session_id) as charge:
                if isinstance(self._route, TurnRoute):
                    with self._gateway.watch.over(self._attempt):
                        return await self._admit(charge)
                return await self._admit(charge)
        except Exception as error:
            await self._record(error)
            raise

    async def _admit(self, charge: Charge) -> Response | None:
        gateway, request, route = self._gateway, self._request, self._route
        limit = gateway.body_limit
        # Before its session is read, or a crowd that is refused would still take the memory.
        charge.expect(size if (size := stated_size(request)) <= limit else 0)
        with self._attempt.waiting_for_store():
            session = await control.open_for_agent(gateway, self._attempt.claim)
        # Otherwise the log may hold the reply to this request's retry already.
        if not await self._answer.peer.has_left():
            self._attempt.known_turns = len(session.tree.turns)
        request.scope["session_id"] = session.id
        charge.hold_copy(session.size)
        received = Received(await read_body(request, limit, charge.read), _url_params(request))
        if isinstance(route, TurnRoute):
            await self._turn(session, route, received, charge)
            return None
        if isinstance(route, CountRoute):
            body = route.body(await self._count(session, route, received))
        else:
            body = self._models(session, route)
        if session.has_incidents or gateway.incidents.has_unwritten(session.id):
            gateway.incidents.withdraw(self._attempt.claim, route.path)
        return Response(body, media_type=JSON)

    def _models(self, session: SessionCopy, route: ModelsRoute) -> bytes:
        gateway, options = self._gateway, session.header.options
        max_tokens = {
            gateway.model if name == ANY_AGENT else name: sampling_of(options, name).max_tokens
            for name in options.agents or [ANY_AGENT]
        }
        return route.body(
            max_tokens, min(gateway.context_length, options.max_context_tokens or gateway.context_length)
        )

    async def _count(self, session: SessionCopy, route: CountRoute, received: Received) -> int:
        """Counts for as long as its agent waits."""
        count = asyncio.create_task(count_tokens(self._gateway, session, route, received))
        hang_up = asyncio.ensure_future(self._request.receive())
        try:
            await asyncio.wait((count, hang_up), return_when=asyncio.FIRST_COMPLETED)
            if not count.done():
                raise ClientDisconnect
            return count.result()
        finally:
            count.cancel()
            hang_up.cancel()

    async def _turn(self, session: SessionCopy, route: TurnRoute, received: Received, charge: Charge) -> None:
        """Runs the turn for as long as its agent waits and its session is open."""
        gateway, answer = self._gateway, self._answer
        interval = min(gateway.settings.keep_alive_seconds, session.header.options.ttl_seconds / 3)
        turn = asyncio.create_task(
            take_turn(gateway, session, route, received, answer, self._attempt, charge.hold_prompt)
        )
        hang_up = asyncio.ensure_future(self._request.receive())
        called_off = self._attempt.called_off
        # These are tasks, since neither a store nor a reader that stalls may hide the end of the turn.
        check: asyncio.Task[None] | None = None
        keep_alive: asyncio.Task[None] | None = None
        try:
            while True:
                waits: list[asyncio.Future[Any]] = [turn, hang_up, called_off, *filter(None, [check])]
                await asyncio.wait(waits, timeout=interval, return_when=asyncio.FIRST_COMPLETED)
                if turn.done() or answer.replied:
                    return await turn
                if hang_up.done():
                    gateway.watch.review(self._attempt)
                    raise ClientDisconnect
                if called_off.done():
                    raise called_off.result()
                if check and check.done():
                    check.result()
                    check = None
                    continue
                if keep_alive is None or keep_alive.done():
                    keep_alive = asyncio.create_task(answer.keep_alive())
                check = check or asyncio.create_task(self._check_still_open(session))
        except EngineBusy as error:
            if self._load.is_flooding(session.id):
                error.incident = "flood"
            raise
        finally:
            for task in filter(None, (turn, hang_up, check, keep_alive)):
                task.cancel()

    async def _check_still_open(self, session: SessionCopy) -> None:
        """This renews the session's time to live too. A store that is away now may be back for the commit."""
        with suppress(Unavailable):
            status = await self._gateway.store.status(session.id)
            if status != "active":
                raise SessionClosed(status)

    async def _record(self, error: Exception) -> None:
        incidents, attempt, route = self._gateway.incidents, self._attempt, self._route
        cause = _cause_of(error)
        # A stream gives out the turn's id with its first event.
        if attempt.stage == "committing" or (attempt.stage == "under way" and self._answer.begun):
            incidents.record(attempt, UNHEARD)
        if cause and isinstance(route, TurnRoute):
            if cause in INFRASTRUCTURE_CAUSES and not self._request.scope.get("body_read"):
                await self._read_refused(route)
            self._gateway.watch.release(attempt)
            incidents.record(attempt, cause)
        elif cause and cause in INFRASTRUCTURE_CAUSES:
            incidents.record(attempt, cause, key=route.path)
        if cause != "store":
            await incidents.write_soon(self._session_id)

    async def _read_refused(self, route: TurnRoute) -> None:
        """A request that is refused unread is read after all, to tell later whether it was sent again."""
        request, limit = self._request, self._gateway.body_limit
        load: Load = request.scope["state"]["refused_load"]
        with suppress(GatewayError, ClientDisconnect, TimeoutError), load.request(self._session_id) as charge:
            async with asyncio.timeout(REFUSED_BODY_SECONDS):
                received = Received(await read_body(request, limit, charge.expect), _url_params(request))
                self._attempt.outline = await outline(self._gateway, route, received)


def _url_params(request: Request) -> dict[str, str]:
    return {**request.query_params, **request.path_params}


def _cause_of(error: Exception) -> str | None:
    if isinstance(error, ClientDisconnect):
        return None
    return error.incident if isinstance(error, GatewayError) else GatewayError.incident
