"""A conversation as the text of its prompt. Each change that a template needs leaves a note."""

import json
from collections.abc import Callable, Sequence
from typing import Any

import msgspec
from msgspec import Struct
from msgspec.structs import replace

from gateway_service.codec.strings import map_strings
from gateway_service.codec.template import probes
from gateway_service.codec.template.capabilities import Capabilities
from gateway_service.codec.template.ids import Ids
from gateway_service.codec.template.images import TEXT_ONLY, Images, ImageSupport
from gateway_service.codec.template.jinja import Template
from gateway_service.codec.template.results import in_call_order
from gateway_service.codec.template.syntax import Syntax
from gateway_service.core.checkpoints import checkpoint
from gateway_service.core.conversation import Conversation, Image, Message, Role, ToolCall, Tools
from gateway_service.core.decoding import MAX_DEPTH, limit_depth
from gateway_service.core.notes import Note
from gateway_service.errors import InvalidRequest

TOOL_PROMPT = """# Tools

You can call these tools:
<tools>
{schemas}
</tools>

To call one, write its name and arguments in this form:
{example}"""


class Render(Struct, frozen=True):
    text: str
    notes: tuple[Note, ...] = ()
    images: tuple[Image, ...] = ()


class Renderer:
    def __init__(
        self,
        template: Template,
        capabilities: Capabilities,
        escape: Callable[[str], str],
        syntax: Syntax,
        image_support: ImageSupport = TEXT_ONLY,
    ) -> None:
        """`syntax` is for the calls that the template does not write itself."""
        self.syntax = syntax
        self.template = template
        self.capabilities = capabilities
        self.escape = escape
        self.image_support = image_support

    def render(self, conversation: Conversation, *, first_new: int = 0, prompt: bool = True) -> Render:
        """The notes and images are of the messages from `first_new` on. The one before was sampled."""
        adapter = Adapter(self.capabilities, self.escape, self.syntax)
        images = Images(self.image_support)
        sent = list(conversation.messages)
        sampled = sent[first_new - 1].tool_calls if first_new else ()
        ordered = in_call_order(
            sent, lambda calls: self.capabilities.pairs_results(calls, as_sampled=calls is sampled)
        )
        adapter.add(images.as_text(ordered[:first_new], adapter.notes))
        adapter.notes.clear()
        adapter.add(images.as_text(ordered[first_new:], adapter.notes))
        if ordered[first_new:] != sent[first_new:]:
            adapter.notes.add(Note.RESULTS_REORDERED)
        messages = [self._spell(message) for message in adapter.messages()]
        tools = conversation.tools.schemas
        if tools:
            limit_depth(tools, "tools")
        with_system = any(message["role"] == "system" for message in messages[:1])
        if tools and not self.capabilities.shows_tools(with_system=with_system):
            self._add_system_text(messages, self._tool_prompt(conversation.tools))
            tools = ()
            if not first_new:
                adapter.notes.add(Note.TOOLS_IN_SYSTEM_PROMPT)
        tools = [map_strings(tool, self.escape) for tool in tools]
        kwargs = {
            name: map_strings(value, self.escape) for name, value in self.checked_kwargs(conversation).items()
        }
        images.as_parts(messages)
        text = self.template.render(messages, tools, kwargs, date=conversation.date, prompt=prompt)
        shown = images.shown_in(text, ordered[:first_new])
        return Render(adapter.ids.restore(text, self.escape), tuple(sorted(adapter.notes)), shown)

    def _spell(self, message: Message) -> dict[str, Any]:
        checkpoint()
        fields = self.capabilities.spell(message)
        return {
            name: value if name in ("role", "content") else map_strings(value, self.escape)
            for name, value in fields.items()
        }

    def _tool_prompt(self, tools: Tools) -> str:
        schemas = "\n".join(json.dumps(schema, ensure_ascii=False) for schema in tools.schemas)
        example = self.capabilities.call_example or self.syntax.write([probes.EXAMPLE])
        return TOOL_PROMPT.format(schemas=self.escape(schemas), example=example)

    def _add_system_text(self, messages: list[dict[str, Any]], text: str) -> None:
        role: Role = "system" if self.capabilities.system else "user"
        if not messages or messages[0]["role"] != role:
            messages.insert(0, self.capabilities.spell(Message(role, text)))
            return
        holder, key = messages[0], "content"
        if self.capabilities.text_parts:
            holder, key = holder["content"][0], "text"
        if role == "system":
            holder[key] = f"{holder[key]}\n\n{text}"
        else:
            holder[key] = f"{text}\n\n{holder[key]}"

    def checked_kwargs(self, conversation: Conversation) -> dict[str, Any]:
        kwargs = conversation.template_kwargs
        if not kwargs:
            return kwargs
        if taken := self.template.reserved.intersection(kwargs):
            problem = f"`{min(taken)}` cannot be a template argument: the gateway sets it."
            raise InvalidRequest(problem, "chat_template_kwargs")
        limit_depth(kwargs, "chat_template_kwargs")
        return kwargs


class Adapter:
    """Takes a conversation's messages in order, and escapes their text."""

    def __init__(self, capabilities: Capabilities, escape: Callable[[str], str], syntax: Syntax) -> None:
        self.notes: set[Note] = set()
        self.ids = Ids(capabilities.ids)
        self._escape = escape
        self._syntax = syntax
        self._capabilities = capabilities
        self._groups: list[list[Message]] = []
        self._begun = False
        self._previous_role = ""

    def add(self, messages: Sequence[Message]) -> None:
        for message in messages:
            checkpoint()
            adapted = self._adapt(self.ids.shown(message))
            adapted = replace(adapted, content=self._escape(adapted.text))
            if adapted.tool_calls and not self._capabilities.calls:
                adapted = self._calls_as_text(adapted)
            if adapted.tool_calls and adapted.text and self._capabilities.text_hides_calls:
                self.notes.add(Note.TEXT_APART_FROM_CALLS)
                self._groups += [
                    [replace(adapted, tool_calls=())],
                    [Message("assistant", tool_calls=adapted.tool_calls)],
                ]
            elif self._groups and self._joins(self._groups[-1], adapted, message.role):
                self._groups[-1].append(adapted)
                self.notes.add(Note.MESSAGES_MERGED)
            else:
                self._groups.append([adapted])
            self._begun = self._begun or message.role != "system"
            self._previous_role = message.role
        if self.ids.reshaped:
            self.notes.add(Note.CALL_ID_RESHAPED)
            self.ids.reshaped = False

    def messages(self) -> list[Message]:
        return [group[0] if len(group) == 1 else _merged(group) for group in self._groups]

    def _adapt(self, message: Message) -> Message:
        capabilities = self._capabilities
        if message.tool_calls:
            return self._adapt_calls(message)
        if message.role == "system" and not (
            capabilities.late_system if self._begun else capabilities.system
        ):
            self.notes.add(Note.SYSTEM_AS_USER)
            return Message("user", message.text)
        if message.role == "tool" and not capabilities.bare_results and not self._follows_call():
            self.notes.add(Note.TOOL_RESULT_AS_USER)
            return Message("user", f"<tool_response>\n{message.text}\n</tool_response>")
        return message

    def _follows_call(self) -> bool:
        return any(group[0].role == "tool" or group[-1].tool_calls for group in self._groups[-1:])

    def _joins(self, group: list[Message], message: Message, sent_role: str) -> bool:
        capabilities, role = self._capabilities, group[0].role
        if role == "tool":
            return message.role == "user" and not capabilities.user_after_result
        if role != message.role or group[-1].tool_calls:
            return False
        if message.role == "system":
            return not capabilities.late_system
        return not capabilities.repeated_roles or sent_role == self._previous_role == "tool"

    def _adapt_calls(self, message: Message) -> Message:
        capabilities = self._capabilities
        calls = tuple(map(self._with_object, message.tool_calls))
        if not capabilities.calls:
            return replace(message, tool_calls=calls)
        if len(calls) > 1 and not capabilities.parallel_calls:
            raise InvalidRequest("The model's chat template takes one tool call in a message.", "messages")
        if message.text and message.reasoning and not capabilities.reasoning_beside_text:
            self.notes.add(Note.TEXT_AS_REASONING)
            message = replace(message, content="", reasoning=f"{message.reasoning}\n\n{message.text}")
        return replace(message, tool_calls=calls)

    def _calls_as_text(self, message: Message) -> Message:
        parts = [message.text, self._syntax.write(message.tool_calls, self._escape)]
        return replace(
            message,
            content=self._syntax.before_text + self._syntax.after_text.join(filter(None, parts)),
            tool_calls=(),
        )

    def _with_object(self, call: ToolCall) -> ToolCall:
        try:
            arguments = msgspec.json.decode(call.arguments)
        except msgspec.DecodeError:
            arguments = None
        except RecursionError:
            problem = f"A tool call's arguments are nested more than {MAX_DEPTH} levels deep."
            raise InvalidRequest(problem, "messages") from None
        if isinstance(arguments, dict):
            limit_depth(arguments, "messages")
            return call
        self.notes.add(Note.ARGUMENTS_WRAPPED)
        wrapped = {"input": call.arguments} if call.arguments.strip() else {}
        return replace(call, arguments=json.dumps(wrapped, ensure_ascii=False))


def _merged(group: list[Message]) -> Message:
    content = "\n\n".join(message.text for message in group)
    return replace(group[0], content=content, tool_calls=group[-1].tool_calls)
