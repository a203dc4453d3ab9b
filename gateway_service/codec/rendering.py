"""A conversation as the text of its prompt."""

from collections.abc import Callable
from typing import Any

from msgspec import Struct

from gateway_service.codec.adapting import Adapter, tool_prompt
from gateway_service.codec.dialect import Dialect
from gateway_service.codec.strings import map_strings
from gateway_service.codec.template import Template
from gateway_service.conversation import Conversation, Message, Role
from gateway_service.decoding import limit_depth
from gateway_service.errors import InvalidRequest


class Render(Struct, frozen=True):
    text: str
    notes: tuple[str, ...] = ()


class Renderer:
    def __init__(self, template: Template, dialect: Dialect, escape: Callable[[str], str]) -> None:
        self.template = template
        self.dialect = dialect
        self.escape = escape

    def render(self, conversation: Conversation, *, first_new: int = 0, prompt: bool = True) -> Render:
        """The notes are of the messages from `first_new` on."""
        adapter = Adapter(self.dialect)
        adapter.add(conversation.messages[:first_new])
        adapter.notes.clear()
        adapter.add(conversation.messages[first_new:])
        messages = [self._spell(message) for message in adapter.messages()]
        tools = conversation.tools.schemas
        if tools:
            limit_depth(tools, "tools")
        if tools and not self.dialect.tools:
            self._add_system_text(messages, tool_prompt(self.dialect, conversation.tools, self.escape))
            tools = ()
            if not first_new:
                adapter.notes.add("tools_in_system_prompt")
        tools = [map_strings(tool, self.escape) for tool in tools]
        kwargs = {
            name: map_strings(value, self.escape) for name, value in self.checked_kwargs(conversation).items()
        }
        text = self.template.render(messages, tools, kwargs, date=conversation.date, prompt=prompt)
        return Render(text, tuple(sorted(adapter.notes)))

    def _spell(self, message: Message) -> dict[str, Any]:
        fields = self.dialect.spell(message)
        return {
            name: value if name == "role" else map_strings(value, self.escape)
            for name, value in fields.items()
        }

    def _add_system_text(self, messages: list[dict[str, Any]], text: str) -> None:
        role: Role = "system" if self.dialect.system else "user"
        if not messages or messages[0]["role"] != role:
            messages.insert(0, self.dialect.spell(Message(role, text)))
            return
        holder, key = (
            (messages[0]["content"][0], "text") if self.dialect.text_parts else (messages[0], "content")
        )
        holder[key] = "\n\n".join((holder[key], text) if role == "system" else (text, holder[key]))

    def checked_kwargs(self, conversation: Conversation) -> dict[str, Any]:
        kwargs = conversation.template_kwargs
        if not kwargs:
            return kwargs
        if taken := self.template.reserved.intersection(kwargs):
            problem = f"`{min(taken)}` cannot be a template argument: the gateway sets it."
            raise InvalidRequest(problem, "chat_template_kwargs")
        limit_depth(kwargs, "chat_template_kwargs")
        return kwargs
