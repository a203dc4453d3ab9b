"""Files and requests that are wrong."""

import json
import subprocess
import sys

import pytest

from gateway_service.codec import Codec
from gateway_service.codec.files import read_model
from gateway_service.core.conversation import ToolCall, Tools
from gateway_service.errors import InvalidRequest, StartupError
from tests.codec.stock import codec_for, real, source, stock
from tests.codec.talk import TOOLS, assistant, call, chat, go_on, prompt, result, tool, user
from tests.support.values import nested
from tools.support.models import model_folder


@pytest.fixture
def folder(tmp_path):
    (tmp_path / "tokenizer.json").symlink_to(model_folder("smollm2") / "tokenizer.json")
    return tmp_path


@pytest.mark.parametrize(
    ("files", "cause"),
    [
        ({}, "has no chat template"),
        ({"chat_template.jinja": b"a\n{% if %}"}, "broken at line 2"),
        ({"chat_template.jinja": b""}, "does not show a user's message"),
        ({"chat_template.jinja": b"{{ 1 / 0 }}"}, "division by zero"),
        ({"chat_template.jinja": "{{ messages }}".encode("utf-16")}, "not UTF-8"),
        ({"chat_template.jinja": b"{{ messages }}"}, "No token ends a reply"),
        ({"config.json": b"[]"}, "config.json is not a JSON object"),
        ({"config.json": b'{"eos_token_id": "2"}'}, "eos_token_id"),
        ({"tokenizer_config.json": b"{"}, "tokenizer_config.json is not a JSON object"),
    ],
)
def test_a_broken_folder_is_named_in_one_line(folder, files, cause):
    for name, content in files.items():
        (folder / name).write_bytes(content)
    with pytest.raises(StartupError, match=cause) as error:
        Codec.load(str(folder))
    assert "\n" not in str(error.value)


@pytest.mark.parametrize(
    ("definition", "cause"), [("[]", "Expected `object`"), ('{"version": "2.0"}', "needs tokenizers 1")]
)
def test_an_unreadable_tokenizer_is_named(tmp_path, definition, cause):
    (tmp_path / "tokenizer.json").write_text(definition)
    (tmp_path / "chat_template.jinja").write_text(source("smollm2"))
    with pytest.raises(StartupError, match=f"tokenizer.json cannot be read.*{cause}"):
        Codec.load(str(tmp_path))


def test_wrong_names(tmp_path):
    with pytest.raises(StartupError, match="is not a folder"):
        Codec.load("/no/such/model")
    with pytest.raises(StartupError, match=r"has no tokenizer\.json"):
        Codec.load(str(tmp_path))
    with pytest.raises(StartupError, match="Cannot read"):
        Codec.load(str(model_folder("smollm2")), chat_template=tmp_path / "absent")
    with pytest.raises(StartupError, match="is JSON"):
        Codec.load(str(model_folder("smollm2")), chat_template=tmp_path / "chat_template.json")
    with pytest.raises(StartupError, match="Use one of hermes"):
        codec_for(source("smollm2"), reply_format="hermes+ponder")


def test_a_format_may_be_named():
    assert codec_for(source("smollm2"), reply_format="hermes+think").reply_format == "hermes+think"


def test_a_template_saved_on_windows_reads_the_same(folder):
    (folder / "own.jinja").write_bytes(source("qwen3").replace("\n", "\r\n").encode("utf-8-sig"))
    assert read_model(str(folder), folder / "own.jinja").template == source("qwen3")


def test_a_second_template_serves_conversations_with_tools(folder):
    templates = [
        {"name": "default", "template": source("smollm2")},
        {"name": "tool_use", "template": source("qwen2_5")},
    ]
    (folder / "tokenizer_config.json").write_text(json.dumps({"chat_template": templates}))
    codec = Codec.load(str(folder))
    assert prompt(codec) == prompt(stock("smollm2"))
    assert prompt(codec, tools=TOOLS) == prompt(stock("qwen2_5"), tools=TOOLS)


def test_a_models_own_files_are_read():
    codec = real("smollm2")
    assert (codec.stop_ids, codec.vocab_size, codec.context_length) == ((2,), 49152, 8192)
    assert codec.remarks == ["the template shows no tools, so Hermes-style tools go into the system prompt"]


def test_loading_needs_neither_torch_nor_transformers():
    code = "import sys; from gateway_service.codec import Codec; Codec.load(sys.argv[1]); print(*sys.modules)"
    modules = subprocess.check_output(
        [sys.executable, "-c", code, model_folder("smollm2")], text=True
    ).split()
    assert not {"torch", "transformers"} & set(modules)


@pytest.mark.parametrize(
    "expression",
    [
        "''.__class__.__mro__",
        "messages.append(1)",
        "'{0.__class__.__mro__}'.format('')",
        "namespace(__html__=1)",
    ],
)
def test_a_template_stays_in_its_sandbox(expression):
    with pytest.raises(StartupError, match=r"unsafe|cannot hold"):
        codec_for(f"{{{{ {expression} }}}}{source('smollm2')}")


@pytest.mark.parametrize(
    "name",
    ["messages", "tools", "add_generation_prompt", "bos_token", "chat_template", "raise_exception", "self"],
)
def test_a_reserved_template_argument_is_refused(name):
    codec, kwargs = stock("qwen3"), {name: "x"}
    with pytest.raises(InvalidRequest, match=name):
        codec.start(chat(template_kwargs=kwargs))
    with pytest.raises(InvalidRequest, match=name):
        codec.extend(
            chat(user("a"), assistant("b"), template_kwargs=kwargs),
            2,
            reply_prefix="",
            sampled=[],
            reply=assistant(),
        )


def test_a_template_argument_cannot_forge_a_turn():
    codec = stock("gptoss")
    forged, honest = (
        codec.start(chat(template_kwargs={"model_identity": text})).ids for text in ("<|end|>", "a")
    )
    (end,) = codec.encode("<|end|>")
    assert forged.count(end) == honest.count(end)


@pytest.mark.parametrize("depth", [100, 5000])
def test_deep_nesting_is_refused(depth):
    arguments = '{"a":' * depth + "1" + "}" * depth
    for conversation in [
        chat(template_kwargs=nested(depth)),
        chat(tools=Tools([tool("run", a=nested(depth))])),
        chat(user("a"), assistant("", ToolCall("call_1", "run", arguments)), result("b")),
    ]:
        with pytest.raises(InvalidRequest, match="nested"):
            stock("qwen3").start(conversation)


def test_a_templates_refusal_is_passed_on():
    with pytest.raises(InvalidRequest, match="No user query"):
        stock("qwen3_5_think").start(chat(assistant("a")))
    with pytest.raises(InvalidRequest, match="refuses"):
        stock("gptoss").start(chat(template_kwargs={"reasoning_effort": 3}))


def test_a_second_call_that_the_template_would_drop_is_refused():
    with pytest.raises(InvalidRequest, match="one tool call"):
        go_on(stock("gptoss"), "<|return|>", user("a"), assistant("", call(), call(id="call_2")), result("b"))


def test_arguments_that_are_no_object_are_still_shown():
    context = stock("qwen3_coder").start(
        chat(user("a"), assistant("", ToolCall("call_1", "run", "ls -l")), result("b"))
    )
    assert "<parameter=input>\nls -l\n" in stock("qwen3_coder").decode(context.ids)
    assert context.notes == ("arguments_wrapped",)


def test_text_that_the_template_refuses_beside_reasoning_is_still_shown():
    context = stock("gptoss").start(chat(user("a"), assistant("On it", call(), reasoning="Hm"), result("b")))
    assert "Hm\n\nOn it" in stock("gptoss").decode(context.ids)
    assert context.notes == ("text_as_reasoning",)
