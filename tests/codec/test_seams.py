"""Where a sampled reply meets the next prompt."""

from threading import get_ident

import pytest

from gateway_service.codec import Codec
from tests.codec.stock import codec_for, named_tokens, real, stock
from tests.codec.talk import TOOLS, assistant, call, chat, go_on, parse, prompt, result, system, user

CALL = '<tool_call>\n{"name": "run", "arguments": {"cmd": "ls"}}\n</tool_call>'
NEXT = "\n<|im_start|>user\nMore<|im_end|>\n<|im_start|>assistant\n"
HARMONY_NEXT = "<|start|>user<|message|>More<|end|><|start|>assistant"


@pytest.mark.parametrize(
    ("name", "reply", "cut", "bridge"),
    [
        ("qwen3", "Hi<|im_end|>", False, NEXT),
        ("qwen3", "Hi the", True, f"<|im_end|>{NEXT}"),
        ("qwen3", "Hi<|endoftext|>", False, f"<|im_end|>{NEXT}"),
        ("qwen3", "<think>\nHm", True, f"\n</think>\n\n<|im_end|>{NEXT}"),
        ("qwen3", "<think>\nHm\n", True, f"</think>\n\n<|im_end|>{NEXT}"),
        ("qwen3", '<tool_call>\n{"name": "ru', True, f"<|im_end|>{NEXT}"),
        ("qwen3_5_think", "Hm", True, f"\n</think>\n\n<|im_end|>{NEXT}<think>\n"),
        ("qwen3_5_think", "Hm\n</think>\n\nSo", True, f"<|im_end|>{NEXT}<think>\n"),
        ("gptoss", "<|channel|>final<|message|>Hi<|return|>", False, HARMONY_NEXT),
        (
            "gptoss",
            "<|channel|>analysis<|message|>Hm",
            True,
            f"<|end|><|start|>assistant<|channel|>final<|message|><|end|>{HARMONY_NEXT}",
        ),
        ("gptoss", "<|channel|>analysis<|message|>Hm<|end|>", True, HARMONY_NEXT),
        ("gptoss", "<|channel|>final<|message|>", True, f"<|end|>{HARMONY_NEXT}"),
        ("gptoss", " to=functions.run<|channel|>commentary<|message|>{", True, f"<|end|>{HARMONY_NEXT}"),
        ("gptoss", " to=functions.run<|channel|>commentary<|message|>{<|call|>", False, HARMONY_NEXT),
        ("laguna", "Hi", True, "\n</assistant>\n<user>\nMore\n</user>\n<assistant>\n</think>"),
        ("phi3", "Hi<|endoftext|>", False, "<|end|>\n<|user|>\nMore<|end|>\n<|assistant|>\n"),
        ("glm4moe", "\nHi<|user|>", False, "\nMore<|assistant|>"),
        ("glm4moe", "\nHi", True, "<|user|>\nMore<|assistant|>"),
    ],
)
def test_what_the_model_left_open_is_closed(name, reply, cut, bridge):
    context = go_on(stock(name), reply, user("More"), cut=cut, tools=TOOLS)
    assert (context.ids, context.drops_last_id) == (stock(name).encode(bridge), False)


@pytest.mark.parametrize("name", ["gptoss", "muse_spark", "inkling"])
def test_a_cut_forks_inside_a_header_and_never_repeats_the_end_of_a_message(name):
    codec = stock(name)
    format = codec.style.format
    ids = codec.encode(
        codec.endings.before_stop(codec.style.written(chat(), assistant("Hi", reasoning="Hm")))
    )
    for size in range(1, len(ids) + 1):
        sampled, context = codec.decode(ids[:size]), go_on(codec, ids[:size], user("More"), cut=True)
        in_text = sampled.endswith(("Hm", "H", "Hi", *format.header_ends))
        # Muse's end of a message says that another follows.
        closed = sampled.endswith(format.message_end) and name != "muse_spark"
        assert (context is not None) == (in_text or closed), sampled
        if closed:
            assert not codec.decode(context.ids).startswith(format.message_end)


def test_a_call_and_its_result_on_qwens_own_vocabulary():
    codec = real("qwen3")
    context = go_on(codec, f"{CALL}<|im_end|>", result("ok"), tools=TOOLS)
    assert context.ids == [
        198,
        151644,
        872,
        198,
        151665,
        198,
        562,
        198,
        151666,
        151645,
        198,
        151644,
        77091,
        198,
    ]


def test_the_wrong_roles_opener_is_dropped():
    codec = stock("glm4moe")
    context = go_on(codec, "\nHi<|observation|>", user("More"))
    assert (codec.decode(context.ids), context.drops_last_id) == ("<|user|>\nMore<|assistant|>", True)


def test_no_new_message_opens_another_reply():
    assert stock("qwen3").decode(go_on(stock("qwen3"), "Hi<|im_end|>").ids) == "\n<|im_start|>assistant\n"


def test_a_reply_that_the_template_would_run_into_the_next_one_forks():
    assert go_on(stock("gemma"), "Hi<end_of_turn>", assistant("And"), user("More")) is None


def test_a_template_that_shows_only_the_last_message_forks_and_says_so():
    codec = codec_for("<|im_start|>{{ messages[-1].content }}<|im_end|>")
    assert go_on(codec, "Hi<|im_end|>", user("More")) is None
    assert any("forks at: user turn" in remark for remark in codec.remarks)


def test_a_template_that_numbers_its_turns_gets_the_real_history():
    codec = codec_for(
        "{% for m in messages %}<|im_start|>{{ loop.index }} {{ m.content }}<|im_end|>{% endfor %}"
    )
    conversation = chat(*[user("a"), assistant("b")] * 3, user("c"))
    context = codec.extend(
        conversation, 6, reply_prefix="", sampled=codec.encode("b<|im_end|>"), reply=assistant("b")
    )
    assert codec.decode(context.ids) == "<|im_start|>7 c<|im_end|>"


@pytest.mark.parametrize(
    ("switch", "said"),
    [
        ('"/no_think" in m.content', user("a /no_think")),
        ('m.role == "user" and m.content.endswith("HUSH")', user("a HUSH")),
        ('m.role == "system" and word in m.content', system("Be quick.")),
        ('m.role == "tool" and m.content == "done"', result("done")),
    ],
)
def test_a_switch_in_an_earlier_message_lasts(switch, said):
    codec = codec_for(
        '{% set word = "quick" %}{% set ns = namespace(think=true) %}{% for m in messages %}'
        f"{{% if {switch} %}}{{% set ns.think = false %}}{{% endif %}}"
        "<|im_start|>{{ m.role }} {{ m.content }}<|im_end|>{% endfor %}"
        "{% if add_generation_prompt %}<|im_start|>{{ 'slow' if ns.think else 'fast' }}{% endif %}"
    )
    conversation = chat(user("Go"), said, assistant("x"), user("b"), assistant("y"), user("c"))
    context = codec.extend(
        conversation, 5, reply_prefix="", sampled=codec.encode("y<|im_end|>"), reply=assistant("y")
    )
    assert codec.decode(context.ids) == "<|im_start|>user c<|im_end|><|im_start|>fast"


@pytest.mark.parametrize(("model", "on_the_loop"), [("smollm2", True), ("deepseekv3", False)])
async def test_a_long_history_is_not_rendered_on_the_event_loop(
    start_gateway, monkeypatch, model, on_the_loop
):
    threads, extend = [], Codec.extend
    async with start_gateway(model) as gateway:
        monkeypatch.setattr(Codec, "extend", lambda *a, **k: threads.append(get_ident()) or extend(*a, **k))
        session, messages = await gateway.session(), []
        for text in "word " * 8000, "More":
            gateway.say("Hi", end=named_tokens(model)[1][0])
            messages.append({"role": "user", "content": text})
            messages.append(await session.chat(messages))
        assert len(await session.rows()) == 1
    assert [thread == get_ident() for thread in threads] == [on_the_loop]


def test_results_are_named_after_the_sampled_calls_under_the_agents_own_ids():
    codec, reply = stock("gemma4_v5"), assistant("", call("run", "ours"))
    conversation = chat(
        user("Go"), assistant("", call("invalid", "theirs")), result("ok", "theirs"), tools=TOOLS
    )
    context = codec.extend(
        conversation, 2, reply_prefix="", sampled=codec.encode("<|tool_response>"), reply=reply
    )
    assert codec.decode(context.ids) == 'response:run{value:<|"|>ok<|"|>}<tool_response|>'


def test_a_refused_late_system_message_is_user_text_and_is_noted_once():
    codec = stock("qwen3_5_nothink")
    context = go_on(codec, "Hi<|im_end|>", system("Hurry"))
    assert codec.decode(context.ids).startswith("\n<|im_start|>user\nHurry<|im_end|>")
    assert context.notes == ("system_as_user",)
    later = chat(system("a"), system("b"), user("c"), system("d"), assistant("Hi"), user("e"))
    assert codec.extend(later, 5, reply_prefix="", sampled=[], reply=assistant("Hi")).notes == ()


def test_turn_50_renders_and_tokenizes_no_more_than_turn_2(monkeypatch):
    codec, sizes = stock("qwen3"), []
    encode, render = codec.tokenizer.encode, codec.renderer.template.render

    def rendering(*args, **kwargs):
        text = render(*args, **kwargs)
        sizes[-1].append(len(text))
        return text

    monkeypatch.setattr(codec.renderer.template, "render", rendering)
    monkeypatch.setattr(
        codec.tokenizer, "encode", lambda text, **k: sizes[-1].append(len(text)) or encode(text, **k)
    )
    messages, sampled = [system("Rules. " * 1000), user("Go")], encode(f"{CALL}<|im_end|>")
    for _ in range(50):
        sizes.append([])
        messages += [assistant("", call(cmd="ls")), result("line\n" * 500)]
        codec.extend(
            chat(*messages, tools=TOOLS),
            len(messages) - 1,
            reply_prefix="",
            sampled=sampled,
            reply=messages[-2],
        )
    _, tokenized = sizes[49]
    assert sizes[49] == sizes[1] and tokenized < 2700


class TestTemplateHistory:
    def turn(self, codec, reply_ids):
        return codec.start(chat()).ids + reply_ids

    def test_unusual_ids_for_the_same_text_are_kept(self):
        codec = stock("qwen2_5")
        turn = self.turn(codec, [*codec.encode("Hel"), *codec.encode("lo"), *codec.encode("<|im_end|>")])
        kept, context = codec.follow(chat(user("Go"), assistant("Hello"), user("More")), [turn])
        assert (kept, context.ids) == (1, codec.encode(NEXT))

    def test_dropped_reasoning_forks(self):
        codec, later = stock("qwen3"), chat(user("Go"), assistant("Hi", reasoning="Hm"), user("More"))
        turn = self.turn(codec, codec.encode("<think>\nHm\n</think>\n\nHi<|im_end|>"))
        assert codec.follow(later, [turn]) == (0, codec.start(later))

    def test_only_the_turns_that_match_are_kept(self):
        codec = stock("qwen2_5")
        turns = [self.turn(codec, codec.encode("Hi<|im_end|>")), codec.encode(f"{NEXT}Old<|im_end|>")]
        messages = user("Go"), assistant("Hi"), user("More"), assistant("New"), user("More")
        kept, context = codec.follow(chat(*messages), turns)
        assert (kept, turns[0] + context.ids) == (1, codec.start(chat(*messages)).ids)

    def test_a_turn_may_end_inside_a_fresh_token(self):
        codec, messages = stock("qwen2_5"), (user("Go"), assistant("Hello"), user("More"))
        turn = self.turn(codec, codec.encode("Hel"))
        kept, context = codec.follow(chat(*messages), [turn])
        assert (kept, codec.decode(turn + context.ids)) == (1, prompt(codec, *messages))

    def test_text_that_the_tokenizer_normalises_still_matches(self):
        codec, asked = real("qwen3"), user("cafe\u0301")
        turn = codec.start(chat(asked)).ids + codec.encode("Hi<|im_end|>")
        assert codec.follow(chat(asked, assistant("Hi"), user("More")), [turn])[0] == 1


def test_an_id_above_the_vocabulary_has_no_text():
    codec = stock("qwen3")
    ids = [*codec.encode("a"), 10**6, *codec.encode("b<|im_end|>")]
    assert parse(codec, ids)[0].content == "ab"
    assert go_on(codec, ids, user("More")).ids == codec.encode(NEXT)
