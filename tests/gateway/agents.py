"""What the gateway's tests say to it."""

import json

TOOLS = [
    {
        "type": "function",
        "function": {
            "name": "edit",
            "description": "Replace a file's text.",
            "parameters": {
                "type": "object",
                "properties": {"path": {"type": "string"}, "text": {"type": "string"}},
            },
        },
    }
]


def call_text(**arguments):
    return f"<tool_call>\n{json.dumps({'name': 'edit', 'arguments': arguments})}\n</tool_call>"


def with_arguments(reply, **arguments):
    """The reply, as an agent would echo it that rewrote its only call."""
    [call] = reply["tool_calls"]
    return reply | {"tool_calls": [call | {"function": {"name": "edit", "arguments": json.dumps(arguments)}}]}


async def talk(session, messages, *replies, **parameters):
    """One turn for each reply, with a user's message between them. Gives the whole history."""
    history = list(messages)
    for number, text in enumerate(replies):
        if number:
            history.append({"role": "user", "content": f"Go on ({number})."})
        session.gateway.say(text)
        history.append(await session.chat(history, **parameters))
    return history
