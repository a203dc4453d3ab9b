"""Prints the OpenAPI description of the gateway, from its routes and their msgspec types."""

import json
import re
from importlib.metadata import version

import msgspec

from client_sdk.records import SessionRows, Trajectory
from client_sdk.rows.tree import RowTree
from gateway_service.http.admin import OPERATIONS
from gateway_service.http.agent import agent_routes

SDK_FIELDS = ("finished", "reward_score", "reward_metrics", "advantage")
OPEN_ROUTES = {
    "/healthz": "Alive.",
    "/readyz": "The store and an engine are usable.",
    "/metrics": "Prometheus.",
}


class Problem(msgspec.Struct):
    message: str
    type: str
    code: str
    param: str | None


class Error(msgspec.Struct):
    error: Problem


def reference(shape):
    return {"$ref": f"#/components/schemas/{shape.__name__}"}


def content(shape):
    schema = {"anyOf": [reference(shape), reference(RowTree)]} if shape is SessionRows else reference(shape)
    return {"content": {"application/json": {"schema": schema}}}


def path_parameters(path):
    names = re.findall(r"{(\w+)}", path)
    return [{"name": name, "in": "path", "required": True, "schema": {"type": "string"}} for name in names]


def control_operation(operation, schemas):
    fields = schemas[operation.query.__name__] if operation.query else {"properties": {}, "required": []}
    query = [
        {"name": name, "in": "query", "required": name in fields["required"], "schema": schema}
        for name, schema in fields["properties"].items()
    ]
    answer = {"description": "Done."} | (content(operation.answer) if operation.answer else {})
    return {
        "summary": operation.summary,
        "parameters": path_parameters(operation.path) + query,
        **({"requestBody": content(operation.body)} if operation.body else {}),
        "responses": {str(operation.status): answer, "default": {"description": "Failed."} | content(Error)},
        "security": [{"adminKey": []}],
    }


def session_keys(route):
    of_gemini = ["geminiKeyHeader", "geminiKeyQuery"] if "model" in route.param_convertors else []
    return ["sessionKey", "sessionKeyHeader", *of_gemini]


def describe():
    shapes = [shape for item in OPERATIONS for shape in (item.body, item.query, item.answer) if shape]
    _, schemas = msgspec.json.schema_components(
        [*shapes, RowTree, Trajectory, Error], ref_template="#/components/schemas/{name}"
    )
    # In JSON a row's arrays are lists, as in the SDK's own type.
    schemas[SessionRows.__name__]["properties"]["trajectories"]["items"]["$ref"] = (
        "#/components/schemas/Trajectory"
    )
    for name in ("images", "routed_experts"):
        schemas["Trajectory"]["properties"][name] = schemas["PackedRow"]["properties"][name]
    del schemas["RowImage"], schemas["PackedExperts"]
    del schemas["PackedRow"], schemas["Trajectory"]["description"]
    # A turn's reward and advantage are the SDK's too.
    schemas["TurnSpan"] = schemas.pop("RecordedTurn") | {"title": "TurnSpan"}
    for name in SDK_FIELDS:
        del schemas["Trajectory"]["properties"][name]

    paths = {}
    for operation in OPERATIONS:
        paths.setdefault(operation.path, {})[operation.method.lower()] = control_operation(operation, schemas)
    for route in agent_routes():
        paths[route.path_format] = {
            min(route.methods).lower(): {
                "summary": "As OpenAI's, Anthropic's or Gemini's route of this name; see protocols.md.",
                "parameters": path_parameters(route.path_format),
                "responses": {"default": {"description": "In the shape of that protocol."}},
                "security": [{name: []} for name in session_keys(route)],
            }
        }
    for path, meaning in OPEN_ROUTES.items():
        paths[path] = {"get": {"responses": {"200": {"description": meaning}}}}
    bearer = {"type": "http", "scheme": "bearer"}
    header = {"type": "apiKey", "in": "header", "name": "x-api-key"}
    keys = {"adminKey": bearer, "sessionKey": bearer, "sessionKeyHeader": header}
    keys["geminiKeyHeader"] = header | {"name": "x-goog-api-key"}
    keys["geminiKeyQuery"] = {"type": "apiKey", "in": "query", "name": "key"}
    return {
        "openapi": "3.1.0",
        "info": {"title": "rollout-gateway", "version": version("rollout-gateway")},
        "paths": paths,
        "components": {"schemas": schemas, "securitySchemes": keys},
    }


if __name__ == "__main__":
    print(json.dumps(describe(), indent=1))
