"""The markers that a template puts around a reply's reasoning and text."""

import re
from typing import Any

from msgspec.structs import replace

from gateway_service.codec.replies.families import THINKING
from gateway_service.codec.replies.formats import Frame, Thinking
from gateway_service.codec.replies.patterns import shared_units, units
from gateway_service.codec.replies.style import ASKED, Style
from gateway_service.codec.template import probes
from gateway_service.codec.template.capabilities import Trial
from gateway_service.codec.template.rendering import Renderer
from gateway_service.core.conversation import Message

WHY, TEXT = probes.THOUGHT.reasoning, probes.THOUGHT.text
REASONED_CALL = replace(probes.calling(probes.WRITE), reasoning=WHY)
THINKING_ON = {"enable_thinking": True, "thinking": True}
_CLOSING_TAG = re.compile(r"[^\w\s]{1,2}/[\w:]+[^\w\s]{1,2}")


def find_thinking(renderer: Renderer, plain: Style) -> Thinking | None:
    """Known markers count even where a template only strips them from earlier replies."""
    source = renderer.template.source
    for known in THINKING.values():
        if known.open in source or known.close in source:
            return known
    return (
        _own_markers(renderer, plain, {}) or _own_markers(renderer, plain, THINKING_ON) or _stripped(renderer)
    )


def _stripped(renderer: Renderer) -> Thinking | None:
    """A template may never write reasoning, and yet cut it from an earlier reply at a closing tag."""
    trial = Trial(renderer.template, renderer.capabilities)
    for close in filter(_CLOSING_TAG.fullmatch, map(str.strip, renderer.template.words)):
        thinking = Thinking("own_markers", close.replace("/", "", 1), close)
        reply = Message("assistant", f"{thinking.open}\n{WHY}\n{close}\n{TEXT}")
        text = trial.render(probes.QUESTION, reply, probes.FOLLOW_UP)
        if TEXT in text and WHY not in text:
            return thinking
    return None


def _own_markers(renderer: Renderer, plain: Style, kwargs: dict[str, Any]) -> Thinking | None:
    asked = replace(ASKED, template_kwargs=kwargs)
    spoken, called = (plain.probe(reply, asked).partition(WHY) for reply in (probes.THOUGHT, REASONED_CALL))
    before_text = spoken[2].partition(TEXT)[0]
    if spoken[1] and called[1]:
        close = shared_units(before_text, called[2]).strip() or before_text.strip()
    elif spoken[1]:
        close = before_text.strip()
    else:
        close = next(iter(units(called[2].lstrip())), "")
    if not close:
        return None
    reply, before = (probes.THOUGHT, spoken[0]) if spoken[1] else (REASONED_CALL, called[0])
    if not before.strip():
        # The prompt has opened it.
        whole = renderer.render(replace(asked, messages=[*asked.messages, reply]), prompt=False).text
        before = units(whole.rpartition(WHY)[0][-200:].rstrip() or " ")[-1]
    return Thinking("own_markers", before.strip(), close) if before.strip() else None


def find_frame(style: Style, closers: str) -> Frame:
    """`style` knows the reasoning's markers."""
    lead = style.past_reasoning(style.probe(probes.ANSWER).partition(TEXT)[0]).lstrip()
    if not lead or TEXT not in style.probe(probes.ANSWER):
        return Frame(style.format.thinking)
    # A word needs the space after it, or it would be taken from the start of any text.
    opening = lead if lead.rstrip()[-1].isalnum() else lead.rstrip()
    return Frame(style.format.thinking, opening, closers.strip())
