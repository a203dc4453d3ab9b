"""What the gateway and the embedded engine serve, and the names in their answers."""

import re
from itertools import product
from unittest.mock import Mock

from prometheus_client.parser import text_string_to_metric_families

from gateway_service import errors
from gateway_service.codec.replies.families import FAMILIES, THINKING
from gateway_service.core.notes import Note
from gateway_service.http import app as gateway_app
from gateway_service.http.exchange import STATUSES
from gateway_service.local_engine import app as engine_app
from tools.support.gateway import start_gateway, user

CHAT = {"model": "policy", "max_tokens": 16, "messages": [user("Hi.")]}
AGENT_REQUESTS = [
    ("POST", "chat/completions", CHAT | {"seed": 1}),
    ("POST", "messages", CHAT),
    ("POST", "messages/count_tokens", {"model": "policy", "messages": CHAT["messages"]}),
    ("POST", "responses", {"model": "policy", "input": "Hi."}),
    ("GET", "models", None),
]
GEMINI_METHODS = ("generateContent", "streamGenerateContent", "countTokens")


async def facts():
    async with start_gateway("glm4_7", admin_key="admin-key") as gateway:
        answers = [fact async for fact in _agent_routes(gateway)]
        metrics = await _metrics(gateway)
    return [
        *answers,
        *metrics,
        *_routes("gateway", gateway_app.create_app(Mock())),
        *_routes("engine", engine_app.create_app(Mock(), api_key=None, admin_key=None, local=True)),
        *_error_codes(),
        *(f"note {name}" for name in Note),
        *(f"reply format {name}" for name in FAMILIES),
        *(f"reply format +{name}" for name in THINKING),
    ]


def _routes(server, app):
    for route in app.routes:
        path = re.sub(r"{\w+}", "{id}", route.path_format)
        yield from (f"route of the {server}: {method} {path}" for method in route.methods - {"HEAD"})


async def _agent_routes(gateway):
    gateway.engine.script = lambda _: gateway.encode("Hello.<|observation|>")
    session = await gateway.session()
    keys = {"Authorization": f"Bearer {session.api_key}", "x-api-key": session.api_key}
    for root in ("/sessions/{id}/v1", "/v1"):
        for method, route, body in AGENT_REQUESTS:
            for header, key in keys.items():
                path = f"{root.format(id=session.session_id)}/{route}"
                response = await gateway.request(method, path, body, key="", headers={header: key})
                yield f"route of the gateway: {method} {root}/{route} gives {response.status} with {header}"
    body, key = {"contents": [{"parts": [{"text": "Hi."}]}]}, session.api_key
    gemini_keys = {"x-goog-api-key": ("", {"x-goog-api-key": key}), "?key=": (f"?key={key}", {})}
    for root, version, method in product(("/sessions/{id}", ""), ("v1", "v1beta"), GEMINI_METHODS):
        route = f"{root}/{version}/models/policy:{method}"
        for name, (query, headers) in gemini_keys.items():
            path = route.format(id=session.session_id) + query
            response = await gateway.request("POST", path, body, key="", headers=headers)
            yield f"route of the gateway: POST {route} gives {response.status} with {name}"


async def _metrics(gateway):
    """A label shows only once it has a value, so this first makes an error and drops some tokens."""
    session = await gateway.session()
    await session.ask("not a list")
    # The model ended with the token that opens a tool's result, which a user's message replaces.
    reply = await session.chat([user("Hi.")])
    await session.chat([user("Hi."), reply, user("Go on.")])
    await session.finalize()
    found = []
    for family in text_string_to_metric_families((await gateway.request("GET", "/metrics")).body.decode()):
        if not family.name.endswith("_created"):
            found.append(f"metric {family.name} is a {family.type}")
            found += [
                f"metric {family.name} has the label {name}" for one in family.samples for name in one.labels
            ]
    return found


def _error_codes():
    for kind in vars(errors).values():
        if isinstance(kind, type) and issubclass(kind, errors.GatewayError):
            status = next((STATUSES[base] for base in kind.__mro__ if base in STATUSES), 500)
            yield f"error {kind.code} has the status {status}"
