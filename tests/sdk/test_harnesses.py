"""Starting a harness by name, with stand-ins for the programs. tests/full/harnesses has the real ones."""

import asyncio
import json
import os
import sys
import tomllib
from pathlib import Path

import pytest
import yaml
from click.testing import CliRunner

from client_sdk import (
    Batch,
    HarnessRunner,
    InfrastructureError,
    RolloutError,
    Session,
    SetupError,
    TaskResult,
)
from client_sdk.runners.launch import Launcher
from client_sdk.runners.recipes import recipes
from gateway_service.cli import main
from tests.sdk.agents import CHATTING, is_running
from tools.support.gateway import system, user

SAMPLE = {"raw_prompt": "Hi"}
AWKWARD = "--help \"a\" 'b' {model} {prompt_file} $HOME `id` \\n é ⚓ 🚢 \x7f\x85\u2028\r\n"
TELLING = """
home = os.environ["HOME"]
paths = [os.path.join(folder, name) for folder, _, names in os.walk(home) for name in names]
files = {os.path.relpath(path, home): open(path, "rb").read().decode() for path in paths}
seen = dict(words=sys.argv[1:], stdin=sys.stdin.buffer.read().decode(), env=dict(os.environ), files=files)
print(json.dumps(seen | {"cwd": os.getcwd(), "found": os.listdir()}))
open("work.txt", "w")
"""


@pytest.fixture
def install(tmp_path, monkeypatch):
    (folder := tmp_path / "bin").mkdir()
    monkeypatch.setenv("PATH", str(folder))

    def install(program, code=TELLING):
        (folder / program).write_text(f"#!{sys.executable} -S\n{CHATTING}{code}")
        (folder / program).chmod(0o755)

    return install


@pytest.fixture
async def session(client):
    async with client.session() as session:
        yield session


@pytest.fixture
def refusal(tmp_path, monkeypatch):
    """The last line of a `run` that starts no work."""
    monkeypatch.chdir(tmp_path)

    def refusal(tasks, *words):
        Path("tasks.jsonl").write_text("\n".join(map(json.dumps, tasks)))
        result = CliRunner().invoke(main, ["run", "tasks.jsonl", "-o", "out.jsonl", *words])
        assert result.exit_code and not Path("out.jsonl").exists()
        return result.output.splitlines()[-1]

    return refusal


def tell(outcome, workdir):
    return TaskResult(reward=(workdir / "work.txt").exists(), extra_info=json.loads(outcome.stdout))


async def test_each_episode_has_a_home_and_a_folder_of_its_own(client, install, monkeypatch):
    install("codex")
    yours = ["CODEX_HOME", "CODEX_ACCESS_TOKEN", "XDG_CONFIG_HOME", "OPENROUTER_API_KEY", "OPENAI_ORG_ID"]
    yours += ["HF_TOKEN", "GH_CONFIG_DIR", "GIT_AUTHOR_NAME", "SSH_AUTH_SOCK", "ZDOTDIR", "TMUX_TMPDIR"]
    for name in [*yours, "KEPT"]:
        monkeypatch.setenv(name, "yours")

    def setup(workdir, repeat_index):
        (workdir / f"start-{repeat_index}").touch()

    runner = HarnessRunner("codex", setup=setup, grader=tell, env={"CODEX_GIVEN": "given"})
    episodes = (await client.run_batch([SAMPLE], runner, n=2)).episodes
    assert len({episode.metadata["env"]["HOME"] for episode in episodes}) == 2
    for episode in episodes:
        env = episode.metadata["env"]
        assert (episode.reward_score, episode.metadata["found"]) == (1, [f"start-{episode.repeat_index}"])
        assert [name for name in env if env[name] in ("yours", "given")] == ["KEPT", "CODEX_GIVEN"]
        assert (env["CODEX_HOME"], env["PWD"]) == (f"{env['HOME']}/.codex", episode.metadata["cwd"])
        assert not Path(env["HOME"]).exists() and not Path(env["PWD"]).exists()


DETACHING = """
import subprocess
child = subprocess.Popen(["/bin/sleep", "600"], start_new_session=True)
open("pid", "w").write(str(child.pid))
"""


@pytest.mark.parametrize("ending", ["graded", "cancelled"])
async def test_what_a_harness_leaves_running_ends_after_its_own_grader(session, install, ending):
    install("codex", DETACHING)
    grading = asyncio.Queue()

    async def grade(workdir):
        go_on = asyncio.Event()
        grading.put_nowait((int((workdir / "pid").read_text()), go_on))
        await go_on.wait()
        return TaskResult()

    async def start():
        runner = HarnessRunner("codex", grader=grade)
        task = asyncio.create_task(runner(session=session, sample_index=0, repeat_index=0, **SAMPLE))
        return task, *await asyncio.wait_for(grading.get(), 60)

    episodes = [await start(), await start()]
    for task, left, go_on in episodes:
        assert is_running(left)
        task.cancel() if ending == "cancelled" else go_on.set()
        await asyncio.wait([task])
        assert (is_running(left), task.cancelled()) == (False, ending == "cancelled")


async def test_every_recipe_can_be_filled(session, install, tmp_path):
    for name, recipe in recipes().items():
        install(recipe.command[0])
        async with Launcher(name).launch(session, tmp_path, "The task.") as launch:
            files = [path.read_text() for path in Path(launch.env["HOME"]).rglob("*") if path.is_file()]
            assert "The task." in "".join([*launch.command, launch.stdin, *files]), name


async def test_a_prompt_a_model_name_and_arguments_stay_text(client, install):
    install("codex")
    install("mini")
    sample, model = {"raw_prompt": AWKWARD + "x" * 200_000}, 'a "b" \\ 🚢'
    runner = HarnessRunner("codex", args=["{home}", "a b"], model=model, grader=tell)
    seen = (await client.run_episode(sample, runner)).result.extra_info
    assert (seen["stdin"], seen["words"][-2:]) == (sample["raw_prompt"], ["{home}", "a b"])
    assert tomllib.loads(seen["files"][".codex/config.toml"])["model"] == model
    seen = (
        await client.run_episode({"raw_prompt": AWKWARD}, HarnessRunner("mini-swe-agent", grader=tell))
    ).metadata
    assert yaml.safe_load(seen["files"]["task.yaml"]) == {"run": {"task": AWKWARD}}


@pytest.mark.parametrize(
    ("prompt", "text"),
    [
        (" /app/main.py fails", "Task:\n /app/main.py fails"),
        ([system("Be brief."), user("See /app")], "Be brief.\n\nSee /app"),
    ],
    ids=["command", "messages"],
)
async def test_a_prompt_is_one_text_and_no_command(client, install, prompt, text):
    install("kimi")
    episode = await client.run_episode({"raw_prompt": prompt}, HarnessRunner("kimi-code", grader=tell))
    assert episode.metadata["words"] == [f"--prompt={text}"]


@pytest.mark.parametrize(
    ("prompt", "message"),
    [
        ("é" * 2**16, "under 128 KiB"),
        ("a\0b", "hold no NUL"),
        (" \n", "'raw_prompt' is empty"),
        ([{"role": "assistant", "content": "Hi"}], "a message of 'assistant'"),
    ],
    ids=["long", "nul", "empty", "assistant"],
)
async def test_a_bad_prompt_is_not_the_policys_failure(client, install, refusal, prompt, message):
    install("kimi")
    episode = await client.run_episode({"raw_prompt": prompt}, HarnessRunner("kimi-code", grader=tell))
    assert message in episode.error and episode.stop_reason == "done"
    said = refusal([SAMPLE, {"raw_prompt": prompt}], "--harness", "kimi-code")
    assert message in said and "Line 2" in said


@pytest.mark.parametrize("words", [["agent.py"], ["agent.py:solve"], ["--", "python", "agent.py"]])
def test_run_refuses_a_second_agent(install, refusal, words):
    install("codex")
    assert "Give either --harness or " in refusal([SAMPLE], "--harness", "codex", *words)


async def test_too_short_a_context_ends_the_whole_call(client, install):
    install("hermes")
    with pytest.raises(SetupError, match="needs a context of 64,000 tokens, and the session has 40,960"):
        await client.run_batch([SAMPLE], HarnessRunner("hermes"), max_context_tokens=40_960)


def capped(tokens):
    return {"sampling": {"max_tokens": tokens}}


@pytest.mark.parametrize(
    ("options", "context", "output"),
    [
        ({}, 131_072, 32_000),
        ({"max_context_tokens": 1000}, 1000, 250),
        ({"max_context_tokens": 1000} | capped(900), 1000, 500),
        ({"agents": {"judge": capped(60_000), "policy": capped(40_000)}}, 131_072, 40_000),
        ({"agents": {"judge": capped(10), "*": {}}} | capped(40_000), 131_072, 40_000),
    ],
)
async def test_a_harness_is_told_the_sessions_limits(client, install, tmp_path, options, context, output):
    install("opencode")
    async with (
        client.session(**options) as session,
        Launcher("opencode").launch(session, tmp_path, "Hi") as launch,
    ):
        settings = json.loads(Path(launch.env["HOME"], ".config/opencode/opencode.json").read_text())
    limit = settings["provider"]["gateway"]["models"]["policy"]["limit"]
    assert limit == {"context": context, "output": output}


async def test_a_harness_can_neither_read_the_sample_nor_write_its_reward(client, install):
    install(
        "codex",
        "sys.exit(str([name for name in os.environ if name.endswith('_FILE') and 'ROLLOUT' in name]))",
    )
    episode = await client.run_episode(SAMPLE, HarnessRunner("codex"))
    assert "The harness exited with status 1\n['ROLLOUT_PROMPT_FILE']" in episode.error


async def test_a_crash_keeps_both_streams_without_their_colours(client, install):
    install("codex", r"print('\x1b[31mOut of turns\x1b[0m'); sys.exit('Unknown model')")
    episode = await client.run_episode(SAMPLE, HarnessRunner("codex", grader=lambda: TaskResult(reward=0)))
    assert episode.metadata["agent_output"] == "Out of turns\nUnknown model"


def test_run_names_the_flag_for_harbors_tasks(install, tmp_path):
    install("codex")
    for name in ("task.toml", "instruction.md"):
        (tmp_path / name).touch()
    result = CliRunner().invoke(main, ["run", str(tmp_path), "--harness", "codex"])
    assert result.exit_code and "Run them with --harbor-agent." in result.output


async def test_a_grading_command_stays_in_your_folder_and_home(client, install):
    install("codex")
    code = """import json, os
seen = {"places": [os.getcwd(), os.environ["HOME"]], "work": os.listdir(os.environ["ROLLOUT_WORKDIR"])}
json.dump({"extra_info": seen}, open(os.environ["ROLLOUT_RESULT_FILE"], "w"))"""
    episode = await client.run_episode(SAMPLE, HarnessRunner("codex", grader=[sys.executable, "-Sc", code]))
    assert episode.metadata == {"places": [str(Path.cwd()), os.environ["HOME"]], "work": ["work.txt"]}


async def test_a_session_that_does_not_answer_is_the_infrastructures_failure(gateway, install):
    install("codex")
    gone = Session("gone", f"{gateway.url}/sessions/gone/v1", f"{gateway.url}/sessions/gone", "key")
    with pytest.raises(InfrastructureError, match="Cannot learn the context length"):
        await HarnessRunner("codex")(session=gone, sample_index=0, repeat_index=0, **SAMPLE)


@pytest.mark.parametrize(
    ("name", "options", "kind", "message"),
    [
        ("claude", {}, ValueError, "no harness 'claude'. Choose from: .*claude-code, .*codex, "),
        ("opencode", {}, RolloutError, "no opencode on the PATH. Run: npm install -g opencode-ai$"),
        ("codex", {"env": {"PATH": "/nowhere"}}, RolloutError, "no codex on the PATH"),
        ("codex", {"args": "--oss"}, TypeError, "args is a list"),
        ("codex", {"model": ""}, ValueError, "must be printable text"),
        ("codex", {"model": "{env:HOME}"}, ValueError, "text with no {"),
        ("codex", {"grader": "grade.py:grade"}, TypeError, "A grader is a function"),
        ("codex", {"cwd": "."}, TypeError, "cwd"),
        ("codex", {"setup": ["make"]}, TypeError, "setup must be a function"),
        ("codex", {"prompt_key": None}, ValueError, "needs a prompt"),
    ],
)
def test_a_mistake_is_named_before_any_work(install, name, options, kind, message):
    install("codex")
    with pytest.raises(kind, match=message):
        HarnessRunner(name, **options)


async def test_session_passes_words_on_to_a_harness_in_your_folder(install, cli, tmp_path):
    install("codex")
    flags = ["--harness", "codex", "--harness-model", "solver", "-o", "out.jsonl"]
    status, output = await cli("session", *flags, "--", "--search", "Hi")
    seen = json.loads(output.splitlines()[0])
    assert (status, seen["cwd"], seen["words"][1:]) == (0, str(tmp_path), ["--search", "Hi"])
    assert tomllib.loads(seen["files"][".codex/config.toml"])["model"] == "solver"
    assert not Path(seen["env"]["HOME"]).exists() and "GATEWAY_ADMIN_KEY" not in seen["env"]
    assert Batch.load(tmp_path / "out.jsonl").episodes[0].main.num_turns == 1


@pytest.mark.parametrize(
    ("words", "message"),
    [
        ([], "Give a command after --, or a --harness."),
        (["--harness-model", "solver", "true"], "--harness-model needs a --harness."),
        (["--harness", "codex"], "Run: npm install -g @openai/codex"),
        (["--harness", "codex", "-p", "Hi"], "own options go after --."),
        (["--harness", "kodex"], "Choose from: "),
    ],
)
def test_session_names_a_mistake(install, tmp_path, monkeypatch, words, message):
    monkeypatch.chdir(tmp_path)
    result = CliRunner().invoke(main, ["session", *words])
    assert result.exit_code and message in result.output.splitlines()[-1]
