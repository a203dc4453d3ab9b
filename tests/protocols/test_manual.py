"""docs/protocols.md says what the protocols do."""

import re
from pathlib import Path

import pytest
from msgspec.structs import replace

from gateway_service.core.notes import Note
from gateway_service.errors import InvalidRequest
from tests.protocols.clients import Chat, Gemini, Messages, Responses, every_client
from tests.protocols.test_wire import decode

DOCS = Path(__file__).parents[2] / "docs"
PAGE = (DOCS / "protocols.md").read_text()
TITLES = {Chat: "Chat Completions", Messages: "Messages", Responses: "Responses", Gemini: "Gemini"}


def listed(heading, client):
    cell = re.search(
        rf"## {heading}\n.*?^\| {TITLES.get(client, client)} \|(.*?)\|", PAGE, re.DOTALL | re.MULTILINE
    )[1]
    return cell.replace("`", "").strip().split(", ")


@every_client
def test_ignored_parameters_change_nothing(client):
    agent = client(None).tell("Hi.")
    plain, _ = decode(client, agent.body())
    laden, _ = decode(client, agent.body(**dict.fromkeys(listed("Ignored", client), "anything")))
    assert replace(laden, id=plain.id) == plain


@every_client
def test_refused_parameters_are_named(client):
    for name in listed("Refused", client):
        with pytest.raises(InvalidRequest, match=f"`{name}`: not supported"):
            decode(client, client(None).tell("Hi.").body(**{name: "anything"}))


def test_the_parameters_listed_for_geminis_generation_config():
    agent, title = Gemini(None).tell("Hi."), "Gemini's `generationConfig`"
    plain, _ = decode(Gemini, agent.body())
    laden, _ = decode(
        Gemini, agent.body(generationConfig=dict.fromkeys(listed("Ignored", title), "anything"))
    )
    assert replace(laden, id=plain.id) == plain
    for name in listed("Refused", title):
        with pytest.raises(InvalidRequest, match=f"`generationConfig.{name}`: not supported"):
            decode(Gemini, agent.body(generationConfig={name: "anything"}))


def test_the_notes_that_are_explained_are_those_that_exist():
    pages = PAGE + (DOCS / "models.md").read_text()
    tables = re.findall(r"^\| Note \|.*\n(?:\|.*\n)*", pages, re.MULTILINE)
    assert set(re.findall(r"^\| `(\w+)` \|", "".join(tables), re.MULTILINE)) == set(Note)
