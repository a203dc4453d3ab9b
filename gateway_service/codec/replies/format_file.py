"""A reply format that a user gives as data."""

import json
import re
from contextlib import suppress
from pathlib import Path

import msgspec
from msgspec.structs import replace

from gateway_service.codec.files import read_text
from gateway_service.codec.replies.cursor import Cursor, unique
from gateway_service.codec.replies.formats import Choice, Inline, Thinking
from gateway_service.codec.replies.reader import Reader
from gateway_service.codec.template import probes
from gateway_service.codec.template.syntax import SLOT, Syntax, fill
from gateway_service.errors import StartupError

SLOTS = {
    "call": {"name", "id", "index", "type", "arguments"},
    "argument": {"key", "type", "value"},
    "id": {"name", "index"},
}


class FormatFile(Syntax, frozen=True, kw_only=True):
    reasoning: tuple[str, str] | None = None


def read_format(path: Path) -> Choice:
    try:
        fields = json.loads(read_text(path), object_pairs_hook=unique)
        given = msgspec.convert(fields, FormatFile)
        syntax = msgspec.convert({key: value for key, value in fields.items() if key != "reasoning"}, Syntax)
        _check_slots(syntax)
        _check_reading(syntax)
        if given.reasoning and not all(marker.strip() for marker in given.reasoning):
            raise ValueError("`reasoning` needs the marker that opens it and the one that closes it")
    except (ValueError, RecursionError, msgspec.ValidationError) as error:
        raise StartupError(f"{path} is not a reply format: {error}. See docs/models.md.") from None
    thinking = Thinking("own_markers", *map(str.strip, given.reasoning)) if given.reasoning else None
    return Choice("file", Inline(syntax), thinking=thinking)


def _check_slots(syntax: Syntax) -> None:
    texts = [*msgspec.structs.asdict(syntax).items(), *(("call", other) for other in syntax.other_calls)]
    texts += (("other_opens", other) for other in syntax.other_opens)
    if not all(map(str.strip, (*syntax.other_opens, *syntax.other_calls))):
        raise ValueError("`other_opens` and `other_calls` cannot hold an empty text")
    for field, text in texts:
        if not isinstance(text, str):
            continue
        if mistyped := re.search(f"{SLOT.pattern}[a-z]+", text):
            raise ValueError(f"`{field}` has {mistyped[0]}, which is no slot")
        if stray := set(SLOT.findall(text)) - SLOTS.get(field, set()):
            raise ValueError(f"`{field}` cannot hold ${min(stray)}")
    if syntax.call.count("$arguments") != 1:
        raise ValueError("`call` must hold $arguments once")
    if (syntax.open + syntax.call).lstrip().startswith("$arguments"):
        raise ValueError("a call must not start with $arguments, or nothing would open it")
    if "$name" not in syntax.call and not ("$id" in syntax.call and "$name" in syntax.id):
        raise ValueError("`call` must hold $name, or an $id whose shape in `id` holds it")
    if syntax.argument and not re.search(r"\$key.*\$value", syntax.argument, re.DOTALL):
        raise ValueError("`argument` must hold $key and then $value")
    if syntax.values not in ("json", "literal") and not syntax.argument:
        raise ValueError(f"`values` cannot be {syntax.values} without an `argument`")
    if syntax.argument and syntax.values == "json":
        raise ValueError("with an `argument`, `values` must be text, literal, unescaped or quoted")
    if ("$type" in syntax.argument) != bool(syntax.string_type):
        raise ValueError("$type in `argument` and `string_type` go together")


def _check_reading(syntax: Syntax) -> None:
    call = probes.call("write_note", {"text": "milk", "count": 2})
    text = syntax.write([replace(call, id=fill(syntax.id, name=call.name, index="0") or call.id)])
    cursor = Cursor(text)
    cursor.tools = probes.TOOLS
    with suppress(ValueError):
        if [read[:2] for read in Reader(syntax, str)(cursor)] == [(call.name, call.parsed_arguments())]:
            return
    raise ValueError(f"a call written in it, {text!r}, cannot be read back")
