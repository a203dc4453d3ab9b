"""Calls by the `response_template` that some tokenizers declare."""

import re
from collections.abc import Callable
from typing import Any

from gateway_service.codec.replies.cursor import Call, Cursor
from gateway_service.codec.replies.formats import Declared
from gateway_service.errors import StartupError

_TAG = re.compile(r"<[^<>\s]+>|\[/?[A-Z_]+\]")


def declared_family(template: dict[str, Any], example: str, spell: Callable[[str], str]) -> Declared | None:
    """`example` is a call as the chat template writes it, which shows the tags around one."""
    tags = _TAG.findall(example)
    if not tags:
        return None
    try:
        from transformers.utils.chat_parsing import parse_response
    except ImportError:
        raise StartupError(
            "This model's tool calls are read by its `response_template`, which needs transformers. "
            "Run: pip install 'transformers>=5.27'"
        ) from None
    closer = tags[-1] if example.rstrip().endswith(tags[-1]) else ""

    def read(cursor: Cursor) -> list[Call]:
        # That parser would take a call that was cut short as whole.
        end = cursor.text.rindex(cursor.literal(closer), cursor.at) + len(cursor.literal(closer))
        text, cursor.at = spell(cursor.text[cursor.at : end]), end
        try:
            calls = parse_response(text, template, prefix="", tools=list(cursor.tools.schemas))["tool_calls"]
            return [
                Call(str(call["function"]["name"]), dict(call["function"]["arguments"])) for call in calls
            ]
        except (KeyError, TypeError) as error:
            raise ValueError("the response template finds no call") from error

    return Declared(read, tags[0])
