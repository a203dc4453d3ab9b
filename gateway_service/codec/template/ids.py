"""The ids under which a template is given calls and their results."""

from collections import deque
from collections.abc import Callable
from hashlib import shake_128
from string import digits

from msgspec import Struct
from msgspec.structs import replace

from gateway_service.codec.strings import any_of
from gateway_service.core.conversation import Message, ToolCall


class IdRule(Struct, frozen=True, kw_only=True):
    length: int = 0
    """The shortest that the template takes."""
    is_exact: bool = False
    is_plain: bool = False
    """Only letters and digits are taken."""
    holds_name: bool = False
    names_result: bool = False
    """A result must carry its call's name as well."""


class Ids:
    """Takes a conversation's messages in order. A model's own id comes before the agent's."""

    def __init__(self, rule: IdRule | None) -> None:
        self.reshaped = False
        """Whether an id that the model did not write has been changed."""
        self._rule = rule or IdRule()
        self._calls: dict[str, deque[ToolCall]] = {}
        self._stand_ins: dict[str, str] = {}

    def shown(self, message: Message) -> Message:
        if message.tool_calls:
            calls = [replace(call, id=self._of(call, index)) for index, call in enumerate(message.tool_calls)]
            self._calls |= {sent.id: deque() for sent in message.tool_calls}
            for sent, call in zip(message.tool_calls, calls, strict=True):
                self._calls[sent.id].append(call)
            return replace(message, tool_calls=tuple(calls))
        if not message.tool_call_id:
            return message
        if not (waiting := self._calls.get(message.tool_call_id)):
            return replace(message, tool_call_id=self._fitting(message.tool_call_id))
        # Calls to which the agent has given one id get its results in turn.
        call = waiting.popleft() if len(waiting) > 1 else waiting[0]
        name = message.name or (call.name if self._rule.names_result else "")
        return replace(message, tool_call_id=call.id, name=name)

    def restore(self, text: str, escape: Callable[[str], str]) -> str:
        """Puts the model's own ids in place of those that stood in for them."""
        if not self._stand_ins:
            return text
        return any_of(self._stand_ins).sub(lambda found: escape(self._stand_ins[found[0]]), text)

    def _of(self, call: ToolCall, index: int) -> str:
        is_taken = call.own_id.isalnum() or not self._rule.is_plain
        if call.own_id and is_taken and self._rule.length in (0, len(call.own_id)):
            return call.own_id
        if call.own_id:
            self._stand_ins[self._hashed(call.own_id)] = call.own_id
            return self._hashed(call.own_id)
        # A template that writes a call's id and not its name cannot show how the id holds the name.
        named = f"functions.{call.name}:"
        if self._rule.holds_name and call.id.rstrip(digits) != named:
            self.reshaped = True
            return f"{named}{index}"
        return self._fitting(call.id)

    def _fitting(self, id: str) -> str:
        rule = self._rule
        has_length = len(id) == rule.length or (len(id) > rule.length and not rule.is_exact)
        if has_length and (id.isalnum() or not rule.is_plain):
            return id
        self.reshaped = True
        return self._hashed(id)

    def _hashed(self, id: str) -> str:
        return shake_128(id.encode()).hexdigest(self._rule.length)[: self._rule.length]
