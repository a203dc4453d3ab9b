"""`python -m tools.templates`."""

import pytest
from click.testing import CliRunner
from msgspec.structs import replace

from gateway_service.codec import Codec
from gateway_service.codec.replies.parser import Calls
from tests.codec.kinds import KINDS, template, tokenizer_for
from tools import templates


@pytest.fixture
def measure(tmp_path, monkeypatch):
    monkeypatch.setattr(templates, "_vocabulary", lambda: tokenizer_for(""))
    (tmp_path / "a.jinja").write_text(KINDS["tagged"])
    (tmp_path / "b.jinja").write_text(template())
    return lambda: CliRunner().invoke(templates.main, [str(tmp_path)])


def test_each_template_gets_a_verdict(measure):
    outcome = measure()
    assert outcome.exit_code == 0 and outcome.output.endswith("right: 1; fails loudly: 1\n")


@pytest.mark.parametrize(
    ("owner", "method", "damage"),
    [
        (Codec, "start", lambda context: replace(context, ids=context.ids[1:])),
        (Codec, "extend", lambda context: context and replace(context, ids=context.ids[1:])),
        (Calls, "_tool_call", lambda call: replace(call, arguments=call.arguments.replace(" def", "def"))),
    ],
)
def test_a_fault_that_check_misses_is_silently_wrong(measure, monkeypatch, owner, method, damage):
    sound = getattr(owner, method)
    monkeypatch.setattr(templates, "check_model", lambda *_: [])
    monkeypatch.setattr(owner, method, lambda *args, **kwargs: damage(sound(*args, **kwargs)))
    outcome = measure()
    assert outcome.exit_code == 1 and "silently wrong  a" in outcome.output
