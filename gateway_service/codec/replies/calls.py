"""How each family of models writes tool calls. A reader starts at the word that opens one."""

import json
import re
from collections.abc import Callable
from typing import Any

from gateway_service.codec.replies.cursor import NAME, Call, Cursor, read_value, typed

DSML = "\uff5cDSML\uff5c"
_RECIPIENT = re.compile(rf"to=(?:functions\.)?({NAME.pattern})")
_NEXT_PYTHON_ITEM = re.compile(r",\s*[\w-]+=|\)\s*(?:\]\s*(?:[<\ud800-\udfff]|\Z)|,\s*[\w.-]+\()")


def deepseek_token(words: str) -> str:
    return f"<\uff5c{words}\uff5c>".replace(" ", "\u2581")


def hermes(cursor: Cursor) -> list[Call]:
    cursor.expect("<tool_call>")
    call = _named(cursor.object(), "arguments")
    cursor.expect("</tool_call>")
    return [call]


def llama3(cursor: Cursor) -> list[Call]:
    cursor.take("<|python_tag|>")
    fields = cursor.object()
    if "parameters" not in fields:
        raise ValueError("this JSON is an answer")
    return [_named(fields, "parameters")]


def mistral(cursor: Cursor) -> list[Call]:
    cursor.expect("[TOOL_CALLS]")
    name = cursor.name()
    if cursor.take("[CALL_ID]"):
        cursor.name()
    cursor.expect("[ARGS]")
    return [(name, cursor.object())]


def deepseek(cursor: Cursor) -> list[Call]:
    calls = []
    cursor.expect(deepseek_token("tool calls begin"))
    while cursor.take(deepseek_token("tool call begin")):
        name = cursor.name()
        cursor.expect(deepseek_token("tool sep"))
        if cursor.sees("{"):
            calls.append((name, cursor.object()))
        else:
            calls.append((cursor.until("```json").strip(), cursor.object()))
            cursor.expect("```")
        cursor.expect(deepseek_token("tool call end"))
    cursor.expect(deepseek_token("tool calls end"))
    return calls


def harmony(cursor: Cursor) -> list[Call]:
    recipient = _RECIPIENT.search(cursor.until("<|message|>"))
    if not recipient:
        raise ValueError("the message names no tool")
    arguments = cursor.object()
    cursor.take("<|end|>")
    return [(recipient[1], arguments)]


def inkling(cursor: Cursor) -> list[Call]:
    cursor.until("<|content_invoke_tool_json|>")
    call = _named(cursor.object(), "args")
    cursor.expect("<|end_message|>")
    return [call]


def gemma(cursor: Cursor) -> list[Call]:
    cursor.expect("<|tool_call>", "call:")
    name = cursor.name()
    if not cursor.sees("{"):
        raise ValueError("expected arguments")
    arguments = read_value(cursor)
    cursor.expect("<tool_call|>")
    return [(name, arguments)]


def qwen_xml(cursor: Cursor) -> list[Call]:
    cursor.expect("<tool_call>", "<function=")
    name, texts = cursor.name(), {}
    cursor.expect(">")
    while cursor.take("<parameter="):
        key = cursor.until(">")
        text = cursor.until("</parameter>", before=("<parameter=", "</function>"))
        texts[key] = text.removeprefix("\n").removesuffix("\n")
    cursor.expect("</function>", "</tool_call>")
    return [_by_schema(cursor, name, texts)]


def glm(cursor: Cursor) -> list[Call]:
    cursor.expect("<tool_call>")
    name, texts = cursor.name(), {}
    while cursor.take("<arg_key>"):
        key = cursor.until("</arg_key>").strip()
        cursor.expect("<arg_value>")
        texts[key] = cursor.until("</arg_value>", before=("<arg_key>", "</tool_call>"))
    cursor.expect("</tool_call>")
    return [_by_schema(cursor, name, texts)]


def dsml(cursor: Cursor) -> list[Call]:
    calls = []
    parameter, end = f'<{DSML} parameter name="', f"</{DSML} invoke>"
    cursor.expect(f"<{DSML} calls>")
    while cursor.take(f'<{DSML} invoke name="'):
        name, arguments = cursor.until('">'), {}
        while cursor.take(parameter):
            key, is_string = cursor.until('" string="'), cursor.until('">') == "true"
            text = cursor.until(f"</{DSML} parameter>", before=(parameter, end))
            arguments[key] = text if is_string else json.loads(text)
        cursor.expect(end)
        calls.append((name, arguments))
    cursor.expect(f"</{DSML} calls>")
    return calls


def muse(cursor: Cursor) -> list[Call]:
    calls = []
    parameter, end = '<atem:parameter name="', "</atem:invoke>"
    cursor.until("<|message|>")
    cursor.expect("<atem:function_calls>")
    while cursor.take('<atem:invoke name="'):
        name, texts = cursor.until('">'), {}
        while cursor.take(parameter):
            key = cursor.until('">')
            texts[key] = cursor.until("</atem:parameter>", before=(parameter, end))
        cursor.expect(end)
        calls.append(_by_schema(cursor, name, texts))
    cursor.expect("</atem:function_calls>")
    cursor.take("<|eom|>")
    return calls


def olmo(cursor: Cursor) -> list[Call]:
    cursor.expect("<function_calls>")
    return [_python_call(cursor, read_value) for _ in cursor.items("</function_calls>", "")]


def pythonic(cursor: Cursor, read: Callable[[Cursor], Any] = read_value) -> list[Call]:
    cursor.expect("<|tool_call_start|>", "[")
    calls = [_python_call(cursor, read) for _ in cursor.items("]")]
    cursor.expect("<|tool_call_end|>")
    return calls


def pythonic_raw(cursor: Cursor) -> list[Call]:
    return pythonic(cursor, _read_unescaped)


def _read_unescaped(cursor: Cursor) -> Any:
    """Nothing in these strings is escaped, so only what follows a quote tells whether it closes one."""
    quote = next((quote for quote in "'\"" if cursor.take(quote)), None)
    if quote is None:
        return read_value(cursor)
    parts = [cursor.until(quote)]
    while not _NEXT_PYTHON_ITEM.match(cursor.text, cursor.at):
        parts.append(cursor.until(quote))
    return quote.join(parts)


def _python_call(cursor: Cursor, read: Callable[[Cursor], Any]) -> Call:
    name, arguments = cursor.name(), {}
    cursor.expect("(")
    for _ in cursor.items(")"):
        key = cursor.name()
        cursor.expect("=")
        arguments[key] = read(cursor)
    return name, arguments


def _named(fields: dict[str, Any], key: str) -> Call:
    name, arguments = fields.get("name"), fields.get(key, {})
    if (
        not isinstance(name, str)
        or not isinstance(arguments, dict)
        or (key not in fields and len(fields) > 1)
    ):
        raise ValueError("expected a name and arguments")
    return name, arguments


def _by_schema(cursor: Cursor, name: str, texts: dict[str, str]) -> Call:
    parameters = cursor.tools.by_name.get(name, {}).get("parameters")
    return name, {key: typed(text, key, parameters) for key, text in texts.items()}
