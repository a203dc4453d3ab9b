"""A search that idles to the end of its loop is cut short, and the text stays the same."""

import random
from itertools import count

import pytest
from jinja2.sandbox import SandboxedEnvironment

from gateway_service.codec.template.jinja import Sandbox
from gateway_service.core.checkpoints import run_checked
from tests.codec.stock import source

SEARCHES = [
    "{% if not s.found %}{{ i }}{% set s.found = i == 2 %}{% endif %}",
    "{% if s.found %}{% elif i == 2 %}{% set s.found = true %}{% else %}{{ i }}{% endif %}",
]
NOT_IDLE = [
    "{% if not s.found %}{% set s.found = i == 2 %}{% else %}{{ i }}{% endif %}",
    "{% if not s.found %}{% set s.found = i == 2 %}{% elif i == 7 %}{{ i }}{% endif %}",
    "{% if not s.found %}{% set s.found = i == 2 %}{% endif %}{{ i }}",
    "{% if s.found or i == 2 %}{% else %}{{ i }}{% endif %}",
    "{% if loop.last %}{{ i }}{% endif %}",
    "{% if i.real %}{{ i }}{% endif %}",
    "{% if s.found %}{{ i }}{% endif %}{% else %}none",
]


def rendered(template, **variables):
    """The text, and how many rounds its loops and macros took."""
    rounds = count()
    return run_checked(lambda: template.render(variables), rounds.__next__), next(rounds)


@pytest.mark.parametrize("body", SEARCHES + NOT_IDLE)
def test_only_a_loop_that_has_nothing_left_to_do_ends_early(body):
    text = "{% set s = namespace(found=false) %}{% for i in range(9) %}" + body + "{% endfor %}"
    expected = SandboxedEnvironment().from_string(text).render()
    assert rendered(Sandbox().load(text)[0]) == (expected, 4 if body in SEARCHES else 9)


def test_a_loop_that_is_kept_for_later_runs_to_its_end():
    text = (
        "{% set s = namespace() %}{% for i in range(9) %}"
        "{% if not s.kept %}{% set s.kept = loop %}{% endif %}{% endfor %}{{ s.kept.index }}"
    )
    assert Sandbox().load(text)[0].render() == SandboxedEnvironment().from_string(text).render()


def history(choose, length):
    messages = []
    while len(messages) < length:
        calls = [
            {"id": f"c{at}", "function": {"name": f"f{at}", "arguments": {"at": at}}}
            for at in range(choose.choice([0, 0, 1, 3]))
        ]
        role = "assistant" if calls else choose.choice(["user", "assistant"])
        messages.append({"role": role, "content": choose.choice(["", "Text."]), "tool_calls": calls})
        messages += [{"role": "tool", "tool_call_id": call["id"], "content": "Done."} for call in calls]
    return messages


@pytest.mark.parametrize("name", ["gemma4", "gemma4_v10"])
def test_gemma_4_gives_the_same_text_in_linear_time(name):
    plain, ours, choose = (
        Sandbox().from_string(source(name)),
        Sandbox().load(source(name))[0],
        random.Random(0),
    )
    for _ in range(20):
        messages = history(choose, 12)
        assert rendered(ours, messages=messages)[0] == plain.render(messages=messages)
    (_, few), (_, many) = (rendered(ours, messages=messages * times) for times in (2, 20))
    assert many < 11 * few
