"""`python -m tools.templates`."""

import pytest
from click.testing import CliRunner

from gateway_service.codec import Codec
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


def test_a_fault_that_check_misses_is_silently_wrong(measure, monkeypatch):
    extend = Codec.extend
    monkeypatch.setattr(templates, "check_model", lambda *_: [])
    monkeypatch.setattr(Codec, "extend", lambda *a, **k: (c := extend(*a, **k)) and type(c)(c.ids[1:]))
    outcome = measure()
    assert outcome.exit_code == 1 and "silently wrong  a" in outcome.output
