"""docs/protocols.md says what the protocols do."""

import re
from pathlib import Path

import pytest
from msgspec.structs import replace

from gateway_service import protocols
from gateway_service.errors import InvalidRequest
from tests.protocols.dialects import Chat, Messages, Responses, every_dialect
from tests.protocols.test_wire import decode

PAGE = (Path(__file__).parents[2] / "docs/protocols.md").read_text()
TITLES = {Chat: "Chat Completions", Messages: "Messages", Responses: "Responses"}


def listed(heading, dialect):
    cell = re.search(rf"## {heading}\n.*?^\| {TITLES[dialect]} \|(.*?)\|", PAGE, re.DOTALL | re.MULTILINE)[1]
    return cell.replace("`", "").strip().split(", ")


@every_dialect
def test_ignored_parameters_change_nothing(dialect):
    agent = dialect(None).tell("Hi.")
    plain, _ = decode(dialect, agent.body())
    laden, _ = decode(dialect, agent.body(**dict.fromkeys(listed("Ignored", dialect), "anything")))
    assert replace(laden, id=plain.id) == plain


@every_dialect
def test_refused_parameters_are_named(dialect):
    for name in listed("Refused", dialect):
        with pytest.raises(InvalidRequest, match=f"`{name}`: not supported"):
            decode(dialect, dialect(None).tell("Hi.").body(**{name: "anything"}))


def test_every_note_is_explained():
    source = "".join(path.read_text() for path in Path(protocols.__file__).parent.rglob("*.py"))
    notes = set(re.findall(r'\.note\("(\w+)"\)', source))
    assert "billing_line_removed" in notes
    assert notes <= set(re.findall(r"^\| `(\w+)` \|", PAGE, re.MULTILINE))
