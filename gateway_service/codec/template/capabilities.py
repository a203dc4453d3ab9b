"""What a chat template accepts, found by trying it."""

from collections.abc import Sequence
from itertools import product
from typing import Any

import msgspec
from msgspec import Struct
from msgspec.structs import replace

from gateway_service.codec.template import probes
from gateway_service.codec.template.ids import IdRule, Ids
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
LONGEST_DEMANDED_ID = 40
PLAIN_ID_LENGTH = 9


class Capabilities(Struct, frozen=True, kw_only=True):
    text_parts: bool = False
    """Content must be a list of parts."""
    string_arguments: bool = False
    null_content: bool = False
    """Calls are shown only where the content beside them is null."""
    ids: IdRule | None = None
    system: bool = False
    late_system: bool = False
    """A system message in mid-conversation is shown, in place."""
    repeated_roles: bool = False
    tools: bool = False
    tools_need_system: bool = False
    system_hides_tools: bool = False
    calls: bool = False
    parallel_calls: bool = False
    text_hides_calls: bool = False
    reasoning_beside_text: bool = False
    """A message may hold reasoning, text and a call at once."""
    bare_results: bool = False
    """A tool result is shown even where no call comes before it."""
    user_after_result: bool = False
    result_ids: bool = False
    """The model can tell which call a result is for, wherever the result stands."""
    ids_in_results_only: bool = False
    """A result shows its id, while a call shows one that the template makes up."""
    ids_in_calls: bool = False
    between_turns: str = ""
    """What is written from the end of a reply's text to the start of a user's."""
    call_example: str = ""

    def shows_tools(self, *, with_system: bool) -> bool:
        return self.tools and not (self.system_hides_tools if with_system else self.tools_need_system)

    def pairs_results(self, calls: Sequence[ToolCall], *, as_sampled: bool) -> bool:
        """Whether ids tell the model which of these calls a result is for."""
        needs_own_ids = self.ids_in_results_only or (as_sampled and self.ids_in_calls)
        if needs_own_ids and not all(call.own_id for call in calls):
            return False
        return self.result_ids and len({call.own_id or call.id for call in calls}) == len(calls)

    def spell(self, message: Message) -> dict[str, Any]:
        """The message as the template reads it."""
        content = [{"type": "text", "text": message.text}] if self.text_parts else message.text
        fields: dict[str, Any] = {"role": message.role, "content": content}
        if self.null_content and message.tool_calls and not message.text:
            fields["content"] = None
        if message.reasoning:
            fields["reasoning_content"] = fields["reasoning"] = fields["thinking"] = message.reasoning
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
        ids = Ids(self.capabilities.ids)
        spelled = [self.capabilities.spell(ids.shown(message)) for message in messages]
        try:
            return self.template.render(spelled, probes.TOOLS.schemas, {}, prompt=prompt)
        except InvalidRequest:
            return ""

    def shows(self, *messages: Message) -> bool:
        """Whether each message is in the render, in order."""
        text, at = self.render(*messages), 0
        return all((at := text.find(part, at)) >= 0 for message in messages for part in _signs(message))

    def shows_tools(self, *opening: Message) -> bool:
        return "read_note" in self.render(*opening, QUESTION)

    def but(self, **changes: Any) -> "Trial":
        return Trial(self.template, replace(self.capabilities, **changes))

    def after_sentinel(self, *messages: Message, prompt: bool = True) -> str:
        return self.render(*messages, prompt=prompt).partition(SENTINEL)[2]


def probe_capabilities(template: Template) -> Capabilities:
    trial = _call_spelling(_text_spelling(template))
    shows, called = trial.shows, probes.calling(WRITE)
    calls = shows(QUESTION, called, WRITTEN)
    opening = [SYSTEM] if shows(SYSTEM, QUESTION) else []
    late = [[REMINDER], [ANSWER, REMINDER, FOLLOW_UP], *([[called, WRITTEN, REMINDER]] if calls else [])]
    answered = trial.render(QUESTION, called, WRITTEN)
    spoken = trial.render(QUESTION, SPEAKING_CALL, WRITTEN)
    marked = Message("assistant", SENTINEL)
    tools_alone, tools_with_system = trial.shows_tools(), trial.shows_tools(*opening)
    return replace(
        trial.capabilities,
        system=bool(opening),
        late_system=all(shows(*start, QUESTION, *messages) for start in (opening, []) for messages in late),
        repeated_roles=shows(QUESTION, FOLLOW_UP),
        tools=tools_alone or tools_with_system,
        tools_need_system=tools_with_system and not tools_alone,
        system_hides_tools=tools_alone and not tools_with_system,
        calls=calls,
        parallel_calls=not calls or shows(QUESTION, *probes.CONTINUATIONS["parallel results"]),
        text_hides_calls=calls and bool(spoken) and "milk" not in spoken,
        reasoning_beside_text=bool(trial.render(QUESTION, replace(SPEAKING_CALL, reasoning="Why."), WRITTEN)),
        bare_results=shows(QUESTION, ANSWER, WRITTEN),
        user_after_result=shows(QUESTION, called if calls else ANSWER, WRITTEN, FOLLOW_UP),
        result_ids=calls and pairs_by_id(trial.render),
        ids_in_results_only=calls
        and answered.rfind("milk") < answered.find(WRITE.id) == answered.rfind(WRITE.id),
        ids_in_calls=calls and _shows_id(trial),
        between_turns=trial.after_sentinel(QUESTION, marked, FOLLOW_UP).partition(FOLLOW_UP.text)[0],
        call_example=_call_example(trial) if calls else "",
    )


def _text_spelling(template: Template) -> Trial:
    trials = [Trial(template, Capabilities(text_parts=parts)) for parts in (False, True)]
    trial = next((trial for trial in trials if trial.shows(QUESTION)), None)
    if trial is None:
        try:
            for tools in (), probes.TOOLS.schemas:
                template.render([Capabilities().spell(QUESTION)], tools, {})
        except InvalidRequest as error:
            raise StartupError(f"Even one user message fails. {error}") from None
        raise StartupError("The chat template does not show a user's message. Pass a Jinja file that does.")
    return trial


def _call_spelling(plain: Trial) -> Trial:
    """The first spelling in which a call and its result are shown, if there is any."""
    nulls = (False, True) if plain.shows_tools() or plain.shows_tools(SYSTEM) else (False,)
    for null, named, strings in product(nulls, (False, True), (False, True)):
        trial = plain.but(null_content=null, string_arguments=strings, ids=IdRule(names_result=named))
        # Only a refusal can be for the sake of an id.
        if not trial.shows(*_episode(WRITE.id)) and trial.render(*_episode(WRITE.id)):
            continue
        lengths = range(1, LONGEST_DEMANDED_ID + 1)
        if shortest := next((size for size in lengths if trial.shows(*_episode("1" * size))), None):
            is_plain = not trial.shows(*_episode("_" * shortest))
            if is_plain:
                # The ids that stand in for others must be long enough to differ.
                shortest = max(shortest, PLAIN_ID_LENGTH)
            text = trial.render(*_episode("1" * shortest)).rpartition(QUESTION.text)[2]
            rule = IdRule(
                length=shortest if shortest > 1 else 0,
                is_exact=shortest > 1 and not trial.shows(*_episode("1" * (shortest + 1))),
                is_plain=is_plain,
                holds_name=WRITE.name not in text,
                names_result=named,
            )
            return trial.but(ids=None if rule == IdRule() else rule)
    return plain


def _episode(id: str) -> tuple[Message, ...]:
    return QUESTION, probes.calling(replace(WRITE, id=id)), replace(WRITTEN, tool_call_id=id)


def _shows_id(trial: Trial) -> bool:
    replies = (probes.calling(replace(WRITE, id=id)) for id in (WRITE.id, probes.READ.id))
    return len({trial.render(QUESTION, reply, prompt=False) for reply in replies}) > 1


def _call_example(trial: Trial) -> str:
    with_call = trial.after_sentinel(
        QUESTION, Message("assistant", SENTINEL, tool_calls=(probes.EXAMPLE,)), prompt=False
    )
    return with_call.removesuffix(
        trial.after_sentinel(QUESTION, Message("assistant", SENTINEL), prompt=False)
    ).strip()


def _signs(message: Message) -> Sequence[str]:
    return [call.parsed_arguments()["text"] for call in message.tool_calls] or [message.text]
