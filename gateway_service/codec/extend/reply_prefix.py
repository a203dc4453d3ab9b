"""The start of a reply that a request dictates: a prefill, a forced call, or text under a grammar."""

import re
from collections.abc import Callable
from typing import Any

from msgspec import Struct
from msgspec.structs import replace

from gateway_service.codec.replies.patterns import loose
from gateway_service.codec.replies.style import Style
from gateway_service.codec.template import probes
from gateway_service.codec.template.endings import Endings
from gateway_service.codec.template.probes import SENTINEL
from gateway_service.codec.template.syntax import Syntax
from gateway_service.core.conversation import Conversation, Message
from gateway_service.core.notes import Note
from gateway_service.errors import InvalidRequest

# The model is left to open the first argument, since a call may have none.
_FIRST_ARGUMENT = re.compile(r"""(?: ?\{\s*\\?["']|<[^<>]*")\Z""")


class ReplyPrefix(Struct, frozen=True):
    text: str
    json_schema: dict[str, Any] | None = None
    notes: tuple[Note, ...] = ()


def dictated(
    conversation: Conversation, style: Style, endings: Endings, escape: Callable[[str], str]
) -> ReplyPrefix | None:
    """It takes the place of the template's own prefix, so the model does not reason first."""
    prefill, schema = conversation.prefill, conversation.json_schema
    if conversation.tool_choice == "required":
        if prefill:
            raise InvalidRequest("A prefill cannot be combined with a forced `tool_choice`.", "tool_choice")
        return _forced_call(conversation, style, endings)
    if prefill and schema is not None:
        raise InvalidRequest("A prefill cannot be combined with a schema for the reply.", "response_format")
    thinking = style.format.thinking
    if thinking and prefill.startswith(thinking.open):
        return ReplyPrefix(thinking.open + escape(prefill.removeprefix(thinking.open)))
    if prefill or schema is not None:
        lead, _ = _around_sentinel(conversation, style, Message("assistant", SENTINEL), "messages")
        no_calls = schema is not None and conversation.tools.schemas and conversation.tool_choice == "auto"
        return ReplyPrefix(
            lead + escape(prefill), schema, (Note.TOOLS_RULED_OUT_BY_SCHEMA,) if no_calls else ()
        )
    return None


def _forced_call(conversation: Conversation, style: Style, endings: Endings) -> ReplyPrefix:
    tools = conversation.tools.by_name
    name = conversation.forced_tool or (next(iter(tools)) if len(tools) == 1 else None)
    if not tools or (name is not None and name not in tools):
        raise InvalidRequest("`tool_choice` asks for a tool that is not among `tools`.", "tool_choice")
    # The id may be part of the prefix, and should not be that of an earlier call.
    number = len(conversation.messages)
    reply = probes.calling(probes.call(name or SENTINEL, {SENTINEL: 0} if name else {}, number))
    lead, rest = _around_sentinel(conversation, style, reply, "tool_choice")
    text = lead if name is None else _before_first_argument(lead, style.format.syntax)
    if not style.parser(conversation, text).scanner.in_call:
        raise InvalidRequest(
            "This model can only be made to call a tool that `tool_choice` names.", "tool_choice"
        )
    # A grammar ends the reply with the arguments, so it suits only a format that has nothing after them.
    if name is not None and endings.before_stop(rest) == '": 0}':
        return ReplyPrefix(text, tools[name].get("parameters") or {"type": "object"})
    return ReplyPrefix(text)


def _before_first_argument(lead: str, syntax: Syntax | None) -> str:
    if syntax and syntax.argument:
        head = syntax.argument.partition("$key")[0]
        return re.sub(rf"{loose(head)}{re.escape(head.removeprefix(head.rstrip()))}\Z", "", lead)
    return _FIRST_ARGUMENT.sub("", lead)


def _around_sentinel(conversation: Conversation, style: Style, reply: Message, param: str) -> tuple[str, str]:
    messages = [probes.QUESTION]
    if conversation.messages[-1].role == "tool":
        messages += [probes.calling(probes.WRITE), probes.WRITTEN]
    asked = replace(conversation, messages=messages, tools=probes.TOOLS)
    lead, shown, rest = style.written(asked, reply).partition(SENTINEL)
    if not shown:
        raise InvalidRequest(
            "The model's chat template cannot start a reply in the way that is asked for.", param
        )
    return lead, rest
