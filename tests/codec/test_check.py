"""`rollout-gateway check`."""

import asyncio

import pytest
from click.testing import CliRunner

from gateway_service.check.episode import check_engine
from gateway_service.check.findings import Finding
from gateway_service.check.model import check_model
from gateway_service.cli import main
from gateway_service.codec.extend.bridge import BridgeBuilder
from tests.codec.stock import codec_for, real, source, stock
from tools.support import scripted_engine
from tools.support.models import model_folder
from tools.support.scripted_engine import Scripted, ScriptedEngine


def check(*flags):
    return CliRunner().invoke(main, ["check", "--model", str(model_folder("smollm2")), *map(str, flags)])


def failures(findings):
    return {finding.name: finding.detail for finding in findings if finding.verdict == "FAIL"}


async def test_a_sound_model_and_engine_pass():
    codec = real("smollm2")
    async with ScriptedEngine(
        script=lambda _: codec.encode("Yes<|im_end|>"), tokenize=codec.encode
    ) as engine:
        outcome = await asyncio.to_thread(check, "--engine", engine.url)
    assert outcome.exit_code == 0, outcome.output
    assert "largest difference 0 over 6 sampled tokens" in outcome.output
    assert outcome.output.endswith("Safe to train.\n")


def test_without_an_engine_the_verdict_says_so():
    outcome = check()
    assert outcome.exit_code == 0 and "The engine was not checked" in outcome.output


def test_a_failure_exits_with_1(tmp_path):
    (tmp_path / "own.jinja").write_text(source("qwen3_coder"))
    outcome = check("--chat-template", tmp_path / "own.jinja", "--reply-format", "glm")
    assert outcome.exit_code == 1
    assert "Not safe to train. Failed: reply format." in outcome.output


@pytest.mark.parametrize(
    ("template", "given", "verdict", "remark"),
    [
        ("smollm2", "glm", "note", "from --reply-format: the template writes no call"),
        ("qwen2_5", "hermes+think", "note", "the template writes no reasoning"),
        ("qwen3", "hermes+think", "ok", ""),
    ],
)
def test_a_given_format_is_ok_only_if_the_template_proves_it(template, given, verdict, remark):
    findings = check_model(codec_for(source(template), reply_format=given))
    found = next(finding for finding in findings if finding.name == "reply format")
    assert found.verdict == verdict and remark in found.detail


def test_a_format_file_that_the_template_cannot_prove_is_a_note(tmp_path):
    (tmp_path / "format.json").write_text('{"call": "<use $name>$arguments</use>"}')
    codec = codec_for(source("smollm2"), reply_format_file=tmp_path / "format.json")
    found = next(finding for finding in check_model(codec) if finding.name == "reply format")
    assert found.verdict == "note" and "from --reply-format-file" in found.detail


def test_a_wrong_joint_is_shown_by_its_first_tokens(monkeypatch):
    join = BridgeBuilder.join
    monkeypatch.setattr(
        BridgeBuilder, "join", lambda self, text, *a, **k: join(self, text.replace("\n", "", 1), *a, **k)
    )
    detail = failures(check_model(stock("smollm2")))["user turn"]
    assert (
        detail.startswith("from token 2, expected 198='\\n' 1='<|im_start|>'")
        and "got 1='<|im_start|>'" in detail
    )


@pytest.mark.parametrize("most", [1, 3])
def test_a_template_that_refuses_a_second_turn_fails(most):
    guard = f"{{% if messages|length > {most} %}}{{{{ raise_exception('too long') }}}}{{% endif %}}"
    assert "too long" in failures(check_model(codec_for(guard + source("smollm2"))))["user turn"]


def test_template_kwargs_reach_the_checks(tmp_path):
    guard = "{% if brief and messages|length > 1 %}{{ raise_exception('one turn') }}{% endif %}"
    (tmp_path / "own.jinja").write_text(guard + source("smollm2"))
    outcome = check("--chat-template", tmp_path / "own.jinja", "--template-kwargs", '{"brief": true}')
    assert outcome.exit_code == 1 and "Failed: user turn" in outcome.output


async def test_template_kwargs_reach_the_engine():
    codec = stock("qwen3")
    async with ScriptedEngine(script=lambda _: codec.encode("Yes<|im_end|>")) as engine:
        await check_engine(codec, engine.url, None, 0.5, {"enable_thinking": False})
        prompts = [codec.decode(entry.prompt) for entry in engine.log[1:4]]
    assert [prompt.count("<think>\n\n</think>") for prompt in prompts] == [1, 2, 3]


@pytest.mark.parametrize("text", ["[]", "{oops"])
def test_template_kwargs_must_be_a_json_object(text):
    outcome = check("--template-kwargs", text)
    assert outcome.exit_code == 2 and "`--template-kwargs`" in outcome.output


@pytest.mark.parametrize("name", ["qwen3", "deepseek_r1_distill", "gptoss"])
def test_reasoning_that_a_cut_leaves_open_fails(monkeypatch, name):
    monkeypatch.setattr(stock(name).style, "reasoning_end", "")
    assert list(failures(check_model(stock(name)))) == ["cut inside reasoning"]


def test_a_finding_is_one_line_that_cannot_drive_the_terminal():
    assert str(Finding("engine", "ok", "a\x1b[2J\nb")).endswith("a\\x1b[2J b")


def test_calls_that_no_format_reads_fail():
    codec = codec_for(source("qwen3").replace("tool_call.name", "tool_call.name | reverse"))
    assert list(failures(check_model(codec))) == ["reply format"]


def test_forgeable_turns_fail():
    assert list(failures(check_model(codec_for(source("smollm2"), escape_special_tokens=False)))) == [
        "special tokens"
    ]


def test_a_template_that_ends_no_reply_fails():
    template = "{% for m in messages %}{{ m.role }}: {{ m.content }}\n{% endfor %}"
    assert "stop tokens" in failures(check_model(codec_for(template)))


async def test_logprobs_that_do_not_hold_fail():
    codec = real("smollm2")
    async with ScriptedEngine(
        script=lambda _: Scripted(codec.encode("Yes<|im_end|>"), logprobs=[-9.0, -9.0])
    ) as engine:
        detail = failures(await check_engine(codec, engine.url, None, 0.5))["logprobs"]
    assert "'Yes': sampled -9.0000" in detail


@pytest.mark.parametrize(
    ("tokenize", "cause"), [(lambda text: [1], "another tokenizer"), (None, "another vocabulary")]
)
async def test_an_engine_with_another_model_fails(monkeypatch, tokenize, cause):
    monkeypatch.setattr(scripted_engine, "logprob_of", lambda *_: -11.0)
    async with ScriptedEngine(tokenize=tokenize) as engine:
        assert cause in failures(await check_engine(real("smollm2"), engine.url, None, 0.5))["engine"]
