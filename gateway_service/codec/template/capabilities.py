"""What a chat template accepts, found by trying it."""

from collections.abc import Sequence
from typing import Any

import msgspec
from msgspec import Struct
from msgspec.structs import replace

from gateway_service.codec.template import probes
from gateway_service.codec.template.jinja import Template
from gateway_service.codec.template.probes import (
    ANSWER,
    FOLLOW_UP,
    QUESTION,
    REMINDER,
    SENTINEL,
    SYSTEM,
    WRITE,
    WRITTEN,
)
from gateway_service.codec.template.results import pairs_by_id
from gateway_service.core.conversation import Message, ToolCall
from gateway_service.errors import InvalidRequest, StartupError

SPEAKING_CALL = replace(ANSWER, tool_calls=(WRITE,))


class Capabilities(Struct, frozen=True, kw_only=True):
    text_parts: bool = False
    """Content must be a list of parts."""
    string_arguments: bool = False
    system: bool = False
    late_system: bool = False
    """A system message in mid-conversation is shown, in place."""
    repeated_roles: bool = False
    tools: bool = False
    calls: bool = False
    parallel_calls: bool = False
    reasoning_beside_text: bool = False
    """A message may hold reasoning, text and a call at once."""
    bare_results: bool = False
    """A tool result is shown even where no call comes before it."""
    user_after_result: bool = False
    result_ids: bool = False
    """The model can tell which call a result is for, wherever the result stands."""
    between_turns: str = ""
    """What is written from the end of a reply's text to the start of a user's."""
    call_example: str = ""

    def spell(self, message: Message) -> dict[str, Any]:
        """The message as the template reads it."""
        content = [{"type": "text", "text": message.text}] if self.text_parts else message.text
        fields: dict[str, Any] = {"role": message.role, "content": content}
        if message.reasoning:
            fields["reasoning_content"] = fields["thinking"] = message.reasoning
        if message.tool_calls:
            fields["tool_calls"] = [self._spell_call(call) for call in message.tool_calls]
        if message.tool_call_id:
            fields["tool_call_id"] = message.tool_call_id
        if message.name:
            fields["name"] = message.name
        return fields

    def _spell_call(self, call: ToolCall) -> dict[str, Any]:
        arguments = call.arguments if self.string_arguments else msgspec.json.decode(call.arguments)
        return {"id": call.id, "type": "function", "function": {"name": call.name, "arguments": arguments}}


class Trial:
    """Renders messages just as they are, to see what comes out."""

    def __init__(self, template: Template, capabilities: Capabilities) -> None:
        self.template = template
        self.capabilities = capabilities

    def render(self, *messages: Message, prompt: bool = True) -> str:
        spelled = [self.capabilities.spell(message) for message in messages]
        try:
            return self.template.render(spelled, probes.TOOLS.schemas, {}, prompt=prompt)
        except InvalidRequest:
            return ""

    def shows(self, *messages: Message) -> bool:
        """Whether each message is in the render, in order."""
        text, at = self.render(*messages), 0
        return all((at := text.find(part, at)) >= 0 for message in messages for part in _signs(message))

    def after_sentinel(self, *messages: Message, prompt: bool = True) -> str:
        return self.render(*messages, prompt=prompt).partition(SENTINEL)[2]


def probe_capabilities(template: Template) -> Capabilities:
    trial = _spelling(template)
    shows, called = trial.shows, probes.calling(WRITE)
    calls = shows(QUESTION, called, WRITTEN)
    opening = [SYSTEM] if shows(SYSTEM, QUESTION) else []
    late = [[REMINDER], [ANSWER, REMINDER, FOLLOW_UP], *([[called, WRITTEN, REMINDER]] if calls else [])]
    marked = Message("assistant", SENTINEL)
    return replace(
        trial.capabilities,
        system=bool(opening),
        late_system=all(shows(*start, QUESTION, *messages) for start in (opening, []) for messages in late),
        repeated_roles=shows(QUESTION, FOLLOW_UP),
        tools=calls and "read_note" in trial.render(*opening, QUESTION),
        calls=calls,
        parallel_calls=not calls or shows(QUESTION, *probes.CONTINUATIONS["parallel results"]),
        reasoning_beside_text=bool(trial.render(QUESTION, replace(SPEAKING_CALL, reasoning="Why."), WRITTEN)),
        bare_results=shows(QUESTION, ANSWER, WRITTEN),
        user_after_result=shows(QUESTION, called if calls else ANSWER, WRITTEN, FOLLOW_UP),
        result_ids=calls and pairs_by_id(trial.render),
        between_turns=trial.after_sentinel(QUESTION, marked, FOLLOW_UP).partition(FOLLOW_UP.text)[0],
        call_example=_call_example(trial) if calls else "",
    )


def _spelling(template: Template) -> Trial:
    trials = [Trial(template, Capabilities(text_parts=parts)) for parts in (False, True)]
    trial = next((trial for trial in trials if trial.shows(QUESTION)), None)
    if trial is None:
        try:
            template.render([Capabilities().spell(QUESTION)], (), {})
        except InvalidRequest as error:
            raise StartupError(f"Even one user message fails. {error}") from None
        raise StartupError("The chat template does not show a user's message. Pass a Jinja file that does.")
    strings = Trial(template, replace(trial.capabilities, string_arguments=True))
    episode = QUESTION, probes.calling(WRITE), WRITTEN
    if not trial.shows(*episode) and strings.shows(*episode):
        return strings
    return trial


def _call_example(trial: Trial) -> str:
    example = probes.call("tool_name", {"argument_name": "value"})
    with_call = trial.after_sentinel(
        QUESTION, Message("assistant", SENTINEL, tool_calls=(example,)), prompt=False
    )
    return with_call.removesuffix(
        trial.after_sentinel(QUESTION, Message("assistant", SENTINEL), prompt=False)
    ).strip()


def _signs(message: Message) -> Sequence[str]:
    return [call.name for call in message.tool_calls] or [message.text]
