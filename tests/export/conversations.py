"""Rows made by hand, with tools and calls of the kinds that Arrow would unify."""

import json

from msgspec import structs

from tests.export.support import row


def tool(name, **properties):
    parameters = {"type": "object", "properties": properties}
    return {"type": "function", "function": {"name": name, "description": "", "parameters": parameters}}


READ = tool("read", path={"type": "string"}, limit={"type": "integer", "maximum": 2**70})
ZOOM = tool("zoom", limit={"type": "number", "minimum": 0.3, "default": None})


def call(name, arguments):
    return {"id": "c1", "type": "function", "function": {"name": name, "arguments": arguments}}


def saying(*messages, tools=(), **fields):
    """Every assistant message was sampled, and has one token."""
    places = [index for index, message in enumerate(messages) if message["role"] == "assistant"]
    plain = row(response=range(3, 3 + len(places)), **fields)
    turns = [
        structs.replace(plain.turns[0], id=f"t{at}", start=at, end=at + 1, message_index=place)
        for at, place in enumerate(places)
    ]
    return structs.replace(plain, messages=list(messages), turns=turns, tools=list(tools))


def chatting(question="Hi", answer="Hello", **fields):
    return saying({"role": "user", "content": question}, {"role": "assistant", "content": answer}, **fields)


def calling(schema, arguments, **fields):
    text = arguments if isinstance(arguments, str) else json.dumps(arguments)
    return saying(
        {"role": "user", "content": "Look."},
        {"role": "assistant", "content": "", "tool_calls": [call(schema["function"]["name"], text)]},
        {"role": "tool", "content": "42", "tool_call_id": "c1"},
        {"role": "assistant", "content": "It is 42."},
        tools=[schema],
        **fields,
    )
