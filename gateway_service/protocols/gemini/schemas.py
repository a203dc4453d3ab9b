"""Gemini's own dialect of schemas, as the JSON Schema that templates and grammars take."""

from collections.abc import Callable
from contextlib import suppress
from typing import Any

import msgspec

from gateway_service.protocols.gemini.sent import Sent, camel_case
from gateway_service.protocols.parameters import free_form, refusal
from gateway_service.protocols.tools import Schema

_COUNTS = [f"{end}_{what}" for end in ("min", "max") for what in ("items", "length", "properties")]
_KEYWORDS = {"ref": "$ref", "defs": "$defs"} | {
    name: camel_case(name) for name in (*_COUNTS, "any_of", "additional_properties", "property_ordering")
}
_HOLD_SCHEMAS = ("items", "prefixItems", "anyOf", "oneOf", "allOf", "additionalProperties")
_HOLD_NAMED_SCHEMAS = ("properties", "$defs")


def take_schema(sent: Sent, in_dialect: str, in_json_schema: str) -> Schema | None:
    """From whichever of the two fields is set."""
    own, plain = sent.value(in_dialect, Schema), sent.value(in_json_schema, Schema)
    if own is not None and plain is not None:
        raise refusal(sent.at(in_dialect), f"`{sent.at(in_json_schema)}` is set too. Send one of them.")
    schema: Schema | None = None
    if own is not None:
        schema = _throughout(free_form(own, sent.at(in_dialect)), _from_dialect)
    elif plain is not None:
        # Gemini CLI has types in upper case here too, which no grammar takes.
        schema = _throughout(free_form(plain, sent.at(in_json_schema)), _with_plain_type)
    return schema


def _throughout(sent: Any, change: Callable[[Schema], Schema]) -> Any:
    """Changes a schema, or a list of them, and all those inside. Any other value stays as it is."""
    if isinstance(sent, list):
        return [_throughout(one, change) for one in sent]
    if not isinstance(sent, dict):
        return sent
    schema = change(sent)
    for keyword, value in schema.items():
        if keyword in _HOLD_SCHEMAS:
            schema[keyword] = _throughout(value, change)
        elif keyword in _HOLD_NAMED_SCHEMAS and isinstance(value, dict):
            schema[keyword] = {name: _throughout(one, change) for name, one in value.items()}
    return schema


def _with_plain_type(schema: Schema) -> Schema:
    if schema.get("type") == "TYPE_UNSPECIFIED":
        del schema["type"]
    elif isinstance(schema.get("type"), str):
        schema["type"] = schema["type"].lower()
    return schema


def _from_dialect(sent: Schema) -> Schema:
    schema = _with_plain_type({_KEYWORDS.get(name, name): value for name, value in sent.items()})
    for keyword in schema.keys() & map(camel_case, _COUNTS):
        schema[keyword] = _number(schema[keyword])
    if schema.get("type") in ("integer", "number") and isinstance(schema.get("enum"), list):
        schema["enum"] = list(map(_number, schema["enum"]))
    if isinstance(schema.get("$ref"), str):
        schema["$ref"] = schema["$ref"].replace("#/defs/", "#/$defs/", 1)
    _order_properties(schema)
    if schema.pop("nullable", False):
        _allow_null(schema)
    return schema


def _number(value: Any) -> Any:
    """The dialect spells counts, and the numbers of an `enum`, as strings."""
    if isinstance(value, str):
        with suppress(msgspec.DecodeError):
            return msgspec.json.decode(value, type=int | float)
    return value


def _order_properties(schema: Schema) -> None:
    order, properties = schema.pop("propertyOrdering", None), schema.get("properties")
    if isinstance(order, list) and isinstance(properties, dict):
        first = {name: properties[name] for name in order if isinstance(name, str) and name in properties}
        schema["properties"] = first | properties


def _allow_null(schema: Schema) -> None:
    if "$ref" in schema and "anyOf" not in schema:
        schema["anyOf"] = [{"$ref": schema.pop("$ref")}]
    if isinstance(schema.get("type"), str) and schema["type"] != "null":
        schema["type"] = [schema["type"], "null"]
    for keyword, null in (("enum", None), ("anyOf", {"type": "null"})):
        if isinstance(schema.get(keyword), list) and null not in schema[keyword]:
            schema[keyword].append(null)
