"""Takes a syntax from the differences between a template's renders of made-up calls.

Known names, ids, keys and values are replaced by slots. What two calls share around the slots belongs to each
call, and the rest to the block; the same goes for two arguments. All texts are in the tokenizer's symbols.
"""

import json
import re
from collections.abc import Callable, Iterator
from contextlib import suppress
from typing import Any, NamedTuple

from msgspec.structs import replace

from gateway_service.codec.replies.arguments import QUOTES
from gateway_service.codec.replies.cursor import Cursor, read_value
from gateway_service.codec.replies.patterns import shared_units, units
from gateway_service.codec.template import probes
from gateway_service.codec.template.capabilities import Capabilities
from gateway_service.codec.template.syntax import SLOT, Syntax, Values
from gateway_service.core.conversation import Message, ToolCall

# In alphabetical order, since some templates sort them.
ARGUMENTS = {"alpha": "milk", "omega": "eggs"}
IDS = {"write_note": "qzxjvkwqy", "read_note": "jqvzwxkjz"}
# A template may cut an id short, or change its case.
_ID = re.compile(f"[{''.join(IDS.values())}]{{4,}}", re.IGNORECASE)
AWKWARD = '<a & "b">\nc'
_NAMING_ID = re.compile(r"[\w.:/-]*\$name[\w.:/-]*\$index")
_COUNTING_ID = re.compile(r"""(?<=["'])[\w.:/-]*\$index(?=["'])""")

Write = Callable[[Message], str]
"""A reply's text, from after any reasoning up to the stop token. Empty if the template refuses it."""


class Repeat(NamedTuple):
    """What stands around the items of a series."""

    open: str
    head: str
    tail: str
    separator: str
    close: str

    @classmethod
    def of(cls, before: str, between: str, after: str) -> "Repeat":
        head = shared_units(before, between, at_end=True)
        tail = shared_units(after, between.removesuffix(head))
        separator = between.removesuffix(head).removeprefix(tail)
        return cls(before.removesuffix(head), head, tail, separator, after.removeprefix(tail))


def derive(write_reply: Write, capabilities: Capabilities) -> Iterator[Syntax]:
    """Candidates, the plainest first. Only reading the template's replies back tells which is right."""

    def write(reply: Message) -> str:
        if capabilities.ids and capabilities.ids.holds_name:
            return write_reply(reply)
        # A model's own id is shown as it is, whatever length the template demands.
        calls = tuple(replace(call, own_id=call.id) for call in reply.tool_calls)
        return write_reply(replace(reply, tool_calls=calls))

    one = _slotted(write(probes.calling(_call(ARGUMENTS))))
    two = _slotted(write(probes.calling(_call(ARGUMENTS), _call(ARGUMENTS, "read_note"))))
    empty = _slotted(write(probes.calling(_call({}))))
    spoken = _slotted(write(replace(probes.ANSWER, tool_calls=(_call(ARGUMENTS),))))
    one, two, empty, spoken = _numbered(one, two, empty, spoken)
    found = _NAMING_ID.search(one) or (capabilities.ids_in_results_only and _COUNTING_ID.search(one))
    id = found[0] if found else ""
    if id:
        one, two, empty, spoken = (text.replace(id, "$id") for text in (one, two, empty, spoken))
    before_text, shown, after_text = spoken.partition(probes.ANSWER.text)
    if not shown or "$" in before_text or not one.startswith(before_text.strip()):
        before_text = ""
    one, two, empty = (text.removeprefix(before_text.strip()).lstrip() for text in (one, two, empty))
    gap, is_before, _ = after_text.partition(one or "$name")

    for body, arguments in [*_objects(one), *_pairs(one, write)]:
        block = _block(one.replace(body, "$arguments"), two.replace(body, "$arguments"), arguments)
        syntax = replace(block, id=id, before_text=before_text, after_text=gap if is_before else "")
        yield syntax
        if "$" in empty:
            yield replace(syntax, other_calls=(empty.removeprefix(syntax.open).removesuffix(syntax.close),))


def _call(arguments: dict[str, Any], name: str = "write_note") -> ToolCall:
    return ToolCall(IDS[name], name, json.dumps(arguments))


def _slotted(text: str) -> str:
    for name in IDS:
        text = text.replace(name, "$name")
    return _ID.sub("$id", text)


def _numbered(*texts: str) -> list[str]:
    """A number that grows by one with the second call is the call's index."""
    first, both = ({*re.findall("[0-9]+", text)} for text in texts[:2])
    indexes = {str(int(number) - less) for number in both - first for less in (0, 1)}
    return [re.sub("[0-9]+", lambda n: "$index" if n[0] in indexes else n[0], text) for text in texts]


def _block(one: str, two: str, arguments: Syntax) -> Syntax:
    slots = list(SLOT.finditer(one))
    start, end = slots[0].start(), slots[-1].end()
    core = one[start:end]
    if len(parts := two.split(core)) != 3:
        return replace(arguments, call=one)
    block = Repeat.of(*parts)
    call = block.head + core + block.tail
    return replace(arguments, open=block.open, call=call, separator=block.separator, close=block.close)


def _quote(text: str) -> str:
    """The mark on both sides of a string."""
    before, _, after = text.partition("milk")
    marks = {*units(before)[-1:], *units(after)[:1]}
    return marks.pop().strip() if len(marks) == 1 else ""


def _objects(text: str) -> Iterator[tuple[str, Syntax]]:
    """The arguments' text and its syntax, where they are one object."""
    start = text.rfind("{", 0, max(0, text.find("alpha")))
    if start < 0:
        return
    quote = "" if _quote(text) in QUOTES else _quote(text)
    cursor = Cursor(text, start)
    with suppress(ValueError):
        if read_value(cursor, quote) == ARGUMENTS:
            yield text[start : cursor.at], Syntax(call="")
            yield text[start : cursor.at], Syntax(call="", values="literal", quote=quote)
    if (in_string := json.dumps(json.dumps(ARGUMENTS))[1:-1]) in text:
        yield in_string, Syntax(call="")


def _pairs(text: str, write: Write) -> Iterator[tuple[str, Syntax]]:
    """The same, where they come one by one."""
    found = re.fullmatch("(.*?)alpha(.*?)milk(.*?)omega(.*?)eggs(.*)", text, re.DOTALL)
    if not found:
        return
    before, middle, between, _, after = found.groups()
    quote = _quote(text)
    # The quote that ends a value must not be taken for the one that ends the name before the first key.
    between, after = between.removeprefix(quote), after.removeprefix(quote)
    series = Repeat.of(before, between.replace("alpha", "$key"), after.replace("omega", "$key"))
    body = text[len(series.open) : len(text) - len(series.close)]
    head, middle = f"{series.head}$key", middle.replace("alpha", "$key")

    def syntax(argument: str, values: Values, **others: Any) -> Syntax:
        return Syntax(
            call="", argument=argument, argument_separator=series.separator, values=values, **others
        )

    def after_key(value: Any) -> str:
        return write(probes.calling(_call({"alpha": value}))).partition("alpha")[2].replace("alpha", "$key")

    if quote:
        argument = f"{head}{middle.removesuffix(quote)}$value{series.tail}"
        yield body, syntax(argument, "literal", quote="" if quote in QUOTES else quote)
        yield body, syntax(argument, "unescaped")
        yield body, syntax(argument, "quoted")
    numeric = write(probes.calling(_call({"alpha": 7654}))).partition("7654")[0]
    lead = _slotted(numeric).replace("alpha", "$key")[len(series.open) :]
    typed_lead, string_type = _with_type(head + middle, lead)
    tagged = syntax(f"{typed_lead}$value{quote}{series.tail}", "text", string_type=string_type)
    opening, shown, rest = after_key(AWKWARD).removeprefix(middle).partition(AWKWARD)
    if shown and opening:
        tagged = replace(tagged, verbatim=(opening, rest.partition(series.tail)[0]))
    listed = after_key(["milk"]).removeprefix(middle).partition("milk")[0]
    item = re.fullmatch(rf"\s*{re.escape(series.head.lstrip())}(\w+){re.escape(middle)}", listed)
    yield body, replace(tagged, item=item[1] if item else "")


def _with_type(for_string: str, for_number: str) -> tuple[str, str]:
    """What stands before a value, with a slot for a word that tells its type; and that word for a string."""
    ours, theirs = (re.split(r"(\w+)", text) for text in (for_string, for_number))
    differing = [index for index, (a, b) in enumerate(zip(ours, theirs, strict=False)) if a != b]
    if len(ours) != len(theirs) or len(differing) != 1 or not ours[differing[0]].isalnum():
        return for_string, ""
    (at,) = differing
    return "".join([*ours[:at], "$type", *ours[at + 1 :]]), ours[at]
