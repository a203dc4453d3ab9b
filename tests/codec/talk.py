"""Short ways to drive a codec."""

import json

from msgspec.structs import replace

from gateway_service.codec import Context
from gateway_service.core.conversation import Conversation, Message, ToolCall, Tools


def tool(name, **properties):
    parameters = {"type": "object", "properties": properties}
    return {"type": "function", "function": {"name": name, "description": "Runs.", "parameters": parameters}}


STRING = {"type": "string", "description": "Some text."}
TOOLS = Tools([tool("run", cmd=STRING), tool("edit", path=STRING, text=STRING)])


def system(text):
    return Message("system", text)


def user(text):
    return Message("user", text)


def assistant(text="", *calls, reasoning=""):
    return Message("assistant", text, reasoning, calls)


def call(name="run", id="call_1", **arguments):
    return ToolCall(id, name, json.dumps(arguments))


def result(text, id="call_1"):
    return Message("tool", text, tool_call_id=id)


def chat(*messages, **options):
    return Conversation(messages=messages or [user("Go")], **options)


def prompt(codec, *messages, **options):
    return codec.decode(codec.start(chat(*messages, **options)).ids)


def parse(codec, reply, conversation=None, *, context=None, stop=(), cut=False, sizes=None):
    """The message and the parser. `reply` is text or ids, fed whole or in pieces of the given sizes."""
    ids = codec.encode(reply) if isinstance(reply, str) else reply
    parser = codec.parser(conversation or chat(tools=TOOLS), context or Context([]), stop)
    deltas, at = [], 0
    while at < len(ids):
        size = sizes() if sizes else len(ids)
        deltas += parser.feed(ids[at : at + size])
        at += size
    last, message = parser.finish(cut=cut)
    for field in "reasoning", "content":
        assert "".join(delta.text for delta in deltas + last if delta.field == field) == getattr(
            message, field
        )
    return message, parser


def meaning(message):
    return (
        message.reasoning,
        message.content,
        [(one.name, json.loads(one.arguments)) for one in message.tool_calls],
    )


def go_on(codec, reply, *new, cut=False, **options):
    """The context that follows a sampled reply to a first message."""
    asked = chat(**options)
    first = codec.start(asked)
    sampled = codec.encode(reply) if isinstance(reply, str) else reply
    message, _ = parse(codec, sampled, asked, context=first, cut=cut)
    ids = iter(one.id for one in message.tool_calls)
    new = [replace(one, tool_call_id=next(ids, "")) if one.role == "tool" else one for one in new]
    kept = {name: options[name] for name in ("tools", "template_kwargs") if name in options}
    conversation = chat(*asked.messages, message, *new, **kept)
    return codec.extend(conversation, 2, reply_prefix=first.reply_prefix, sampled=sampled, reply=message)
