"""Conversations as chat templates take them, for supervised training."""

import logging
from collections import Counter
from collections.abc import Iterator, Mapping
from copy import deepcopy
from typing import Any, Literal, Unpack

import msgspec
from msgspec import Struct

from client_sdk.blobs import RowImage, data_url
from client_sdk.export.rows import Episodes, episodes_of
from client_sdk.export.selection import Filter, FilterKeywords, Selection, is_cut_off
from client_sdk.formats.values import counted
from client_sdk.records import Trajectory

Message = dict[str, Any]

logger = logging.getLogger(__name__)


class _Function(Struct):
    name: str
    arguments: str | dict[str, Any]


class _Call(Struct):
    function: _Function


class _Part(Struct):
    type: Literal["text", "image"]
    digest: str = ""


class _Message(Struct):
    role: Literal["system", "user", "assistant", "tool"]
    content: str | list[_Part] | None = None
    tool_calls: list[_Call] | None = None


def to_messages(episodes: Episodes, **wanted: Unpack[FilterKeywords]) -> list[dict[str, Any]]:
    """`messages` and `tools` for each row that passes the filter, as TRL's `SFTTrainer` takes them.

    `tools` is `None` where an earlier release recorded the row. If any row has images, they are data URLs in
    its messages, and every row has an empty `images`, by which TRL knows a data set for a vision model.
    """
    found = episodes_of(episodes)
    selection = Selection(Filter(**wanted), graded=any(episode.scored for episode in found))
    rows = [kept.row for episode in found for kept in selection.rows(episode)]
    for row in rows:
        check_messages(row)
    caveats = Counter(caveat for row in rows for caveat in caveats_of(row))
    for line in filter(None, [selection.account(), *spelled(caveats)]):
        logger.warning("%s", line)
    records = [{"messages": messages_of(row), "tools": deepcopy(row.tools)} for row in rows]
    if any(row.images for row in rows):
        return [record | {"images": []} for record in records]
    return records


def check_messages(row: Trajectory) -> None:
    """People edit them, and a template passes over a role that it does not know."""
    try:
        messages = msgspec.convert(row.messages, list[_Message])
    except msgspec.ValidationError as error:
        raise ValueError(f"A row's messages are not as the gateway records them: {error}") from None
    parts = (part for message in messages if isinstance(message.content, list) for part in message.content)
    named = {part.digest for part in parts if part.type == "image"}
    if lacking := named - {image.digest for image in row.images}:
        raise ValueError(f"A row's messages name the image {min(lacking)!r:.80}, which the row lacks.")


def messages_of(row: Trajectory) -> list[Message]:
    images = {image.digest: image for image in row.images}
    messages = [_for_template(message, images) for message in row.messages]
    for index in _untrained(row):
        messages[index]["weight"] = 0
    return messages


def caveats_of(row: Trajectory) -> Iterator[str]:
    """How training on its messages would differ from what the model saw and sampled."""
    if row.tools is None and any(message.get("tool_calls") for message in row.messages):
        yield "tool calls, but an earlier release did not keep their schemas, so `tools` is null"
    if row.images and row.tools:
        yield "images and tools, but TRL shows the model no tools in a data set with images"
    if is_cut_off(row):
        yield "a reply that the token cap cut off, which a template ends as if it were whole"
    if _untrained(row):
        yield (
            "assistant messages that the agent wrote or another row trains. "
            'They have "weight": 0, but TRL trains on them too'
        )


def spelled(caveats: Counter[str]) -> list[str]:
    return [f"In {counted(count, 'row')}: {caveat}." for caveat, count in caveats.items()]


def arguments_of(call: Mapping[str, Any]) -> dict[str, Any]:
    """Templates take an object. Any other text is wrapped, as the gateway does to show it to the model."""
    text = call["function"]["arguments"]
    if isinstance(text, dict):
        return text
    try:
        return msgspec.json.decode(text, type=dict[str, Any])
    except (msgspec.DecodeError, RecursionError):
        return {"input": text} if text.strip() else {}


def _for_template(recorded: Message, images: Mapping[str, RowImage]) -> Message:
    message = deepcopy(recorded)
    # Most templates fail on a null, or write "None".
    message["content"] = message.get("content") or ""
    if isinstance(message["content"], list):
        message["content"] = [_with_image(part, images) for part in message["content"]]
    if reasoning := message.get("reasoning_content"):
        # The templates of gpt-oss and LFM read only this name.
        message["thinking"] = reasoning
    for call in message.get("tool_calls") or ():
        call["function"]["arguments"] = arguments_of(call)
    return message


def _with_image(part: dict[str, Any], images: Mapping[str, RowImage]) -> dict[str, Any]:
    """In its place, since TRL fills no tool's result from a list of images."""
    if part["type"] != "image":
        return part
    return {"type": "image", "image": data_url(images[part["digest"]])}


def _untrained(row: Trajectory) -> list[int]:
    """The places of the assistant messages that have no trained token in this row."""
    replies = [index for index, message in enumerate(row.messages) if message["role"] == "assistant"]
    places = [turn.message_index for turn in row.turns]
    if None in places:
        # The first release kept no places. What an agent writes itself is mostly examples, which come first.
        places = list(replies[-len(places) :])
    pairs = zip(places, row.turns, strict=False)
    trained = {place for place, turn in pairs if 1 in row.response_mask[turn.start : turn.end]}
    return [index for index in replies if index not in trained]
