"""Every harness, against its line in the table of docs/agents.md."""

import json
import re
from importlib.metadata import distributions

import psutil
import pytest

from client_sdk import HarnessRunner, RolloutError
from tests.full.harnesses.harnesses import (
    AIDER,
    BY_NAME,
    CLINE,
    EVERY,
    HERMES,
    INSTALLED,
    KIMI_CODE,
    PAGE,
    SMOLAGENTS,
    TASK,
    Library,
)
from tests.full.harnesses.policy import Policy, assert_logbook_has, assert_main_holds_the_answer, entries
from tests.support.ledger import assert_exact_and_once

LINES = [
    [cell.strip(" `") for cell in line.split("|")[1:-1]] for line in PAGE.splitlines() if line[:2] == "| "
]
TABLE = {name: cells for name, *cells in LINES[1:]}
PROTOCOLS = {"chatcmpl": "Chat Completions", "resp": "Responses", "msg": "Messages", "gen": "Gemini"}
BACKGROUND = "sh -c 'nohup {} >/dev/null 2>&1 &'"
AWKWARD = (
    """"a" 'b' {prompt} {{args}} $HOME $$ $(touch ran) !{touch ran} \\n é ⚓\n@property\n    a@b.example"""
)


def each(harnesses):
    return pytest.mark.parametrize("harness", harnesses, ids=lambda harness: harness.name)


def installed_version(harness):
    """Of the package that a user is told to install."""
    if isinstance(harness, Library):
        package, folder = harness.package, INSTALLED / "python"
    else:
        with pytest.raises(RolloutError) as refusal:
            HarnessRunner(harness.name, env={"PATH": "/nowhere"})
        installer, *_, package = str(refusal.value).partition("Run: ")[2].split()
        if installer == "npm":
            return json.loads((INSTALLED / "npm/node_modules" / package / "package.json").read_text())[
                "version"
            ]
        folder = INSTALLED / "tools" / package
    [found] = distributions(name=package, path=[str(path) for path in folder.glob("lib/*/site-packages")])
    return found.version


def assert_the_table_says(harness, rows):
    version, protocol, count, why = TABLE[harness.name]
    seen = {PROTOCOLS[re.match("[a-z]+", turn.id)[0]] for row in rows for turn in row.turns}
    assert (version, {protocol}, int(count)) == (installed_version(harness), seen, len(rows))
    assert bool(why) == (len(rows) > 1)


async def three_turns(gateway, session, workplace, harness):
    prompt = f"--help {AWKWARD}\n{TASK}"
    outcome = await workplace.run_in(session, harness, prompt)
    assert outcome.returncode == 0, outcome
    assert len(gateway.engine.log) == 3
    assert prompt in gateway.decode(gateway.engine.log[0].prompt)
    rows, ending = await session.rows(), await session.finalize()
    assert_exact_and_once(rows, gateway.engine.log)
    assert (ending["main_guessed"], ending["incidents"]) == (False, {})
    assert_the_table_says(harness, rows)
    return rows


def test_the_table_and_the_suite_have_every_name():
    with pytest.raises(ValueError, match="Choose from") as refusal:
        HarnessRunner("")
    assert str(refusal.value).partition("from: ")[2].split(", ") == [harness.name for harness in BY_NAME]
    assert list(TABLE) == [harness.name for harness in EVERY]


@each([harness for harness in EVERY if harness not in (AIDER, SMOLAGENTS)])
async def test_three_turns_with_a_shell_tool(gateway, session, workplace, harness):
    left_running = ["tail", "-f", str(workplace.home / "log")]
    (workplace.home / "log").touch()
    in_background = "" if isinstance(harness, Library) else f"; {BACKGROUND.format(' '.join(left_running))}"
    Policy(gateway, harness, entries(harness, 2, then=in_background))
    assert_main_holds_the_answer(await three_turns(gateway, session, workplace, harness))
    assert_logbook_has(workplace, 2)
    assert [path.name for path in workplace.folder.iterdir()] == ["logbook.txt"]
    assert left_running not in [process.info["cmdline"] for process in psutil.process_iter(["cmdline"])]


async def test_three_turns_of_aider_which_edits_and_lints(gateway, session, workplace):
    (workplace.folder / ".env").write_text("OPENAI_API_KEY=yours")
    Policy(gateway, AIDER, [f"logbook.py\n```\nentries = [{number}\n```" for number in range(2)])
    rows = await three_turns(gateway, session, workplace, AIDER)
    assert_main_holds_the_answer(rows)
    assert (workplace.folder / "logbook.py").read_text() == "entries = [1\n"


async def test_three_turns_of_smolagents_which_appends_to_its_replies(gateway, session, workplace):
    for number, stop in enumerate(["</code>", "Observation:"]):
        code = (
            f"import subprocess\nprint(subprocess.getoutput('echo entry {number} ⚓ | tee -a logbook.txt'))"
        )
        gateway.say(f"Thought: Write.\n<code>\n{code}\n{stop}", end="", stop_string=stop)
    gateway.say("<code>\nfinal_answer('Done.')\n</code>", end="", stop_string="</code>")
    [row] = await three_turns(gateway, session, workplace, SMOLAGENTS)
    assert_logbook_has(workplace, 2)
    text = gateway.decode(row.response_ids)
    assert (row.kind, text.count("</code>"), text.count("Calling tools:")) == ("main", 3, 2)
    assert "final_answer('Done.')" in row.messages[-1]["content"]


@each(BY_NAME)
async def test_a_long_prompt_that_looks_like_a_command_reaches_the_named_model(gateway, workplace, harness):
    session = await gateway.session(agents={"solver": {}}, sampling={"max_tokens": 40_000})
    size = 100_000 if harness in (HERMES, KIMI_CODE) else 200_000
    prompt = f"/help {AWKWARD}\n" + "Responsibilities notwithstanding.\n" * (size // 34) + TASK
    Policy(gateway, harness, [])
    outcome = await workplace.run_in(session, harness.given(model="solver"), prompt)
    assert outcome.returncode == 0, outcome
    [row] = await session.rows()
    is_whole = prompt in gateway.decode(row.prompt_ids)
    assert (row.agent, is_whole) == ("solver", True)
    assert row.turns[0].sampling.max_tokens == (32_000 if harness is CLINE else 40_000)


@each([harness for harness in BY_NAME if harness is not AIDER])
async def test_a_harness_gives_up_at_max_turns(gateway, workplace, harness):
    session = await gateway.session(max_turns=1)
    Policy(gateway, harness, entries(harness, 2))
    await workplace.run_in(session, harness)
    assert_logbook_has(workplace, 1)
    assert 1 <= await gateway.metric('gateway_errors_total{code="max_turns_exceeded"}') <= 5
