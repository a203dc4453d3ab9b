"""Images in a render. The template writes its own marker for each, with one placeholder token in it."""

import re
import secrets
from collections.abc import Sequence
from itertools import groupby
from typing import Any

from msgspec import Struct
from msgspec.structs import replace

from gateway_service.codec.template import probes
from gateway_service.codec.template.capabilities import Capabilities
from gateway_service.codec.template.ids import Ids
from gateway_service.codec.template.jinja import Template
from gateway_service.core.conversation import Image, Message, Text
from gateway_service.core.notes import Note
from gateway_service.errors import InvalidRequest

MOVED = "[Image below]"
NOT_SHOWN = (
    "The request has an image, and the model's chat template does not write the model's placeholder for it. "
    "Give the gateway the processor's template with --chat-template, or start it with --replace-images."
)
# While messages are merged and escaped, an image is these digits, which no agent can guess, and its number.
_STAND_IN = f"{secrets.randbits(96):030d}"
_STAND_INS = re.compile(rf"{_STAND_IN}(\d+)\.")
_BEFORE, _AFTER = "Look at this:", "What is in it?"

PROBE_IMAGE = Image("0" * 64, "image/png", 64, 64)


def with_image(message: Message) -> Message:
    return replace(message, content=(Text(_BEFORE), PROBE_IMAGE, Text(_AFTER)))


HISTORY = [with_image(one) if one.role in ("user", "tool") else one for one in probes.HISTORY]
CONTINUATIONS = {
    "image from the user": [probes.ANSWER, with_image(probes.FOLLOW_UP)],
    "image in a tool result": [probes.calling(probes.WRITE), with_image(probes.WRITTEN)],
}


class ImageSupport(Struct, frozen=True):
    placeholder: str = ""
    marker: str = ""
    """What the template writes for a user's image. Empty if that does not hold the placeholder once."""
    in_results: bool = False


TEXT_ONLY = ImageSupport()


def probe_images(template: Template, capabilities: Capabilities, placeholder: str) -> ImageSupport:
    def marker_in(*messages: Message) -> str:
        spelled = [capabilities.spell(ids.shown(message)) for message in messages]
        spelled[-1]["content"] = [_text_part(_BEFORE), {"type": "image"}, _text_part(_AFTER)]
        try:
            text = template.render(spelled, (), {})
        except InvalidRequest:
            return ""
        marker, after, _ = text.partition(_BEFORE)[2].partition(_AFTER)
        return marker if after and marker.count(placeholder) == text.count(placeholder) == 1 else ""

    ids = Ids(capabilities.ids)
    reply = probes.calling(probes.WRITE) if capabilities.calls else probes.ANSWER
    in_results = bool(marker_in(probes.QUESTION, reply, probes.WRITTEN))
    return ImageSupport(placeholder, marker_in(probes.QUESTION), in_results)


class Images:
    """Takes a conversation's messages in order."""

    def __init__(self, support: ImageSupport) -> None:
        self._support = support
        self._taken: list[Image] = []
        self._shown: list[int] = []

    def as_text(self, messages: Sequence[Message], notes: set[Note]) -> Sequence[Message]:
        if all(isinstance(message.content, str) for message in messages):
            return messages
        if not self._support.marker:
            raise InvalidRequest(NOT_SHOWN, "messages")
        plain: list[Message] = []
        for are_results, group in groupby(messages, lambda message: message.role == "tool"):
            run = list(group)
            moves = are_results and not self._support.in_results
            if moves and (moved := [image for message in run for image in message.images]):
                notes.add(Note.IMAGE_MOVED_TO_USER)
                run = [replace(message, content=message.text_with(lambda _: MOVED)) for message in run]
                run.append(Message("user", tuple(moved)))
            plain += (replace(message, content=message.text_with(self._stand_in)) for message in run)
        return plain

    def as_parts(self, messages: list[dict[str, Any]]) -> None:
        """Gives each spelled message that has images a list of parts."""
        for message in messages if self._taken else ():
            content = message["content"] or ""
            pieces = _STAND_INS.split(content if isinstance(content, str) else content[0]["text"])
            if len(pieces) > 1:
                self._shown += map(int, pieces[1::2])
                parts = (
                    {"type": "image"} if index % 2 else _text_part(piece)
                    for index, piece in enumerate(pieces)
                    if piece
                )
                message["content"] = list(parts)

    def shown_in(self, text: str, earlier: Sequence[Message]) -> tuple[Image, ...]:
        """In the order of their placeholders, less those of the `earlier` messages."""
        if not self._taken:
            return ()
        if (written := text.count(self._support.placeholder)) != len(self._taken):
            problem = f"The model's chat template shows {written} images where there are {len(self._taken)}."
            raise InvalidRequest(problem, "messages")
        first = sum(len(message.images) for message in earlier)
        return tuple(self._taken[number] for number in self._shown if number >= first)

    def _stand_in(self, image: Image) -> str:
        self._taken.append(image)
        return f"{_STAND_IN}{len(self._taken) - 1}."


def _text_part(text: str) -> dict[str, str]:
    return {"type": "text", "text": text}
