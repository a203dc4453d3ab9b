"""The made-up conversations by which a template is probed and checked."""

import json
import secrets
from typing import Any

from gateway_service.core.conversation import Message, ToolCall, Tools

# Stands where a render will be cut. No agent can guess it, and no filter of a template changes digits.
SENTINEL = f"{secrets.randbits(96):030d}"

TYPES = {"text": "string", "code": "string", "count": "integer", "force": "boolean", "options": "object"}
HARD_ARGUMENTS = {
    "text": '  if a < b:\n\tprint("it\'s \\n é 世界")\n\n',
    "code": "007",
    "count": 30,
    "force": True,
    "options": {"depth": [1.5, False, None, "z"]},
}


def _tool(name: str) -> dict[str, Any]:
    properties: dict[str, Any] = {
        key: {"type": kind, "description": f"The {key}."} for key, kind in TYPES.items()
    }
    properties["options"]["additionalProperties"] = True
    parameters = {"type": "object", "properties": properties, "required": []}
    return {
        "type": "function",
        "function": {"name": name, "description": "Does a job.", "parameters": parameters},
    }


def call(name: str, arguments: dict[str, Any], number: int = 0) -> ToolCall:
    return ToolCall(f"call_{number:024d}", name, json.dumps(arguments, ensure_ascii=False))


def result(of: ToolCall, content: str) -> Message:
    return Message("tool", content, tool_call_id=of.id)


def calling(*calls: ToolCall) -> Message:
    return Message("assistant", tool_calls=calls)


TOOLS = Tools([_tool("write_note"), _tool("read_note")])
WRITE, READ = call("write_note", {"text": "milk"}, 1), call("read_note", {"text": "eggs"}, 2)
HARD_CALL = call("write_note", HARD_ARGUMENTS, 3)
EXAMPLE = call("tool_name", {"argument_name": "value"})

SYSTEM = Message("system", "Keep my notes.")
REMINDER = Message("system", "Time is short.")
QUESTION = Message("user", "What do I need?")
FOLLOW_UP = Message("user", "And after that?")
ANSWER = Message("assistant", "You need bread")
THOUGHT = Message("assistant", ANSWER.text, reasoning="The notes will say.")
WRITTEN, FOUND = result(WRITE, "Saved as 17."), result(READ, "Found two lines.")

_EARLIER = call("read_note", {"count": 1}, 4)
HISTORY = [
    SYSTEM,
    Message("user", "Is there a list?"),
    calling(_EARLIER),
    result(_EARLIER, "One list."),
    Message("assistant", "There is one.", reasoning="It was found."),
    QUESTION,
]


def history_saying(word: str) -> list[Message]:
    """A message of each role is the word, and a plain question comes last."""
    said = [result(_EARLIER, word), Message("system", word), Message("assistant", word)]
    return [SYSTEM, Message("user", word), calling(_EARLIER), *said, QUESTION]


# Each is a reply, then what an agent sends after it.
CONTINUATIONS: dict[str, list[Message]] = {
    "user turn": [ANSWER, FOLLOW_UP],
    "after reasoning": [THOUGHT, FOLLOW_UP],
    "tool result": [calling(WRITE), WRITTEN],
    "parallel results": [calling(WRITE, READ), WRITTEN, FOUND],
    "tool result, then user": [calling(WRITE), WRITTEN, FOLLOW_UP],
    "late system message": [ANSWER, FOLLOW_UP, REMINDER],
    "tool result, then system": [calling(WRITE), WRITTEN, REMINDER],
}
