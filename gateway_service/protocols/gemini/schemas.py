"""Gemini's own dialect of schemas, as the JSON Schema that templates and grammars take."""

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
_NULL = {"type": "null"}


def take_schema(sent: Sent, in_dialect: str, in_json_schema: str) -> Schema | None:
    """From whichever of the two fields is set."""
    own, plain = sent.value(in_dialect, Schema), sent.value(in_json_schema, Schema)
    if own is None:
        return None if plain is None else free_form(plain, sent.at(in_json_schema))
    if plain is not None:
        raise refusal(sent.at(in_dialect), f"`{sent.at(in_json_schema)}` is set too. Send one of them.")
    converted: Schema = _converted(free_form(own, sent.at(in_dialect)))
    return converted


def _converted(sent: Any) -> Any:
    """A schema, or a list of them. What the dialect does not define stays as it is."""
    if isinstance(sent, list):
        return list(map(_converted, sent))
    if not isinstance(sent, dict):
        return sent
    renamed: Schema = {_KEYWORDS.get(name) or name: value for name, value in sent.items()}
    schema = {keyword: _value(keyword, value) for keyword, value in renamed.items()}
    if schema.get("type") == "type_unspecified":
        del schema["type"]
    if schema.get("type") in ("integer", "number") and isinstance(schema.get("enum"), list):
        schema["enum"] = list(map(_number, schema["enum"]))
    _order_properties(schema)
    return _or_null(schema) if schema.pop("nullable", False) else schema


def _value(keyword: str, value: Any) -> Any:
    match keyword, value:
        case "type", str():
            return value.lower()
        case "$ref", str():
            return value.replace("#/defs/", "#/$defs/", 1)
        case "properties" | "$defs", dict():
            return {name: _converted(schema) for name, schema in value.items()}
        case "items" | "prefixItems" | "anyOf" | "oneOf" | "allOf" | "additionalProperties", _:
            return _converted(value)
    return _number(value) if keyword.startswith(("min", "max")) else value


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


def _or_null(schema: Schema) -> Schema:
    if isinstance(schema.get("type"), str) and not schema.keys() & {"enum", "anyOf"}:
        return schema if schema["type"] == "null" else schema | {"type": [schema["type"], "null"]}
    return {"anyOf": [schema, _NULL]}
