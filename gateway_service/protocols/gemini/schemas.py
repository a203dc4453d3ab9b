"""Gemini's own dialect of schemas, as the JSON Schema that templates and grammars take."""

from collections.abc import Callable
from contextlib import suppress
from functools import partial
from typing import Any

import msgspec

from gateway_service.protocols.gemini.sent import Sent, camel_case
from gateway_service.protocols.parameters import free_form, refusal
from gateway_service.protocols.tools import Schema

_COUNTS = [f"{end}_{what}" for end in ("min", "max") for what in ("items", "length", "properties")]
_KEYWORDS = {"ref": "$ref", "defs": "$defs"} | {
    name: camel_case(name) for name in (*_COUNTS, "any_of", "additional_properties", "property_ordering")
}
_HOLD_SCHEMAS = (
    *("items", "prefixItems", "additionalItems", "unevaluatedItems", "contains"),
    *("additionalProperties", "unevaluatedProperties", "propertyNames"),
    *("anyOf", "oneOf", "allOf", "not", "if", "then", "else"),
)
_HOLD_NAMED_SCHEMAS = ("properties", "patternProperties", "dependentSchemas", "$defs", "definitions")
_RULE_OUT_NULL = ("$ref", "oneOf", "allOf", "const")
_TYPES = ("TYPE_UNSPECIFIED", "STRING", "NUMBER", "INTEGER", "BOOLEAN", "ARRAY", "OBJECT", "NULL")
"""In the order of their numbers, which `google-generativeai` sends in place of the names."""


def take_schema(sent: Sent, in_dialect: str, in_json_schema: str) -> Schema | None:
    """From whichever of the two fields is set."""
    own, plain = sent.value(in_dialect, Schema), sent.value(in_json_schema, Schema)
    if own is not None and plain is not None:
        raise refusal(sent.at(in_dialect), f"`{sent.at(in_json_schema)}` is set too. Send one of them.")
    schema: Schema | None = None
    if own is not None:
        path = sent.at(in_dialect)
        schema = _throughout(free_form(own, path), partial(_from_dialect, path=path))
    elif plain is not None:
        # Gemini CLI has types in upper case here too, which no grammar takes.
        schema = _throughout(free_form(plain, sent.at(in_json_schema)), _standard)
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


def _standard(schema: Schema) -> Schema:
    """Without the two things that Gemini adds to JSON Schema itself."""
    match schema.get("type"):
        case "TYPE_UNSPECIFIED":
            del schema["type"]
        case str(name):
            schema["type"] = name.lower()
        case list(names):
            schema["type"] = [name.lower() if isinstance(name, str) else name for name in names]
    _order_properties(schema)
    return schema


def _from_dialect(sent: Schema, path: str) -> Schema:
    for name in sent:
        if _KEYWORDS.get(name) in sent:
            raise refusal(path, f"`{name}` is also given as `{_KEYWORDS[name]}`. Send one of them.")
    schema = {_KEYWORDS.get(name, name): value for name, value in sent.items()}
    schema = _standard(schema | {"type": _type_name(schema.get("type"), path)})
    for keyword in schema.keys() & map(camel_case, _COUNTS):
        schema[keyword] = _number(schema[keyword])
    if schema.get("type") in ("integer", "number") and isinstance(schema.get("enum"), list):
        schema["enum"] = list(map(_number, schema["enum"]))
    if isinstance(schema.get("$ref"), str):
        schema["$ref"] = schema["$ref"].replace("#/defs/", "#/$defs/", 1)
    if schema.pop("nullable", False):
        _allow_null(schema)
    return schema


def _type_name(sent: object, path: str) -> object:
    if sent is None:
        return _TYPES[0]
    if type(sent) is int and sent in range(len(_TYPES)):
        return _TYPES[sent]
    if all(isinstance(name, str) for name in (sent if isinstance(sent, list) else [sent])):
        return sent
    raise refusal(path, f"{str(sent)[:64]} is no `type`. Send a name, such as STRING.")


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
    if schema.keys() & _RULE_OUT_NULL:
        schema["anyOf"] = [{name: schema.pop(name) for name in (*_RULE_OUT_NULL, "anyOf") if name in schema}]
    if isinstance(schema.get("type"), str) and schema["type"] != "null":
        schema["type"] = [schema["type"]]
    for keyword, null in (("type", "null"), ("enum", None), ("anyOf", {"type": "null"})):
        if isinstance(schema.get(keyword), list) and null not in schema[keyword]:
            schema[keyword].append(null)
