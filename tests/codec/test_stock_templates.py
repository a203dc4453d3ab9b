"""Every stock template, against what `transformers` renders and `tokenizers` encodes."""

import json
import random
from datetime import UTC, datetime
from types import SimpleNamespace

import pytest
from transformers.utils import chat_template_utils

from gateway_service.core.conversation import Tools
from gateway_service.errors import InvalidRequest
from tests.codec import table
from tests.codec.capabilities import KWARGS, probed, saved
from tests.codec.stock import named_tokens, reference, source, stock
from tests.codec.talk import TOOLS, assistant, call, chat, meaning, parse, prompt, result, system, tool, user
from tools.support.models import STOCK

LAST_WORD = "zebra"
TEXTS = ["Plain.", "  two\n\nlines \n", 'a "quote" and \\ é 世界', "12  34", "<b>{x}</b>", "/think"]


@pytest.fixture(autouse=True)
def same_date(monkeypatch):
    monkeypatch.setattr(
        chat_template_utils, "datetime", SimpleNamespace(now=lambda: datetime.fromtimestamp(0, UTC))
    )


def rendered(name, messages, kwargs=None, *, tools=TOOLS, generation_prompt=True):
    capabilities = stock(name).renderer.capabilities

    def spelled(message):
        text = message.content
        fields = {
            "role": message.role,
            "content": [{"type": "text", "text": text}] if capabilities.text_parts else text,
        }
        calls = [
            {"id": one.id, "type": "function", "function": {"name": one.name, "arguments": arguments(one)}}
            for one in message.tool_calls
        ]
        extras = {
            "tool_calls": calls,
            "reasoning_content": message.reasoning,
            "tool_call_id": message.tool_call_id,
        }
        return fields | {key: value for key, value in extras.items() if value}

    def arguments(one):
        return one.arguments if capabilities.string_arguments else json.loads(one.arguments)

    (text,), _ = chat_template_utils.render_jinja_template(
        [list(map(spelled, messages))],
        tools=tools.schemas if capabilities.tools else None,
        chat_template=source(name),
        add_generation_prompt=generation_prompt,
        **named_tokens(name)[0] | (kwargs or {}),
    )
    return text


def encoded(text):
    return reference().encode(text, add_special_tokens=False).ids


def random_step(rng, capabilities, number, word):
    """A reply that ends in the word, and what follows it."""
    count = rng.choice([0, 1, 2] if capabilities.parallel_calls else [0, 1]) if capabilities.calls else 0
    calls = [call(id=f"call_{number}_{n}", cmd=word if n == count - 1 else "ls") for n in range(count)]
    reply = assistant("" if calls else f"It is {word}", *calls, reasoning=rng.choice(["", "Let me see."]))
    new = [result(rng.choice(TEXTS), one.id) for one in calls]
    if not calls and not capabilities.calls and capabilities.bare_results and rng.random() < 0.5:
        new.append(result(rng.choice(TEXTS)))
    if not new or rng.random() < 0.3:
        new.append(user(rng.choice(TEXTS)))
    if capabilities.late_system and rng.random() < 0.3:
        new.append(system(rng.choice(TEXTS)))
    return [reply, *new]


@pytest.mark.parametrize("name", STOCK)
def test_appended_ids_are_the_end_of_the_templates_own_render(name):
    codec, rng = stock(name), random.Random(name)
    capabilities = codec.renderer.capabilities
    stops = [reference().token_to_id(token) for token in named_tokens(name)[1]]
    for kwargs in KWARGS[: 3 if "thinking" in source(name) else 1]:
        options = {"template_kwargs": kwargs} | ({"tools": TOOLS} if capabilities.tools else {})
        history = [*([system("Be brief.")] if capabilities.system and rng.random() < 0.7 else []), user("Go")]
        assert codec.start(chat(*history, **options)).ids == encoded(rendered(name, history, kwargs))
        for number in range(5):
            step = random_step(rng, capabilities, number, f"{LAST_WORD}{'abcde'[number]}")
            if number == 4:
                step += random_step(rng, capabilities, 5, "written by the agent")
            text = rendered(name, history + step, kwargs)
            ids = encoded(text[text.rindex(f"{LAST_WORD}{'abcde'[number]}") :])
            if name == "gptoss" and not step[0].tool_calls:
                # The model ends on a token that the template writes for the last reply alone.
                ids[ids.index(reference().token_to_id("<|end|>"))] = stops[0]
            end = next(at for at, token in enumerate(ids) if token in stops) + 1
            conversation = chat(*history, *step, **options)
            context = codec.extend(
                conversation, len(history) + 1, reply_prefix="", sampled=ids[:end], reply=step[0]
            )
            assert codec.decode(context.ids) == codec.decode(ids[end:])
            assert (context.ids, context.drops_last_id, context.notes) == (ids[end:], False, ())
            history += step


HARD_TEXTS = [
    "\n  indented\n\ttab \"double\" 'single' \\n back\\slash é 👩‍💻 {a: [1]}, x=(2)  \n\n",
    "007",
    "null",
    "",
]


@pytest.mark.parametrize("name", STOCK)
def test_probing_finds_what_it_has_always_found(name):
    assert probed(name) == saved()[name]


def test_77_templates_write_tool_calls():
    assert (len(STOCK), sum(stock(name).renderer.capabilities.calls for name in STOCK)) == (108, 77)


@pytest.mark.parametrize("name", STOCK)
def test_a_templates_own_reply_is_read_back_however_it_is_cut(name):
    codec, rng = stock(name), random.Random(name)
    capabilities, asked = codec.renderer.capabilities, chat(tools=TOOLS)
    first = codec.start(asked)
    start = rendered(name, [user("Go")]).removesuffix(first.reply_prefix)
    calls = [call("edit", f"call_{n}", path="a.py", text=text) for n, text in enumerate(HARD_TEXTS)]
    replies = [assistant("Né 世界 👩‍💻 < 1\n\n  2", reasoning="First é.\n\nThen <b>.")]
    if capabilities.calls:
        replies += [assistant("", one, reasoning="Why.") for one in [*calls, call()]]
    if capabilities.calls and capabilities.parallel_calls:
        replies.append(assistant("On it.", *calls, reasoning="Why."))
    for reply in replies:
        whole = rendered(name, [user("Go"), reply], generation_prompt=False)
        assert whole.startswith(start)
        ids = encoded(whole[len(start) :])
        ids = ids[: next((at + 1 for at, token in enumerate(ids) if token in codec.stop_ids), None)]
        reasoning, content, made = meaning(reply)
        # Some templates show no reasoning, or no text beside calls.
        expected = reasoning * (reasoning in whole), content * (content in whole), made
        for sizes in None, lambda: 1, lambda: rng.randint(1, 6):
            assert meaning(parse(codec, ids, asked, sizes=sizes)[0]) == expected


@pytest.mark.parametrize("name", STOCK)
def test_no_message_of_a_harness_is_lost(name):
    messages = [
        *(system("alpha"), system("bravo"), user("charlie"), user("delta"), system("echo")),
        *(assistant("", call(cmd="foxtrot")), result("golf"), system("hotel"), user("india")),
        *(
            assistant("juliet"),
            result("kilo", "unknown"),
            assistant("lima"),
            assistant("mike"),
            user("november"),
        ),
    ]
    text = prompt(stock(name), *messages, tools=TOOLS)
    places = [text.rindex(message.content or "foxtrot") for message in messages]
    assert places == sorted(places)
    assert "edit" in text


@pytest.mark.parametrize("name", STOCK)
def test_a_forced_call_and_a_prefill_lead_into_what_the_template_writes(name):
    codec = stock(name)
    for options, reply in [
        ({"prefill": "It is"}, assistant("It is so")),
        ({"tool_choice": "required", "forced_tool": "edit"}, assistant("", call("edit", text="a"))),
        ({"tool_choice": "required"}, assistant("", call("edit", text="a"))),
    ]:
        asked = chat(tools=TOOLS, **options)
        if name.startswith(("inkling", "muse")) and options == {"tool_choice": "required"}:
            with pytest.raises(InvalidRequest, match="tool_choice"):
                codec.start(asked)
            continue
        context = codec.start(asked)
        whole = codec.renderer.render(chat(user("Go"), reply, tools=TOOLS), prompt=False).text
        begun = codec.decode(context.ids)
        assert whole.startswith(begun)
        rest = codec.endings.before_stop(whole[len(begun) :])
        expected = ("", " so", []) if "prefill" in options else meaning(reply)
        assert meaning(parse(codec, rest, asked, context=context)[0]) == expected


@pytest.mark.parametrize("name", STOCK)
def test_sparse_and_intricate_tool_schemas_are_taken(name):
    nested = {"type": "array", "items": {"type": "object", "properties": {"a": {"type": ["string", "null"]}}}}
    properties = {
        "x": {"anyOf": [{"type": "integer"}, {"type": "null"}]},
        "y": nested,
        "z": {},
        "e": {"enum": [1]},
    }
    text = prompt(stock(name), tools=Tools([tool("bare"), tool("deep", **properties)]))
    assert "bare" in text and "deep" in text


def test_check_passes_on_every_template_and_the_docs_list_what_it_finds():
    found = table.table()
    assert "FAIL" not in found
    assert table.TABLE.search(table.PAGE.read_text())[0] == found, "Run: python -m tests.codec.table"
