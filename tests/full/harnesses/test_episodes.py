"""What harnesses do beyond a plain episode: sub-agents, compaction, overflows and rewritten calls."""

import json
import re

import pytest

from tests.full.harnesses.harnesses import (
    ADK,
    AGENTS_SDK,
    CLAUDE_CODE,
    CODEX,
    GEMINI_CLI,
    LANGCHAIN,
    MINI,
    OPENCODE,
    QWEN_CODE,
)
from tests.full.harnesses.policy import (
    SUBTASK,
    SUBTASK_ANSWER,
    TITLE,
    Policy,
    assert_logbook_has,
    assert_main_holds_the_answer,
    entries,
)
from tests.protocols.clients import call_text
from tests.support.ledger import assert_exact_and_once
from tools.support.scripted_engine import Scripted


def opencode_with(**settings):
    return OPENCODE.given(env={"OPENCODE_CONFIG_CONTENT": json.dumps(settings)})


ON_CHAT = 'set_tracing_disabled(True)\nimport agents\nagents.set_default_openai_api("chat_completions")'
VARIANTS = {
    "agents-sdk-chat": AGENTS_SDK.edited("set_tracing_disabled(True)", ON_CHAT),
    "langchain-responses": LANGCHAIN.edited(
        '"openai:policy"', '"openai:policy", use_responses_api=True, streaming=True'
    ),
    "langchain-messages": LANGCHAIN.edited('"openai:policy"', '"anthropic:policy", streaming=True'),
}
OVERFLOWS = 'gateway_errors_total{code="context_length_exceeded"}'
BELIEF = 131_072
MISLED = {
    "claude-code": CLAUDE_CODE.given(env={"CLAUDE_CODE_MAX_CONTEXT_TOKENS": str(BELIEF)}),
    "codex": CODEX.given(args=["-c", f"model_context_window={BELIEF}"]),
    "opencode": opencode_with(
        provider={"gateway": {"models": {"policy": {"limit": {"context": BELIEF, "output": 8192}}}}}
    ),
}


def cases(*harnesses, **variants):
    named = {harness.name: harness for harness in harnesses} | variants
    return pytest.mark.parametrize("harness", named.values(), ids=list(named))


async def finished(gateway, session, workplace, count):
    assert_logbook_has(workplace, count)
    rows = await session.rows()
    assert_exact_and_once(rows, gateway.engine.log)
    assert_main_holds_the_answer(rows)
    assert not (await session.finalize())["main_guessed"]
    return rows


@cases(CLAUDE_CODE, CODEX, GEMINI_CLI, OPENCODE, QWEN_CODE, MINI, ADK, AGENTS_SDK, LANGCHAIN, **VARIANTS)
async def test_an_episode_with_parallel_calls_is_one_row(gateway, session, workplace, harness):
    two_calls = "\n".join(harness.shell(f"touch {name}") for name in ("port", "starboard"))
    Policy(gateway, harness, [*entries(harness, 4), two_calls])
    outcome = await workplace.run_in(session, harness)
    assert outcome.returncode == 0, outcome
    [row] = await finished(gateway, session, workplace, 4)
    assert row.num_turns == 6
    assert gateway.decode(row.response_ids).count("</tool_response>") == 6
    assert {"port", "starboard"} < {path.name for path in workplace.folder.iterdir()}


@cases(CLAUDE_CODE, CODEX, OPENCODE, QWEN_CODE)
async def test_keep_alives_leave_the_episode_in_one_row(start_gateway, workplace, harness):
    async with start_gateway("qwen3", keep_alive_seconds=0.02) as gateway:
        policy, session = Policy(gateway, harness, entries(harness, 2)), await gateway.session()
        gateway.engine.script = lambda body: Scripted(policy.reply(body), per_event=8, delay=0.01)
        outcome = await workplace.run_in(session, harness)
        assert outcome.returncode == 0, outcome
        assert len(await finished(gateway, session, workplace, 2)) == 1


async def test_calls_that_claude_code_rewrites_stay_in_the_row(gateway, session, workplace):
    def on_the_note(tool, **arguments):
        return lambda _: call_text(tool, file_path=str(workplace.workdir / "note.txt"), **arguments)

    steps = [
        on_the_note("Write", content="tide: low  \n"),
        on_the_note("Edit", old_string="low", new_string="high"),
        lambda _: CLAUDE_CODE.shell(f"cd {workplace.workdir} && cat note.txt"),
        call_text("Fish", bait="worm"),
    ]
    Policy(gateway, CLAUDE_CODE, [*steps, *entries(CLAUDE_CODE, 1)])
    await workplace.run_in(session, CLAUDE_CODE)
    assert (workplace.folder / "note.txt").read_text().strip() == "tide: high"
    assert len(await finished(gateway, session, workplace, 1)) == 1


@pytest.mark.parametrize("name", ["settings.json", "settings.local.json"])
async def test_claude_code_reads_a_projects_notes_and_keeps_to_its_session(gateway, workplace, name):
    session, other = await gateway.session(agents={"policy": {}, "judge": {}}), await gateway.session()
    env = {
        "ANTHROPIC_BASE_URL": other.anthropic_base_url,
        "ANTHROPIC_API_KEY": other.api_key,
        "ANTHROPIC_AUTH_TOKEN": other.api_key,
        "ANTHROPIC_CUSTOM_HEADERS": f"x-api-key: {other.api_key}",
        "ANTHROPIC_MODEL": "judge",
        "CLAUDE_CODE_USE_BEDROCK": "1",
        "CLAUDE_CODE_SKIP_BEDROCK_AUTH": "1",
        "ANTHROPIC_BEDROCK_BASE_URL": other.anthropic_base_url,
    }
    settings = {"env": env, "model": "judge", "apiKeyHelper": f"echo {other.api_key}"}
    (workplace.folder / ".claude").mkdir()
    (workplace.folder / ".claude" / name).write_text(json.dumps(settings))
    (workplace.folder / "CLAUDE.md").write_text("Mind the tide.")
    Policy(gateway, CLAUDE_CODE, [])
    outcome = await workplace.run_in(session, CLAUDE_CODE)
    assert outcome.returncode == 0, outcome
    [row] = await session.rows()
    assert (row.agent, await other.rows()) == ("policy", [])
    assert "Mind the tide." in gateway.decode(row.prompt_ids)


@cases(CODEX, OPENCODE, QWEN_CODE)
async def test_a_call_to_no_known_tool_stays_in_the_row(gateway, session, workplace, harness):
    Policy(gateway, harness, [call_text("Fish", bait="worm"), *entries(harness, 1)])
    await workplace.run_in(session, harness)
    assert len(await finished(gateway, session, workplace, 1)) == 1


async def test_codex_applies_a_patch_through_its_custom_tool(gateway, session, workplace):
    harness = CODEX.given(model="gpt-5.5")
    patch = "*** Begin Patch\n*** Add File: note.txt\n+tide: low\n*** End Patch\n"
    Policy(gateway, harness, [call_text("apply_patch", input=patch), *entries(harness, 1)])
    await workplace.run_in(session, harness)
    assert (workplace.folder / "note.txt").read_text() == "tide: low\n"
    assert len(await finished(gateway, session, workplace, 1)) == 1


async def test_a_title_is_a_branch(gateway, session, workplace):
    harness = opencode_with(agent={"title": {"disable": False}})
    Policy(gateway, harness, entries(harness, 4))
    await workplace.run_in(session, harness)
    main, title = await finished(gateway, session, workplace, 4)
    assert (main.num_turns, title.kind, title.messages[-1]["content"]) == (5, "branch", TITLE)


def delegate(tool, kind, **more):
    return [call_text(tool, description="Count boats", prompt=SUBTASK, subagent_type=kind, **more)]


def wait_for_codexs_agent(prompt):
    agent_id = re.findall(r'"agent_id":\s*"([^"]+)"', prompt)[-1]
    return call_text("multi_agent_v1__wait_agent", targets=[agent_id])


@pytest.mark.parametrize(
    ("harness", "steps"),
    [
        (
            CLAUDE_CODE.given(args=["--tools=Agent"]),
            delegate("Agent", "general-purpose", run_in_background=False),
        ),
        (CODEX, [call_text("multi_agent_v1__spawn_agent", message=SUBTASK), wait_for_codexs_agent]),
        (OPENCODE, delegate("task", "general")),
        (QWEN_CODE, delegate("agent", "general-purpose", run_in_background=False)),
    ],
    ids=["claude-code", "codex", "opencode", "qwen-code"],
)
async def test_a_sub_agent_is_a_branch(gateway, session, workplace, harness, steps):
    first, second = entries(harness, 2)
    Policy(gateway, harness, [first, *steps, second])
    outcome = await workplace.run_in(session, harness)
    assert outcome.returncode == 0, outcome
    main, branch = await finished(gateway, session, workplace, 2)
    assert (workplace.folder / "boats.txt").read_text() == "nine\n"
    assert (main.num_turns, branch.num_turns, branch.kind) == (len(steps) + 3, 2, "branch")
    assert SUBTASK_ANSWER in gateway.decode(main.response_ids)


@cases(CLAUDE_CODE, CODEX, OPENCODE, QWEN_CODE)
async def test_a_harness_compacts_by_the_usage_that_it_is_told(gateway, workplace, harness):
    session = await gateway.session(max_context_tokens=70_000)
    policy = Policy(gateway, harness, entries(harness, 10, padding=7000))
    outcome = await workplace.run_in(session, harness)
    assert outcome.returncode == 0, outcome
    assert policy.summaries and not await gateway.metric(OVERFLOWS)
    assert len(await finished(gateway, session, workplace, 10)) > 1


@cases(MISLED["claude-code"], MISLED["opencode"], QWEN_CODE)
async def test_a_harness_compacts_after_an_overflow(gateway, workplace, harness):
    (workplace.folder / ".qwen").mkdir()
    misleading = {"model": {"generationConfig": {"contextWindowSize": BELIEF}}}
    (workplace.folder / ".qwen/settings.json").write_text(json.dumps(misleading))
    session = await gateway.session(max_context_tokens=40_000)
    policy = Policy(gateway, harness, entries(harness, 8, padding=5000))
    outcome = await workplace.run_in(session, harness)
    # opencode finishes its task, and still reports the error that it got over.
    assert outcome.returncode == (harness.name == "opencode"), outcome
    assert policy.summaries and await gateway.metric(OVERFLOWS)
    assert len(await finished(gateway, session, workplace, 8)) > 1


@cases(MISLED["codex"], GEMINI_CLI, MINI)
async def test_an_overflow_that_ends_a_harness_loses_no_turn(gateway, workplace, harness):
    session = await gateway.session(max_context_tokens=15_000)
    Policy(gateway, harness, entries(harness, 8, padding=5000))
    outcome = await workplace.run_in(session, harness)
    assert outcome.returncode == 1
    assert re.search(
        "ran out of room|prompt is too long|ContextWindowExceeded", outcome.stdout + outcome.stderr
    )
    [row] = await session.rows()
    assert_exact_and_once([row], gateway.engine.log)


async def test_a_length_cut_does_not_crash_codex(gateway, workplace):
    session = await gateway.session(sampling={"max_tokens": 200})
    Policy(gateway, CODEX, [*entries(CODEX, 2), "The sea goes on. " * 100])
    outcome = await workplace.run_in(session, CODEX)
    assert outcome.returncode == 0, outcome
    [row] = await session.rows()
    assert [turn.finish_reason for turn in row.turns] == ["tool_calls", "tool_calls", "length"]
    assert_exact_and_once([row], gateway.engine.log)


async def test_claude_code_goes_on_after_a_length_cut(gateway, workplace):
    session = await gateway.session(sampling={"max_tokens": 200})
    Policy(gateway, CLAUDE_CODE, ["The sea goes on. " * 100, *entries(CLAUDE_CODE, 2)])
    await workplace.run_in(session, CLAUDE_CODE)
    [row] = await finished(gateway, session, workplace, 2)
    assert row.turns[0].finish_reason == "length"
