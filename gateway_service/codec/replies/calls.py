"""Calls that are messages of their own, whose headers no syntax describes. A reader starts at the header."""

import re
from functools import lru_cache

from gateway_service.codec.replies.cursor import Call, Cursor
from gateway_service.codec.replies.patterns import NAME
from gateway_service.codec.replies.reader import Reader
from gateway_service.codec.template.syntax import Syntax

_RECIPIENT = re.compile(rf"to=(?:functions\.)?({NAME.pattern})")
_INKLING = Syntax(call='{"name": "$name", "args": $arguments}<|end_message|>')
_MUSE = Syntax(
    open="<atem:function_calls>",
    call='<atem:invoke name="$name">$arguments</atem:invoke>',
    close="</atem:function_calls>",
    argument='<atem:parameter name="$key">$value</atem:parameter>',
    values="text",
)
_reader = lru_cache(maxsize=8)(Reader)


def harmony(cursor: Cursor) -> list[Call]:
    recipient = _RECIPIENT.search(cursor.until("<|message|>"))
    if not recipient:
        raise ValueError("the message names no tool")
    arguments = cursor.object()
    cursor.take("<|end|>")
    return [Call(recipient[1], arguments)]


def inkling(cursor: Cursor) -> list[Call]:
    cursor.until("<|content_invoke_tool_json|>")
    return _reader(_INKLING, cursor.literal)(cursor)


def muse(cursor: Cursor) -> list[Call]:
    cursor.until("<|message|>")
    calls = _reader(_MUSE, cursor.literal)(cursor)
    cursor.take("<|eom|>")
    return calls
