"""Reply formats that are learned from a template, or given in a file."""

import json
import random
import re

import pytest
from click.testing import CliRunner
from msgspec import to_builtins
from msgspec.structs import replace

from gateway_service.check.model import check_model
from gateway_service.cli import main
from gateway_service.codec import Codec
from gateway_service.codec.replies.format_file import read_format
from gateway_service.core.conversation import Tools
from gateway_service.errors import InvalidRequest, StartupError
from tests.codec.kinds import ARGUMENTS, KINDS, codec_of, each, kind, save_model, tagged, template
from tests.codec.stock import stock
from tests.codec.table import PAGE
from tests.codec.talk import (
    TOOLS,
    assistant,
    call,
    chat,
    go_on,
    meaning,
    parse,
    prompt,
    result,
    system,
    tool,
    user,
)

AWKWARD = ' if a < b:\n\tsay("it\'s", \\n) é 世界 {x: [1]}, y=(2)\n'
TWO = call("edit", "call_aaaa", path="007", text=AWKWARD), call("run", "call_bbbb", cmd="ls -l")
RUN = [("run", {"cmd": "ls"})]
NEXT = "<|over|><|turn|>assistant\n"


def failures(codec):
    return {found.name: found.detail for found in check_model(codec) if found.verdict == "FAIL"}


def written(codec, reply):
    return codec.endings.before_stop(codec.style.written(chat(tools=TOOLS), reply))


@pytest.mark.parametrize("name", KINDS)
def test_each_kind_is_derived_read_back_and_continued(name):
    codec, reply = kind(name), assistant("On it.", *TWO, reasoning="Why.")
    assert codec.reply_format == "derived+own_markers"
    assert codec.remarks == []
    text = written(codec, reply)
    for sizes in None, lambda: 1:
        assert meaning(parse(codec, text, sizes=sizes)[0]) == meaning(reply)
    read, _ = parse(codec, text)
    conversation = chat(user("Go"), read, *(result("A", one.id) for one in read.tool_calls), tools=TOOLS)
    context = codec.extend(conversation, 2, reply_prefix="", sampled=codec.encode("<|over|>"), reply=read)
    whole = codec.decode(codec.start(conversation).ids)
    assert whole.endswith(f"{text}<|over|>{codec.decode(context.ids)}")


@pytest.mark.parametrize(
    "name", ["json_list", "nine_character_ids", "ids_alone", "tagged_nested", "python_bare"]
)
def test_check_passes_on_a_derived_format(name):
    assert failures(kind(name)) == {}


@pytest.mark.parametrize("name", KINDS)
def test_a_forced_call_may_have_no_arguments(name):
    codec, asked = kind(name), chat(tools=TOOLS, tool_choice="required", forced_tool="edit")
    context = codec.start(asked)
    for arguments in {}, {"text": "a"}:
        text = written(codec, assistant("", call("edit", f"call_{1:024d}", **arguments)))
        assert text.startswith(context.reply_prefix)
        message, _ = parse(codec, text.removeprefix(context.reply_prefix), asked, context=context)
        assert meaning(message) == ("", "", [("edit", arguments)])


class TestDamagedReplies:
    """Each word of the first call starts with `one`, and each of the second with `two`."""

    PIECE = re.compile(r"</?[^<>\n]+>|\w+|\s+|.")

    def damaged(self, text, rng):
        pieces = self.PIECE.findall(text)
        for at in range(len(pieces)):
            yield "".join(pieces[:at])
            yield "".join(pieces[:at] + pieces[at + 1 :])
            yield "".join(pieces[: at + 1] + pieces[at:])
        for _ in range(30):
            at, size = rng.randrange(len(pieces)), rng.randint(2, 3)
            yield "".join(pieces[:at] + pieces[at + size :])
            yield "".join(pieces[: at + size] + pieces[at:])

    @pytest.mark.parametrize(
        "name",
        [
            *("json", "json_list", "marked", "tagged", "tagged_with_types", "tagged_nested", "own_quote"),
            *("python", "python_unescaped", "python_quoted", "python_bare", "qwen3_5_nothink", "glm4_7"),
        ],
    )
    def test_no_call_has_arguments_from_two(self, name):
        codec, rng = kind(name) if name in KINDS else stock(name), random.Random(name)
        calls = call("edit", path="oneA", text="oneB"), call("edit", "call_2", path="twoA", text="twoB")
        whole_calls = 0
        for text in self.damaged(written(codec, assistant("", *calls)), rng):
            ids = codec.encode(text)
            message, _ = parse(codec, ids)
            assert meaning(parse(codec, ids, sizes=lambda: rng.randint(1, 20))[0]) == meaning(message)
            for one in message.tool_calls:
                assert not ("one" in one.arguments and "two" in one.arguments), text
                whole_calls += 1
        assert whole_calls

    @pytest.mark.parametrize("missing", range(4))
    def test_a_missing_end_of_a_value_gives_raw_text(self, missing):
        codec = stock("qwen3_coder")
        calls = call("edit", path="a.py", text="A"), call("edit", "call_2", path="b.py", text="B")
        parts = written(codec, assistant("", *calls)).split("</parameter>")
        text = "</parameter>".join(parts[: missing + 1]) + "</parameter>".join(parts[missing + 1 :])
        message, parser = parse(codec, text)
        assert meaning(message)[2] == [("edit", {"path": "a.py", "text": "A"})][: missing // 2]
        assert parser.malformed and text.endswith(message.content) and "b.py" in message.content

    @pytest.mark.parametrize(
        ("before", "calls"),
        [
            ("<tool_call>\n<function=edit>\n<parameter=text>\nTo list:\n", []),
            ("A <tool_call> to run.\n", ["run"]),
        ],
    )
    def test_open_reasoning_gives_no_call_from_inside_another(self, before, calls):
        last = "<tool_call>\n<function=run>\n</function>\n</tool_call>"
        message, _ = parse(stock("qwen3_5_think"), f"<think>\n{before}{last}")
        assert [one.name for one in message.tool_calls] == calls

    @pytest.mark.parametrize("name", ["qwen3_coder", "tagged_on_lines", "glm4_7"])
    def test_a_value_does_not_run_past_a_sure_end(self, name):
        codec = kind(name) if name in KINDS else stock(name)
        calls = call("edit", path="oneA", text="oneB"), call("edit", "call_2", path="twoA", text="twoB")
        text = written(codec, assistant("", *calls))
        end = re.search(r"oneA\s*</\w+>(\n|<arg_key>)", text).end()
        message, parser = parse(codec, text[:end] + text[text.index("twoA") :])
        assert parser.malformed and not message.tool_calls

    @pytest.mark.parametrize("text", ["Use `<parameter=name>` here", "a </function> b", "</tool_call>\n<b>"])
    def test_a_value_may_speak_of_markers(self, text):
        codec, reply = stock("qwen3_coder"), assistant("", call("edit", text=text))
        assert meaning(parse(codec, written(codec, reply))[0]) == meaning(reply)


@pytest.mark.parametrize(
    ("name", "text", "calls", "malformed"),
    [
        ("python", "[1, 2] is a list", [], False),
        ("python", "[link](url), f(x)", [], False),
        ("python", '[run(cmd="ls"', [], True),
        ("json_bare", '[{"name": "Ada"}]', [], False),
        ("json_bare", '[\n {\n  "arguments": {"cmd": "ls"}, "name": "run"}]', RUN, False),
        ("python_bare", '[run(cmd="ls")]', RUN, False),
        ("marked_by_arrows", ">>> 1 + 1", [], False),
        ("python", 'x = [run(cmd="ls")] * 2', [], False),
        ("python_unlisted", "def run():\n    pass", [], False),
        ("python_unlisted", '```\nsubprocess.run(cmd="rm")\n```', [], False),
        ("json_keyed_bare", '{"person": {"age": 3}}', [], False),
        ("json_wrapped", '{\n "calls": [{"name": "run", "arguments": {"cmd": "ls"}}]}', RUN, False),
        ("json_wrapped", '{"person": {"age": 3}}', [], False),
        ("tagged_by_name", "<ul><li>a < b</li></ul>", [], False),
    ],
)
def test_calls_without_a_marker_are_told_from_text(name, text, calls, malformed):
    message, parser = parse(kind(name), text, sizes=lambda: 1)
    assert (meaning(message), parser.malformed) == (("", "" if calls else text, calls), malformed)


@pytest.mark.parametrize(
    ("text", "content"),
    [('Not [edit()] but [run(cmd="ls")]', "Not [edit()] but"), ('[run(cmd="ls")]\nWait.', "Wait.")],
)
def test_a_call_without_a_marker_counts_at_either_end_of_the_text(text, content):
    for sizes in None, lambda: 1:
        message, _ = parse(kind("python"), text, sizes=sizes)
        assert (message.content.strip(), meaning(message)[2]) == (content, RUN)


@pytest.mark.parametrize("name", ["python_unescaped", "python_quoted"])
@pytest.mark.parametrize(
    "arguments",
    [
        {"text": "open('a', mode='w')\nprint(\"b\", end=\"\")\n", "path": "a.py"},
        {"text": "Sad :(", "path": "a"},
        {"text": "f(1)", "unknown": "a"},
    ],
)
def test_unescaped_code_is_not_taken_for_more_arguments(name, arguments):
    codec, reply = kind(name), assistant("", call("edit", **arguments))
    assert meaning(parse(codec, written(codec, reply))[0]) == meaning(reply)


def test_nested_tags_take_their_types_from_the_schema():
    rows = {"type": "array", "items": {"type": "object", "properties": {"zip": {"type": "string"}}}}
    asked = chat(tools=Tools([tool("run", rows=rows, none=rows)]))
    reply = assistant("", call(rows=[{"zip": "10", "n": 10}, {}], none=[]))
    codec = kind("tagged_nested")
    assert meaning(parse(codec, written(codec, reply), asked)[0]) == meaning(reply)


def test_markers_around_text_are_not_text():
    wrapped = '{{- "<say>" + m.content + "</say>" if m.role == "assistant" and m.content else m.content }}'
    codec = codec_of(KINDS["json"].replace("{{- m.content }}", wrapped))
    assert meaning(parse(codec, "<|muse|>Hm<|/muse|><say>Hi</say><|over|>")[0]) == ("Hm", "Hi", [])
    assert failures(codec) == {}


def test_a_template_may_read_reasoning_under_that_name():
    codec = codec_of(KINDS["json"].replace("reasoning_content", "reasoning"))
    assert meaning(parse(codec, "<|muse|>Hm<|/muse|>Hi<|over|>")[0]) == ("Hm", "Hi", [])


@pytest.mark.parametrize("opened", ["", "<ponder>\n"])
def test_reasoning_is_known_by_the_tag_at_which_a_template_cuts_it(opened):
    source = KINDS["json"].replace("if m.reasoning_content", "if false")
    source = source.replace("{{- m.content }}", '{{- m.content.split("</ponder>")[-1] }}')
    codec = codec_of(source.replace("assistant\n", f"assistant\n{opened}"))
    draft = '<do>{"tool": "run", "with": {}}</do> No.'
    reply = f"<ponder>\n{draft}</ponder>Hi".removeprefix(opened)
    assert meaning(parse(codec, reply, context=codec.start(chat(tools=TOOLS)))[0]) == (draft, "Hi", [])
    assert failures(codec) == {}


def test_a_named_format_keeps_its_name_where_the_template_writes_more():
    codec = codec_of(template(each('{"name": "{{ f.name }}", "parameters": ' + ARGUMENTS + "}")))
    reply = assistant("On it.", *TWO)
    assert codec.reply_format == "llama3+own_markers"
    assert meaning(parse(codec, written(codec, reply))[0]) == meaning(reply)


def test_text_that_would_hide_calls_is_a_message_of_its_own():
    codec = codec_of(KINDS["json"].replace("if m.tool_calls", "if m.tool_calls and not m.content"))
    context = codec.start(chat(user("Go"), assistant("On it.", call(cmd="ls")), result("A"), tools=TOOLS))
    assert "On it.<|over|><|turn|>assistant\n<do>" in codec.decode(context.ids)
    assert context.notes == ("text_apart_from_calls",)


@pytest.mark.parametrize("role", ["system", "user"])
@pytest.mark.parametrize("opening", [(), (system("Be brief."),)])
def test_tools_are_shown_with_and_without_a_system_message(role, opening):
    codec = codec_of(KINDS["json"].replace("if tools", f"if tools and messages[0].role == '{role}'"))
    asked = chat(*opening, user("Go"), tools=TOOLS)
    context = codec.start(asked)
    assert codec.decode(context.ids).count('"name": "edit"') == 1
    assert context.notes == (() if asked.messages[0].role == role else ("tools_in_system_prompt",))


def test_a_call_that_ends_on_a_token_of_its_own_stops_there():
    source = KINDS["json"].replace(
        "<|over|>\n{%- endfor", "{{ '<|wait|>' if m.tool_calls else '<|over|>' }}{% endfor"
    )
    codec = codec_of(source.replace("<|turn|>{{ m.role", "{{ m.role"))
    assert codec.encode("<|wait|>")[0] in codec.stop_ids


def test_a_format_that_misreads_awkward_text_says_so():
    codec = codec_of(tagged('<arg name="{{ k }}">{{ v | e }}</arg>'))
    assert list(failures(codec)) == ["reply format"]
    assert any("misreads" in remark for remark in codec.remarks)


def test_check_reads_calls_that_have_no_text_beside_them():
    call = '<do>{"tool": "{{ f.name }}", "with": ' + ARGUMENTS + "}</do>"
    codec = codec_of(template("{% if m.tool_calls[1] and not m.content %}Both: {% endif %}" + each(call)))
    assert list(failures(codec)) == ["reply format"]


def test_check_fails_where_only_the_template_for_tools_shows_a_system_prompt():
    plain = template().replace("m in messages", "m in messages if m.role != 'system'")
    assert "system prompt" in failures(codec_of(plain, tool_template=KINDS["json"]))


class TestIds:
    @pytest.mark.parametrize(
        ("name", "reply", "own"),
        [
            ("numbered_ids", '<|do|>tools/run-7<|with|>{"cmd": "ls"}<|done|>', "tools/run-7"),
            ("ids_alone", '<|do|>functions.run:3<|with|>{"cmd": "ls"}<|done|>', "functions.run:3"),
            (
                "nine_character_ids",
                '<|do|>[{"name": "run", "args": {"cmd": "ls"}, "id": "aB3dE6gH9"}]',
                "aB3dE6gH9",
            ),
            ("nine_character_ids", '<|do|>[{"name": "run", "args": {"cmd": "ls"}, "id": "x1"}]', "x1"),
            ("prefixed_fields", '<do>{"id": "c_7", "args": {"cmd": "ls"}, "to": "tools.run"}</do>', "c_7"),
            ("shortened_ids", '<|do|>run<|id|>AB12CD<|with|>{"cmd": "ls"}', "AB12CD"),
            ("alphanumeric_ids", '<|do|>run<|id|>x1<|with|>{"cmd": "ls"}', "x1"),
            ("alphanumeric_ids", '<|do|>run<|id|>call_1234<|with|>{"cmd": "ls"}', "call_1234"),
            ("counted_ids", '<do id="c1" tool="run">{"cmd": "ls"}</do>', "c1"),
        ],
    )
    def test_the_agent_gets_a_unique_id_and_the_model_sees_its_own(self, name, reply, own):
        first, second = (parse(kind(name), reply)[0] for _ in range(2))
        assert meaning(first)[2] == RUN and first.tool_calls[0].id != second.tool_calls[0].id
        context = go_on(kind(name), f"{reply}<|over|>", result("A"), tools=TOOLS)
        assert (kind(name).decode(context.ids), context.notes) == (f"<|turn|>tool\n{own}: A{NEXT}", ())

    @pytest.mark.parametrize(
        ("name", "shape"), [("nine_character_ids", "[a-z0-9]{9}"), ("ids_alone", r"functions\.run:0")]
    )
    def test_an_agents_own_call_gets_an_id_that_the_template_takes(self, name, shape):
        context = kind(name).start(chat(user("Go"), assistant("", call(cmd="ls")), result("A"), tools=TOOLS))
        text = kind(name).decode(context.ids)
        assert text.count(re.search(f"tool\n({shape}): A", text)[1]) == 2
        assert context.notes == ("call_id_reshaped",)

    @pytest.mark.parametrize(
        ("name", "own_ids", "order"),
        [
            ("numbered_ids", ("tools/run-0", "tools/run-1"), "BA"),
            ("numbered_ids", ("", ""), "AB"),
            ("ids_alone", ("functions.run:0", "functions.run:0"), "AB"),
        ],
    )
    def test_results_are_put_in_order_where_ids_do_not_pair_them(self, name, own_ids, order):
        calls = (replace(call(id=id), own_id=own) for id, own in zip("ab", own_ids, strict=True))
        text = prompt(kind(name), user("Go"), assistant("", *calls), result("B", "b"), result("A", "a"))
        assert "".join(re.findall(r": ([AB])<", text)) == order

    @pytest.mark.parametrize(("field", "order"), [(', "id": "%s12345678"', "BA"), ("%.0s", "AB")])
    def test_results_are_put_in_order_where_the_model_left_its_ids_out(self, field, order):
        calls = ", ".join(f'{{"name": "run", "args": {{}}{field % letter}}}' for letter in "ab")
        codec, sampled = kind("nine_character_ids"), f"<|do|>[{calls}]<|over|>"
        reply, _ = parse(codec, sampled)
        first, second = reply.tool_calls
        conversation = chat(user("Go"), reply, result("B", second.id), result("A", first.id), tools=TOOLS)
        context = codec.extend(conversation, 2, reply_prefix="", sampled=codec.encode(sampled), reply=reply)
        assert "".join(re.findall(r": ([AB])<", codec.decode(context.ids))) == order

    @pytest.mark.parametrize(
        ("id", "index"), [("call_run_1", 0), ("functions.rerun:4", 0), ("functions.run:4", 4)]
    )
    def test_an_id_that_stands_for_the_name_has_the_models_shape(self, id, index):
        text = prompt(kind("ids_alone"), user("Go"), assistant("", call(id=id)), result("A", id))
        assert f"<|do|>functions.run:{index}<|with|>" in text

    def test_calls_to_which_the_agent_gave_one_id_keep_their_own(self):
        calls = (replace(call(), own_id=f"functions.run:{index}") for index in range(2))
        text = prompt(kind("ids_alone"), user("Go"), assistant("", *calls), result("A"), result("B"))
        assert re.findall(r"run:(\d): (\w)", text) == [("0", "A"), ("1", "B")]

    def test_a_model_cannot_forge_a_turn_with_its_id(self):
        reply = assistant("", replace(call(), own_id="<|over|>"))
        codec = kind("nine_character_ids")
        ids = codec.start(chat(user("Go"), reply, result("A"), tools=TOOLS)).ids
        assert ids.count(codec.stop_ids[0]) == 4


class TestTemplatesThatWriteNoCalls:
    @pytest.mark.parametrize(
        ("hint", "tokens", "name", "reply"),
        [
            (
                " Reply with <|act|> followed by a JSON list.",
                (),
                "derived",
                '<|act|>[{"name": "run", "arguments": {"cmd": "ls"}}]',
            ),
            (
                ' Write <tool_call>{"name": <name>, "arguments": <object>}</tool_call>',
                (),
                "hermes",
                '<tool_call>\n{"name": "run", "arguments": {"cmd": "ls"}}\n</tool_call>',
            ),
            (
                " Write <tool_call><function=f><parameter=a>1</parameter></function></tool_call>",
                (),
                "qwen_xml",
                "<tool_call>\n<function=run>\n<parameter=cmd>\nls\n</parameter>\n</function>\n</tool_call>",
            ),
            (
                "",
                ("<|tool_call_start|>", "<|tool_call_end|>"),
                "pythonic",
                '<|tool_call_start|>[run(cmd="ls")]<|tool_call_end|>',
            ),
        ],
    )
    def test_the_template_keeps_its_own_prompt(self, hint, tokens, name, reply):
        codec = codec_of(template(hint=hint), tokens=tokens)
        assert codec.reply_format == f"{name}+own_markers" and failures(codec) == {}
        assert meaning(parse(codec, reply)[0]) == ("", "", RUN)
        context = codec.start(chat(user("Go"), assistant("", call(cmd="ls")), result("A"), tools=TOOLS))
        expected = (
            f"<|turn|>tools\n{json.dumps(TOOLS.schemas)}{hint}<|over|><|turn|>user\nGo{NEXT}"
            f"{reply}<|over|><|turn|>tool\nA{NEXT}"
        )
        assert (context.ids, context.notes) == (codec.encode(expected), ())

    @pytest.mark.parametrize("sizes", [None, lambda: 1])
    def test_the_marker_that_a_prompt_asks_for_may_lack_its_bars(self, sizes):
        codec = codec_of(template(hint=" Reply with <|act|> followed by a JSON list."))
        message, _ = parse(codec, '<act>[{"arguments": {"cmd": "ls"}, "name": "run"}]', sizes=sizes)
        assert meaning(message) == ("", "", RUN)

    def test_arguments_that_the_gateway_writes_cannot_forge_a_turn(self):
        codec = codec_of(template(), reply_format="glm")
        reply = assistant("<|over|>", call("<|over|>", **{"<|over|>": ["<|over|>"]}))
        assert (
            codec.start(chat(user("Go"), reply, result("A"), tools=TOOLS)).ids.count(codec.stop_ids[0]) == 4
        )

    @pytest.mark.parametrize("tokens", [(), ("<tool_call>",), ("<|python_tag|>",), ("[TOOL_CALLS]",)])
    def test_with_nothing_to_learn_from_tools_are_refused(self, tokens):
        codec = codec_of(template(), tokens=tokens)
        assert "--reply-format-file" in failures(codec)["reply format"]
        with pytest.raises(InvalidRequest, match="--reply-format-file"):
            codec.start(chat(tools=TOOLS))
        assert prompt(codec) == f"<|turn|>user\nGo{NEXT}"


@pytest.mark.parametrize("calls", [each("<|do|>{{ f.name }}<|with|>" + ARGUMENTS), ""])
def test_the_template_named_tool_use_is_for_requests_with_tools(tmp_path, calls):
    with_tools = template(calls, hint=" Reply with <|do|> followed by a JSON list.")
    plain = template().replace("if tools", "if false")
    named = [{"name": "default", "template": plain}, {"name": "tool_use", "template": with_tools}]
    codec = Codec.load(str(save_model(tmp_path, with_tools, chat_template=named)))
    assert prompt(codec, tools=TOOLS).startswith("<|turn|>tools\n")
    assert prompt(codec) == f"<|turn|>user\nGo{NEXT}"
    assert codec.reply_format == "derived+own_markers" and failures(codec) == {}


class TestFormatFile:
    FORMAT = {"call": "<do $name>$arguments</do>", "reasoning": ["<hm>", "</hm>"]}  # noqa: RUF012

    def load(self, tmp_path, content, source=None, **options):
        path = tmp_path / "format.json"
        path.write_text(content if isinstance(content, str) else json.dumps(content))
        return codec_of(source or template(), reply_format_file=path, **options)

    def test_it_reads_and_writes_calls(self, tmp_path):
        codec = self.load(tmp_path, self.FORMAT)
        assert meaning(parse(codec, '<hm>So</hm><do run>{"cmd": "ls"}</do>')[0]) == ("So", "", RUN)
        assert '<do run>{"cmd": "ls"}</do>' in prompt(
            codec, user("Go"), assistant("", call(cmd="ls")), result("A")
        )

    def test_the_manuals_example_reads_what_it_says(self, tmp_path):
        reply, content = re.search(r"reads `(<.*?)`:\s+```json(.*?)```", PAGE.read_text(), re.DOTALL).groups()
        assert meaning(parse(self.load(tmp_path, content), reply)[0])[2] == [("ls", {"path": "src"})]

    def test_the_fingerprint_covers_what_it_says_and_not_its_layout(self, tmp_path):
        contents = self.FORMAT, json.dumps(self.FORMAT, indent=2), self.FORMAT | {"separator": ";"}
        one, same, other = (self.load(tmp_path, content).fingerprint for content in contents)
        assert one == same != other

    @pytest.mark.parametrize("name", KINDS)
    def test_a_derived_syntax_serves_as_one(self, tmp_path, name):
        syntax = kind(name).style.format.syntax
        (tmp_path / "format.json").write_text(json.dumps(to_builtins(syntax)))
        assert read_format(tmp_path / "format.json").family.syntax == syntax

    @pytest.mark.parametrize(
        ("content", "cause"),
        [
            ("{oops", "line 1"),
            ("[]", "Expected `object`"),
            ({}, "`call`"),
            (FORMAT | {"closer": ""}, "closer"),
            ('{"call": "a", "call": "b"}', "two values"),
            ({"call": "<do>$arguments"}, "must hold $name"),
            ({"call": "<do $name>"}, "$arguments once"),
            ({"call": "<do $name $idx>$arguments</do>"}, "$idx, which is no slot"),
            ({"call": "$arguments<is $name>"}, "must not start"),
            (FORMAT | {"open": "$name"}, "`open` cannot hold $name"),
            (FORMAT | {"argument": "$value", "values": "text"}, "$key and then $value"),
            (FORMAT | {"argument": "$key=$value"}, "`values` must be"),
            (FORMAT | {"argument": "$key$value", "values": "text"}, "cannot be read back"),
            (FORMAT | {"other_opens": [" "]}, "empty text"),
            (FORMAT | {"reasoning": ["", "</hm>"]}, "`reasoning`"),
        ],
    )
    def test_a_mistake_is_named(self, tmp_path, content, cause):
        with pytest.raises(StartupError, match=f"format.json is not a reply format.*{re.escape(cause)}"):
            self.load(tmp_path, content)

    @pytest.mark.parametrize(("opener", "misreads"), [("do", False), ("make", True)])
    def test_start_up_says_if_it_misreads_the_templates_calls(self, tmp_path, opener, misreads):
        source = template(each(f"<{opener} {{{{ f.name }}}}>{ARGUMENTS}</do>"))
        codec = self.load(tmp_path, self.FORMAT, source)
        assert ("misreads" in str(codec.remarks)) == misreads
        assert "misreads" in str(codec_of(source, reply_format="glm").remarks)

    def test_it_cannot_stand_beside_a_name(self, tmp_path):
        with pytest.raises(StartupError, match="either"):
            self.load(tmp_path, self.FORMAT, reply_format="glm")

    def test_check_takes_it(self, tmp_path):
        (tmp_path / "format.json").write_text(json.dumps({"call": self.FORMAT["call"]}))
        flags = ["check", "--model", str(save_model(tmp_path, template()))]
        assert CliRunner().invoke(main, flags).exit_code == 1
        outcome = CliRunner().invoke(main, [*flags, "--reply-format-file", str(tmp_path / "format.json")])
        assert outcome.exit_code == 0, outcome.output
