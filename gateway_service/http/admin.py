"""The control routes, for trainers and operators."""

from collections.abc import Awaitable, Callable
from contextlib import AbstractAsyncContextManager
from typing import Annotated, get_args

import msgspec
import structlog
from msgspec import Meta, Struct
from starlette.requests import ClientDisconnect, Request
from starlette.responses import Response
from starlette.routing import Route

from client_sdk.records import (
    Select,
    Session,
    SessionPage,
    SessionRequest,
    SessionRows,
    SessionSummary,
    Vocabulary,
)
from gateway_service.core.decoding import convert, decode
from gateway_service.engines.base import WorkerStatus
from gateway_service.engines.link import worker_url
from gateway_service.errors import Conflict, InvalidRequest, NotFound, Unauthorized
from gateway_service.http.exchange import JSON, Refusal, gateway_of, read_body
from gateway_service.http.rows import Form, RowsAnswer
from gateway_service.protocols.registry import DEFAULT_PROTOCOL
from gateway_service.runtime import control, finalizing
from gateway_service.runtime.attempts import holds_key
from gateway_service.runtime.gateway import Gateway

log = structlog.get_logger()

MAX_BODY_BYTES = 256 * 2**10
KEY_ADVICE = (
    "Send it as `Authorization: Bearer <key>`. The commands and the SDK's clients read it from "
    "GATEWAY_ADMIN_KEY, and a client also takes it as admin_key."
)
ROWS_USAGE = f"final_turn=ID, select={'|'.join(get_args(Select))} and form={'|'.join(get_args(Form))}"

Handler = Callable[[Request, bytes], Awaitable[Response]]


class PageQuery(Struct, forbid_unknown_fields=True):
    cursor: str = ""
    limit: Annotated[int, Meta(ge=1, le=10_000)] = 100


class RowsQuery(Struct):
    final_turn: str | None = None
    select: Select = "all"
    form: Form = "rows"


class EngineAddress(Struct, forbid_unknown_fields=True):
    url: Annotated[str, Meta(max_length=2048)]


class Engines(Struct):
    engines: list[WorkerStatus]


class Weights(Struct):
    weight_version: str | None


class Operation(Struct, frozen=True):
    """A route, with the types that the OpenAPI file is made from."""

    method: str
    path: str
    handle: Handler
    summary: str
    answer: type | None = None
    status: int = 200
    body: type | None = None
    query: type | None = None


def admin_routes() -> list[Route]:
    return [Route(item.path, _guarded(item.handle), methods=[item.method]) for item in OPERATIONS]


def _guarded(handle: Handler) -> Callable[[Request], Awaitable[Response]]:
    async def endpoint(request: Request) -> Response:
        try:
            _check_admin(request)
            return await handle(request, await read_body(request, MAX_BODY_BYTES))
        except ClientDisconnect:
            return Response(status_code=400)
        except Exception as error:
            return Refusal(request, DEFAULT_PROTOCOL, error)

    return endpoint


def _check_admin(request: Request) -> None:
    if (admin_key := gateway_of(request).settings.admin_key) is not None:
        keys = DEFAULT_PROTOCOL.read_keys(request)
        if not keys:
            raise Unauthorized(f"This route needs the gateway's admin key, and none was sent. {KEY_ADVICE}")
        if not holds_key(keys, admin_key):
            raise Unauthorized(f"The admin key is wrong. {KEY_ADVICE}")
    elif request.headers.get("sec-fetch-site") in ("cross-site", "same-site"):
        raise Unauthorized("With no admin key, the gateway refuses requests from other sites' pages.")


def _json(value: object, status: int = 200) -> Response:
    return Response(msgspec.json.encode(value), status, media_type=JSON)


async def _create(request: Request, body: bytes) -> Response:
    gateway = gateway_of(request)
    session_id, api_key = await control.create(gateway, decode(body or b"{}", SessionRequest).options())
    root = f"{(gateway.settings.public_url or str(request.base_url)).rstrip('/')}/sessions/{session_id}"
    return _json(Session(session_id, f"{root}/v1", root, api_key), 201)


async def _list(request: Request, _: bytes) -> Response:
    query = convert(dict(request.query_params), PageQuery, strict=False)
    return _json(await control.page(gateway_of(request), query.cursor, query.limit))


async def _summary(request: Request, _: bytes) -> Response:
    return _json(await control.summary(gateway_of(request), request.path_params["session_id"]))


async def _delete(request: Request, _: bytes) -> Response:
    await control.delete(gateway_of(request), request.path_params["session_id"])
    return Response(status_code=204)


async def _abort(request: Request, _: bytes) -> Response:
    await control.abort(gateway_of(request), request.path_params["session_id"])
    return Response(status_code=204)


async def _finalize(request: Request, _: bytes) -> Response:
    return _answer_with_rows(request, finalizing.finalize)


async def _rows(request: Request, _: bytes) -> Response:
    return _answer_with_rows(request, finalizing.rows)


def _answer_with_rows(
    request: Request, take: Callable[..., AbstractAsyncContextManager[finalizing.Outcome]]
) -> Response:
    try:
        query = convert(dict(request.query_params), RowsQuery)
    except InvalidRequest as error:
        raise InvalidRequest(f"{error}. This route takes {ROWS_USAGE}.", error.param) from None
    opening = take(gateway_of(request), request.path_params["session_id"], query.final_turn, query.select)
    return RowsAnswer(request, opening, query.form)


async def _vocabulary(request: Request, _: bytes) -> Response:
    gateway = gateway_of(request)
    return Response(await gateway.compute(lambda: gateway.vocabulary_json, large=True), media_type=JSON)


async def _named_vocabulary(request: Request, body: bytes) -> Response:
    codec = gateway_of(request).codec
    if request.path_params["vocabulary_id"] not in (codec.tokenizer_id, codec.fingerprint):
        raise NotFound("This replica has another vocabulary than the one with that id.")
    return await _vocabulary(request, body)


async def _engines(request: Request, _: bytes) -> Response:
    engines = gateway_of(request).engines
    await engines.refresh()
    return _json(Engines(engines.workers()))


async def _add_engine(request: Request, body: bytes) -> Response:
    gateway, url = gateway_of(request), worker_url(decode(body, EngineAddress).url)
    await gateway.engines.admit(url)
    if not _given_at_start(gateway, url):
        await gateway.store.add_worker(url)
        log.info("engine_added", url=url)
    return await _engines(request, body)


async def _remove_engine(request: Request, body: bytes) -> Response:
    gateway, url = gateway_of(request), worker_url(convert(dict(request.query_params), EngineAddress).url)
    if _given_at_start(gateway, url):
        raise Conflict("That engine was given with --engine, so only a restart removes it.")
    await gateway.store.remove_worker(url)
    log.info("engine_removed", url=url)
    return await _engines(request, body)


async def _weights(request: Request, _: bytes) -> Response:
    return _json(Weights(await gateway_of(request).engines.latest_weights()))


def _given_at_start(gateway: Gateway, url: str) -> bool:
    return url in map(worker_url, gateway.settings.engines)


ONE = "/sessions/{session_id}"
OPERATIONS = (
    Operation("POST", "/sessions", _create, "Create a session.", Session, 201, body=SessionRequest),
    Operation("GET", "/sessions", _list, "List sessions.", SessionPage, query=PageQuery),
    Operation("GET", ONE, _summary, "A session's status and counts.", SessionSummary),
    Operation("DELETE", ONE, _delete, "Free a session.", status=204),
    Operation(
        "POST",
        f"{ONE}/finalize",
        _finalize,
        "Close a session and give its rows.",
        SessionRows,
        query=RowsQuery,
    ),
    Operation("POST", f"{ONE}/abort", _abort, "Close a session without rows.", status=204),
    Operation("GET", f"{ONE}/rows", _rows, "A session's rows so far.", SessionRows, query=RowsQuery),
    Operation("GET", "/vocabulary", _vocabulary, "The text of each token id.", Vocabulary),
    Operation(
        "GET",
        "/vocabulary/{vocabulary_id}",
        _named_vocabulary,
        "The vocabulary that a session's summary names, if this replica has it.",
        Vocabulary,
    ),
    Operation("GET", "/engines", _engines, "List workers.", Engines),
    Operation("POST", "/engines", _add_engine, "Add a worker.", Engines, body=EngineAddress),
    Operation("DELETE", "/engines", _remove_engine, "Remove a worker.", Engines, query=EngineAddress),
    Operation("GET", "/weights", _weights, "The label of the latest weights that a worker has.", Weights),
)
