"""Sampled ids to reasoning, text and calls."""

import json
import random
import sys

import pytest

from gateway_service.core.conversation import Tools
from gateway_service.errors import InvalidRequest, StartupError
from tests.codec.stock import codec_for, source, stock
from tests.codec.talk import STRING, TOOLS, assistant, call, chat, go_on, meaning, parse, tool, user

ONE_OF_EACH = [
    *("qwen3", "qwen3_5_think", "glm4moe", "llama3_1", "deepseekv3", "deepseekv3_v5", "deepseekv4_1_flash"),
    *(
        "mistral_large_4",
        "gemma4_v5",
        "olmo3_instruct",
        "lfm2_2_5",
        "lfm2_2_5_v4",
        "gptoss",
        "muse_spark",
        "inkling",
    ),
]
RUN = [("run", {"cmd": "ls"})]
NULL, TEXT_OR_NUMBER = {"type": "null"}, {"type": ["string", "number"]}


def hermes(name="run", arguments='{"cmd": "ls"}'):
    return f'<tool_call>\n{{"name": "{name}", "arguments": {arguments}}}\n</tool_call>'


def xml(**texts):
    parameters = "".join(f"<parameter={key}>\n{text}\n</parameter>\n" for key, text in texts.items())
    return f"<tool_call>\n<function=run>\n{parameters}</function>\n</tool_call>"


def spelled_out(codec, text):
    return [token for char in text for token in codec.encode(char)]


@pytest.mark.parametrize(
    ("reply", "expected"),
    [
        ("  Hi \n<|im_end|>", ("", "  Hi \n", [])),
        ("<think>\nHm\n</think>\n\n    code\n", ("Hm", "    code\n", [])),
        ("<think>\nHm\n</think>\n\n", ("Hm", "", [])),
        ("Use <think> tags", ("", "Use <think> tags", [])),
        (f"Before\n{hermes()}\nafter", ("", "Before\n\nafter", RUN)),
        (f"<think>\n{hermes()}\n</think>\n\nNo", (hermes(), "No", [])),
        (hermes(arguments='{"cmd": "</tool_call>"}'), ("", "", [("run", {"cmd": "</tool_call>"})])),
        (f"{hermes()}\n<tool_call>\n{{oops", ("", "\n<tool_call>\n{oops", RUN)),
        ("a<|im_start|>b<|endoftext|>", ("", "ab", [])),
    ],
)
def test_a_reply_is_taken_apart(reply, expected):
    assert meaning(parse(stock("qwen3"), reply)[0]) == expected


@pytest.mark.parametrize(
    "arguments",
    [
        '{"cmd": ls}',
        "[1]",
        '{"a": NaN}',
        '{"a": 1e999}',
        '{"a": "\\ud83d"}',
        '{"a":' * 100 + "1" + "}" * 100,
        "[" * 5000,
    ],
    ids=range(7),
)
def test_a_malformed_call_is_raw_text(arguments):
    reply = f"Look:\n{hermes(arguments=arguments)}\n"
    message, parser = parse(stock("qwen3"), reply)
    assert meaning(message) == ("", reply, []) and parser.malformed


def test_a_model_without_reasoning_keeps_think_tags_as_text():
    assert parse(stock("qwen2_5"), "<think>a</think>b")[0].content == "<think>a</think>b"


def test_call_ids_are_unique():
    replies = [parse(stock("qwen3"), hermes() * 2)[0] for _ in range(2)]
    assert len({one.id for reply in replies for one in reply.tool_calls}) == 4


def test_the_schema_decides_the_type_of_an_unquoted_argument():
    cases = {
        "code": (STRING, "007", "007"),
        "word": (STRING, "null", "null"),
        "optional": ({"anyOf": [{"type": "integer"}, {"type": "null"}]}, "30", 30),
        "absent": ({"type": ["integer", "null"]}, "None", None),
        "flag": ({"type": "boolean"}, "True", True),
        "either": ({"type": ["string", "null"]}, "12", "12"),
        "choice": ({"enum": ["1", "2"]}, "1", "1"),
        "linked": ({"$ref": "#/properties/code"}, "5", "5"),
        "circular": ({"$ref": "#/properties/circular"}, "5", 5),
        "items": ({"type": "array"}, "['a', None]", ["a", None]),
        "misfit": ({"type": "integer"}, "3 or 4", "3 or 4"),
        "listed": ({"anyOf": [{"type": "string", "enum": ["none", "auto"]}, NULL]}, "none", "none"),
        "listed_null": ({"enum": ["null", None]}, "null", "null"),
        "unlisted": ({"anyOf": [{"const": "auto"}, NULL]}, "none", None),
        "none": ({"type": ["string", "null"]}, "none", "none"),
        "nothing": ({"type": "string", "nullable": True}, "None", None),
        "version": (TEXT_OR_NUMBER, "3.10", "3.10"),
        "hash": (TEXT_OR_NUMBER, "12e3", "12e3"),
        "number": (TEXT_OR_NUMBER, "3.1", 3.1),
        "untyped": ({}, "3.10", "3.10"),
        "price": ({"anyOf": [{"enum": ["auto"]}, {"type": "number"}]}, "3.10", 3.1),
        "nan": (TEXT_OR_NUMBER, "NaN", "NaN"),
        "huge": ({"type": "number"}, "1e999", "1e999"),
        "nested": ({"type": ["string", "array"]}, "[-Infinity]", "[-Infinity]"),
        "edit": (STRING, "\n  a </parameter> b \n", "\n  a </parameter> b \n"),
    }
    tools = Tools([tool("run", **{key: schema for key, (schema, _, _) in cases.items()})])
    message, _ = parse(
        stock("qwen3_coder"), xml(**{key: case[1] for key, case in cases.items()}), chat(tools=tools)
    )
    assert message.tool_calls[0].arguments == json.dumps({key: case[2] for key, case in cases.items()})


@pytest.mark.parametrize(
    "header",
    [
        " to=functions.run<|channel|>commentary json",
        "<|channel|>commentary to=functions.run <|constrain|>json",
    ],
)
def test_harmony_names_its_tool_on_either_side_of_the_channel(header):
    reply = f"<|channel|>commentary<|message|>On it<|end|><|start|>assistant{header}"
    reply += '<|message|>{"cmd":"ls"}<|call|>'
    assert meaning(parse(stock("gptoss"), reply)[0]) == ("", "On it", RUN)


@pytest.mark.parametrize("sizes", [None, lambda: 1])
def test_two_messages_of_one_kind_are_set_apart(sizes):
    messages = [("analysis", "Hm."), ("commentary", "First. "), ("analysis", "So."), ("final", "\nSecond.")]
    reply = "<|end|><|start|>assistant".join(f"<|channel|>{kind}<|message|>{text}" for kind, text in messages)
    assert meaning(parse(stock("gptoss"), reply, sizes=sizes)[0]) == ("Hm.\n\nSo.", "First.\n\nSecond.", [])


def test_a_model_may_open_its_own_turn():
    reply = "<|turn>model\n<|channel>thought\nHm\n<channel|>Hi<turn|>"
    assert meaning(parse(stock("diffusion_gemma"), reply)[0]) == ("Hm", "Hi", [])


def test_a_json_answer_is_not_a_llama_call():
    assert meaning(parse(stock("llama3_1"), '{"name": "Ada"}<|eot_id|>')[0]) == ("", '{"name": "Ada"}', [])


def test_a_special_token_spelled_letter_by_letter_is_text():
    codec = stock("gemma4_v5")
    text = '<|"|>}<tool_call|><turn|>'
    ids = (
        codec.encode('<|tool_call>call:run{cmd:<|"|>')
        + spelled_out(codec, text)
        + codec.encode('<|"|>}<tool_call|>')
    )
    assert meaning(parse(codec, ids)[0]) == ("", "", [("run", {"cmd": text})])


def test_text_and_reasoning_come_as_they_are_sampled():
    codec = stock("glm4_7")
    parser = codec.parser(chat(tools=TOOLS), codec.start(chat(tools=TOOLS)))
    pieces = [parser.feed(codec.encode(text)) for text in ("One", " two", "</think>", "Three")]
    assert [[(one.field, one.text) for one in piece] for piece in pieces] == [
        [("reasoning", "One")],
        [("reasoning", " two")],
        [],
        [("content", "Three")],
    ]


@pytest.mark.parametrize("name", ONE_OF_EACH)
def test_a_reply_cut_anywhere_has_no_half_call_and_no_half_character(name):
    codec, asked = stock(name), chat(tools=TOOLS)
    reply = assistant("", call(cmd="né 世界"), reasoning="Hm 世界")
    ids = codec.encode(codec.endings.before_stop(codec.style.written(asked, reply)))
    for size in range(len(ids) + 1):
        message, _ = parse(codec, ids[:size], cut=True)
        assert "\ufffd" not in message.content + message.reasoning
        assert reply.reasoning.startswith(message.reasoning)
        whole = not codec.decode(ids[size:]).strip()
        assert meaning(message)[2] == (meaning(reply)[2] if whole else [])


@pytest.mark.parametrize("name", ONE_OF_EACH)
def test_a_damaged_reply_reads_the_same_however_it_is_cut(name):
    codec, rng, asked = stock(name), random.Random(name), chat(tools=TOOLS)
    replies = assistant("Né 世界 ", reasoning="Hm"), assistant("", call(cmd="a b"), reasoning="So")
    ids = [token for reply in replies for token in codec.encode(codec.style.written(asked, reply))]
    noise = codec.encode(" \n<t \n\n{ 👩 =")
    for _ in range(150):
        sampled = []
        for _ in range(rng.randint(1, 4)):
            start = rng.choice([0, rng.randrange(len(ids))])
            sampled += ids[start : start + rng.randint(1, 50)] + rng.sample(noise, rng.randint(0, 2))
        options = {"cut": rng.random() < 0.5, "stop": rng.choice([(), (), ("a b", "\n\n", " ")])}
        options["conversation"] = rng.choice([asked, asked, chat()])
        whole, parser = parse(codec, sampled, **options)
        (whole.content + whole.reasoning).encode()
        for sizes in lambda: 1, lambda: rng.randint(1, 5):
            message, streamed = parse(codec, sampled, sizes=sizes, **options)
            assert (meaning(message), streamed.stop_string) == (meaning(whole), parser.stop_string)


@pytest.mark.parametrize("sizes", [None, lambda: 1])
def test_text_ends_before_a_stop_string_that_spans_tokens(sizes):
    message, parser = parse(stock("qwen3"), "one two three", stop=["never", "e tw"], sizes=sizes)
    assert (message.content, parser.stop_string) == ("on", "e tw")


@pytest.mark.parametrize("sizes", [None, lambda: 1])
@pytest.mark.parametrize(
    ("name", "reply", "stop", "expected", "found"),
    [
        ("qwen3", "<think>\nA Seen: b\n</think>\n\nC Seen: d", "Seen:", ("A Seen: b", "C "), True),
        ("qwen3", "<think>\nA Seen:", "Seen:", ("A Seen:", ""), False),
        ("qwen3", "<think>\nA\n\nb\n</think>\n\nC\n\nd", "\n\n", ("A\n\nb", "C"), True),
        ("qwen3", "<think>\nA\n</think>\n\n", "\n", ("A", ""), False),
        ("qwen3", "<think>\nA\n</think>\n\nSeen: d", "\nSeen:", ("A", ""), True),
        ("qwen3", "<think>A</think>B", "think", ("A", "B"), False),
        ("qwen2_5", "\nA", "\n", ("", ""), True),
        (
            "gptoss",
            "<|channel|>commentary<|message|>A<|end|><|start|>assistant<|channel|>analysis<|message|>final"
            "<|end|><|start|>assistant<|channel|>final<|message|>B final",
            "final",
            ("final", "A\n\nB "),
            True,
        ),
    ],
)
def test_a_stop_string_ends_the_answer_only(name, reply, stop, expected, found, sizes):
    message, parser = parse(stock(name), reply, stop=[stop], sizes=sizes)
    assert ((message.reasoning, message.content), parser.stop_string) == (expected, stop if found else None)


def test_a_stop_string_means_nothing_in_reasoning_that_the_prompt_opened():
    codec = stock("qwen3_5_think")
    parser = codec.parser(chat(), codec.start(chat()), ["Seen:"])
    found = []
    for text in "A Seen:", " b</think>", "C Seen:":
        parser.feed(codec.encode(text))
        found.append(parser.stop_string)
    assert found == [None, None, "Seen:"]


@pytest.mark.parametrize("sizes", [None, lambda: 1])
@pytest.mark.parametrize(
    ("thought", "cut", "reasoning", "calls"),
    [
        (f"Hm\n{hermes()}", False, "Hm", RUN),
        (f"Hm\n{hermes()}\n{hermes()}\n", False, "Hm", RUN * 2),
        (f"{hermes('edit')} No.\n{hermes()}", False, f"{hermes('edit')} No.", RUN),
        (f"Use <tool_call> now.\n{hermes()}", False, "Use <tool_call> now.", RUN),
        (f"Hm\n{hermes()}", True, f"Hm\n{hermes()}", []),
        (f"Hm\n{hermes()} or not", False, f"Hm\n{hermes()} or not", []),
        (f"Hm\n{hermes()[:-3]}", False, f"Hm\n{hermes()[:-3]}", []),
    ],
)
def test_reasoning_that_never_closes_may_end_on_calls(thought, cut, reasoning, calls, sizes):
    reply = f"<think>\n{thought}" + ("" if cut else "<|im_end|>")
    assert meaning(parse(stock("qwen3"), reply, cut=cut, sizes=sizes)[0]) == (reasoning, "", calls)


def test_the_start_of_a_stop_string_is_given_back():
    message, parser = parse(stock("qwen3"), "one t", stop=["e tw"], sizes=lambda: 1)
    assert (message.content, parser.stop_string) == ("one t", None)


@pytest.mark.parametrize(
    ("options", "expected"),
    [
        ({}, ("", f"{hermes()}\n{hermes('edit')}", [])),
        ({"tools": TOOLS, "tool_choice": "none"}, ("", f"{hermes()}\n{hermes('edit')}", [])),
        ({"tools": TOOLS, "parallel_calls": False}, ("", f"\n{hermes('edit')}", RUN)),
        ({"tools": TOOLS, "tool_choice": "required", "forced_tool": "run"}, ("", f"\n{hermes('edit')}", RUN)),
    ],
)
def test_a_call_that_the_request_does_not_allow_is_raw_text(options, expected):
    assert meaning(parse(stock("qwen3"), f"{hermes()}\n{hermes('edit')}", chat(**options))[0]) == expected


class TestDictatedStart:
    @pytest.mark.parametrize(
        ("name", "prefill", "end", "sampled", "expected"),
        [
            ("qwen2_5", "It is ", "assistant\nIt is ", "so", ("", "so", [])),
            ("qwen2_5", "a <", "a <", " b", ("", " b", [])),
            ("qwen3_5_think", "It", "assistant\n<think>\n\n</think>\n\nIt", "\nis", ("", "\nis", [])),
            ("qwen3_5_think", "<think>\nI", "assistant\n<think>\nI", " see</think>Ok", (" see", "Ok", [])),
            ("llama3_1", "{", "\n\n{", '"name": 1}', ("", '"name": 1}', [])),
            ("qwen2_5", "<tool_call>\n{", "<tool_call>\n{", "oops", ("", "oops", [])),
            ("qwen2_5", hermes()[:14], hermes()[:14], hermes()[14:], ("", "", RUN)),
        ],
    )
    def test_a_prefill_is_context_and_is_not_given_back(self, name, prefill, end, sampled, expected):
        codec, asked = stock(name), chat(tools=TOOLS, prefill=prefill)
        context = codec.start(asked)
        assert codec.decode(context.ids).endswith(end)
        assert meaning(parse(codec, sampled, asked, context=context)[0]) == expected

    def test_a_schema_starts_where_the_text_does(self):
        context = stock("gptoss").start(chat(json_schema={"type": "object"}))
        assert stock("gptoss").decode(context.ids).endswith("assistant<|channel|>final<|message|>")
        assert (context.json_schema, context.notes) == ({"type": "object"}, ("sampled_under_grammar",))

    def test_a_schema_that_leaves_no_room_for_calls_is_noted(self):
        notes = stock("qwen3").start(chat(tools=TOOLS, json_schema={})).notes
        assert notes == ("tools_ruled_out_by_schema", "sampled_under_grammar")

    def test_forced_arguments_get_a_grammar_only_where_they_end_the_reply(self):
        asked = chat(tools=TOOLS, tool_choice="required", forced_tool="run")
        assert stock("mistral_large_4").start(asked).json_schema == TOOLS.by_name["run"]["parameters"]
        assert stock("mistral_large_4").start(asked).notes == ("sampled_under_grammar",)
        assert (stock("qwen3").start(asked).json_schema, stock("qwen3").start(asked).notes) == (None, ())

    def test_a_forced_call_is_continued(self):
        options = {"tools": TOOLS, "tool_choice": "required", "forced_tool": "run"}
        context = go_on(stock("qwen2_5"), " {}}\n</tool_call><|im_end|>", user("More"), **options)
        assert stock("qwen2_5").decode(context.ids).startswith("\n<|im_start|>user\nMore")

    @pytest.mark.parametrize(
        ("options", "param"),
        [
            ({"tool_choice": "required"}, "tool_choice"),
            ({"tools": TOOLS, "tool_choice": "required", "forced_tool": "other"}, "tool_choice"),
            ({"tools": TOOLS, "tool_choice": "required", "prefill": "a"}, "tool_choice"),
            ({"json_schema": {}, "prefill": "a"}, "response_format"),
        ],
    )
    def test_what_cannot_be_honoured_is_refused_by_name(self, options, param):
        with pytest.raises(InvalidRequest) as refusal:
            stock("qwen3").start(chat(**options))
        assert refusal.value.param == param


class TestUnknownFormat:
    template = source("qwen3").replace("tool_call>", "act>").replace("think>", "ponder>")
    reply = hermes().replace("tool_call>", "act>")

    def test_tools_are_refused_and_reasoning_is_still_found(self):
        codec = codec_for(self.template.replace("tool_call.name", "tool_call.name | reverse"))
        assert meaning(parse(codec, "<ponder>\nHm\n</ponder>\n\nHi", chat())[0]) == ("Hm", "Hi", [])
        assert any("tools are refused" in remark for remark in codec.remarks)
        with pytest.raises(InvalidRequest, match="--reply-format"):
            codec.start(chat(tools=TOOLS))

    def test_a_response_template_without_transformers_says_what_to_install(self, monkeypatch):
        monkeypatch.setitem(sys.modules, "transformers.utils.chat_parsing", None)
        with pytest.raises(StartupError, match="pip install 'transformers"):
            codec_for(self.template, response_template={"fields": {}})

    def test_the_tokenizers_response_template_reads_it(self):
        calls = {"open": "<act>", "close": "</act>", "repeats": True, "content": "json"}
        fields = {
            "tool_calls": calls | {"transform": {"function": "{content}"}},
            "content": {"content": "text"},
        }
        declared = {"start_anchor": "<|im_start|>assistant\n", "fields": fields}
        codec = codec_for(self.template, response_template=declared)
        assert meaning(parse(codec, f"Hi\n{self.reply}")[0]) == ("", "Hi", RUN)
        assert meaning(parse(codec, self.reply[:-6], cut=True)[0]) == ("", self.reply[:-6], [])


def test_a_second_call_that_the_template_could_not_show_is_raw_text():
    one = '{"name": "run", "parameters": {"cmd": "ls"}}'
    assert meaning(parse(stock("llama3_1"), one * 2)[0]) == ("", one, RUN)
