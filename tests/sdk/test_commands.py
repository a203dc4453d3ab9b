import json
import signal
import sys

import pytest
from click.testing import CliRunner

from client_sdk import Batch
from gateway_service.cli import main
from tests.engines.scripted_sglang import ScriptedSglang
from tests.sdk.agents import CHATTING, is_running, until
from tools.support.recording import Mixture

AGENT = """
import os, pathlib, time
from client_sdk import TaskResult
from tests.sdk.agents import chat_blocking

def solve(*, session, raw_prompt, repeat_index):
    assert "GATEWAY_ADMIN_KEY" not in os.environ
    chat_blocking(session)
    while pathlib.Path(f"hold-{raw_prompt}-{repeat_index}").exists():
        time.sleep(0.05)
    assert not pathlib.Path(f"fail-{raw_prompt}").exists()
    return TaskResult(extra_info={"subgoals": [True, repeat_index == 1]})
"""
STUCK = """
import aiohttp
from client_sdk.calling import OutOfTime

async def solve(*, session, raw_prompt):
    body = {"model": "policy", "messages": [{"role": "user", "content": raw_prompt}]}
    async with aiohttp.ClientSession(headers={"Authorization": f"Bearer {session.api_key}"}) as http:
        await http.post(f"{session.base_url}/chat/completions", json=body)
    raise OutOfTime("Time is up.")
"""
RUN = ("run", "tasks.jsonl", "agent.py:solve", "-n", 2, "--reward-adapter", "client_sdk:SubgoalFraction")


@pytest.fixture
def project(cli, pytestconfig, tmp_path):
    cli.env["PYTHONPATH"] = str(pytestconfig.rootpath)
    (tmp_path / "agent.py").write_text(AGENT)
    (tmp_path / "tasks.jsonl").write_bytes(b'\xef\xbb\xbf{"raw_prompt": "a"}\r\n\r\n{"raw_prompt": "b"}')
    return tmp_path


def outcomes(path):
    episodes = Batch.load(path).episodes
    return [(one.sample["raw_prompt"], one.reward_score, one.advantage) for one in episodes]


ALL_DONE = [("a", 0.5, -0.25), ("a", 1, 0.25), ("b", 0.5, -0.25), ("b", 1, 0.25)]


@pytest.mark.parametrize("number", [signal.SIGTERM, signal.SIGKILL])
async def test_run_saves_as_it_goes_and_resumes(cli, project, client, gateway, number):
    out = project / "trajectories.jsonl"
    (project / "hold-a-0").touch()
    process = cli.start(*RUN)
    await until(lambda: out.exists() and out.read_bytes().count(b"\n") == 3 and len(gateway.engine.log) == 4)
    process.send_signal(number)
    status, output = await cli.ended(process)
    if number == signal.SIGKILL:
        (orphan,) = await client.list_sessions()
        await gateway.request("DELETE", f"/sessions/{orphan.session_id}")
        out.write_bytes(out.read_bytes() + b'{"format_version":1,"gro')
    else:
        assert (status, await client.list_sessions()) == (130, []), output
    (project / "hold-a-0").unlink()
    status, output = await cli(*RUN)
    assert (status, outcomes(out), len(gateway.engine.log)) == (0, ALL_DONE, 5), output
    assert "already has 3 episodes; 1 left" in output


async def test_run_says_why_no_episode_has_a_reward(cli, project):
    (project / "stuck.py").write_text(STUCK)
    _, output = await cli("run", "tasks.jsonl", "stuck.py:solve", "--max-context-tokens", 2)
    said = " ".join(output.split())
    assert "none ran to its end" in said and "--grader" not in said
    assert "In 2 episodes, a request did not fit the context" in said


async def test_run_says_that_a_function_ignores_the_prompt_key(cli, project):
    status, output = await cli(*RUN, "--prompt-key", "question")
    assert (status, outcomes(project / "trajectories.jsonl")) == (0, ALL_DONE), output
    assert "--prompt-key is ignored" in output


async def test_run_tries_failures_again_and_refuses_other_tasks(cli, project):
    out = project / "trajectories.jsonl"
    (project / "fail-a").touch()
    status, output = await cli(*RUN)
    assert (status, outcomes(out)) == (0, [("a", None, None)] * 2 + ALL_DONE[2:]), output
    assert "on task 1: AssertionError" in output and "--prompt-key" not in output
    failed = Batch.load(out).episodes[0]
    (project / "fail-a").unlink()
    await cli(*RUN)
    assert outcomes(out) == ALL_DONE
    episode = Batch.load(out).episodes[0]
    assert (episode.earlier_attempts[0].error, episode.run_id) == (failed.error, failed.run_id)
    (project / "tasks.jsonl").write_text('{"raw_prompt": "b"}')
    status, output = await cli(*RUN)
    assert (status, outcomes(out)) == (1, ALL_DONE)
    assert "another task" in output


async def test_run_keeps_earlier_attempts_through_a_kill_and_a_scored_failure_is_final(
    cli, project, client, gateway
):
    out = project / "trajectories.jsonl"
    (project / "tasks.jsonl").write_text('{"raw_prompt": "a"}')
    (project / "turns.py").write_text("def twice(group): return [[2 * reward] for reward in group.rewards]")
    (project / "fail-a").touch()
    assert (await cli(*RUN))[0] == 1

    (project / "hold-a-1").touch()
    process = cli.start(*RUN)
    await until(lambda: out.read_bytes().count(b"\n") == 3 and len(gateway.engine.log) == 4)
    process.kill()
    await cli.ended(process)
    (orphan,) = await client.list_sessions()
    await gateway.request("DELETE", f"/sessions/{orphan.session_id}")
    (project / "hold-a-1").unlink()

    options = ("--error-reward", -1, "--limit-reward", 0, "--max-turns", 3, "--agents", '{"policy": {}}')
    for _ in range(2):
        status, output = await cli(*RUN, *options, "--advantage", "turns.py:twice")
        assert (status, len(gateway.engine.log)) == (0, 6), output
    batch = Batch.load(out)
    assert [[one.stop_reason for one in episode.earlier_attempts] for episode in batch.episodes] == [
        ["error", "error"],
        ["error"],
    ]
    assert batch.summary()["earlier_attempts/error"] == 3
    row = batch.episodes[0].main
    assert (row.agent, row.reward_score, row.advantage, row.turns[0].advantage) == ("policy", -1, -2, -2)


@pytest.mark.parametrize(
    ("scorer", "reward"), [("b/agent.py", 2), ("b/json.py", 3), ("./agent.py", 4), ("agent", 4)]
)
async def test_run_loads_the_file_that_was_named_and_only_once(cli, project, scorer, reward):
    (project / "b").mkdir()
    (project / "agent.py").write_text(AGENT + "print('Loaded')\ndef score(): return 4")
    if scorer.startswith("b/"):
        (project / scorer).write_text(f"def score(): return {reward}")
    _, output = await cli(*RUN, "--scorer", f"{scorer}:score")
    assert {outcome[1] for outcome in outcomes(project / "trajectories.jsonl")} == {reward}, output
    assert output.count("Loaded") == 1


@pytest.mark.parametrize("scorer", ["judge.py:score", "helper:score"])
async def test_run_refuses_two_helpers_of_one_name(cli, project, scorer):
    (project / "a").mkdir()
    (project / "a/task.py").write_text("import helper\ndef solve(): pass")
    (project / "judge.py").write_text("from helper import score")
    for folder in (project, project / "a"):
        (folder / "helper.py").write_text("def score(): return 1")
    status, output = await cli("run", "tasks.jsonl", "a/task.py:solve", "--scorer", scorer)
    assert status == 1 and "has a module helper" in output


async def test_run_a_command_and_stop_it_with_ctrl_c(cli, project):
    code = """
if sys.stdin.read() == "b":
    open("pid", "w").write(str(os.getpid()))
    import time; time.sleep(600)
report(reward=1)
"""
    words = ("run", "tasks.jsonl", "--concurrency", 1, "--", sys.executable, "-S", "-c", CHATTING + code)
    process, pid = cli.start(*words), project / "pid"
    await until(lambda: pid.exists() and pid.read_text())
    assert "Another run is writing" in (await cli(*words))[1]
    process.send_signal(signal.SIGINT)
    assert (await cli.ended(process))[0] == 130
    assert outcomes(project / "trajectories.jsonl") == [("a", 1, 0)]
    assert not is_running(int(pid.read_text()))


async def test_run_fails_when_every_episode_does_and_never_writes_over_another_file(cli, project):
    status, output = await cli("run", "tasks.jsonl", "--", "false")
    assert status == 1 and "Every episode failed" in output
    tasks = (project / "tasks.jsonl").read_bytes()
    status, output = await cli("run", "tasks.jsonl", "--out", "tasks.jsonl", "--", "false")
    assert (status, (project / "tasks.jsonl").read_bytes()) == (1, tasks)


@pytest.mark.parametrize(
    ("line", "message"),
    [
        (b'{"raw_prompt": "a"', "is not JSON"),
        (b'["a"]', "must be a mapping"),
        (b'{"text": "a"}', "has no 'raw_prompt'"),
        (b'{"raw_prompt": null}', "has no 'raw_prompt'"),
        (b'{"raw_prompt": "a", "session": 1}', "has the key 'session'"),
        (b'{"raw_prompt": "\xe9"}', "is not UTF-8"),
        (b'{"raw_prompt": "\\ud83d"}', "holds half of a surrogate pair"),
        (b"[" * 100_000, "is nested too deeply"),
    ],
    ids=range(8),
)
def test_a_bad_task_is_named_before_any_work(tmp_path, monkeypatch, line, message):
    monkeypatch.chdir(tmp_path)
    (tmp_path / "tasks.jsonl").write_bytes(b'{"raw_prompt": "a"}\n\n' + line)
    result = CliRunner().invoke(main, ["run", "tasks.jsonl", "--", "true"])
    assert result.output.startswith(f"Error: Line 3 of tasks.jsonl {message}")
    assert not (tmp_path / "trajectories.jsonl").exists()


@pytest.mark.parametrize(
    ("words", "message"),
    [
        (["no-such-program"], "not on the PATH"),
        (["absent.py:solve"], "there is no file absent.py"),
        (["json:dumps"], "Line 1 of tasks.jsonl has no 'obj', which the agent needs"),
        (["json:absent"], "has no attribute 'absent'"),
        (["--sampling", "{temperature: 1}", "true"], "it is not JSON"),
        (["--sampling", '{"temperature": -1}', "true"], "sampling.temperature"),
        (["--gateway", "localhost:8000", "true"], "must look like http"),
        (["--gateway", "http://127.0.0.1:8000/v1/", "true"], "drop /v1"),
        (["mine.py"], "use mine.py:FUNCTION"),
    ],
)
def test_a_bad_argument_gives_a_message(tmp_path, monkeypatch, words, message):
    monkeypatch.chdir(tmp_path)
    monkeypatch.setattr(sys, "path", sys.path.copy())
    (tmp_path / "tasks.jsonl").write_text('{"raw_prompt": "a"}')
    result = CliRunner().invoke(main, ["run", "tasks.jsonl", *words])
    assert result.exit_code != 0 and message in result.output


async def test_session_records_a_command_and_passes_on_its_status(cli, tmp_path):
    code = (
        "print(json.dumps([name for name in os.environ if 'KEY' in name and 'GATEWAY' in name])); sys.exit(3)"
    )
    status, output = await cli("session", "--", sys.executable, "-S", "-c", CHATTING + code)
    assert (status, json.loads(output.splitlines()[0])) == (3, [])
    (path,) = tmp_path.glob("session-*.jsonl")
    (episode,) = Batch.load(path).episodes
    assert (episode.status, episode.finished, sum(episode.main.response_mask)) == ("ok", False, 3)


@pytest.mark.parametrize("command", [("run", "tasks.jsonl"), ("session",)], ids=["run", "session"])
async def test_a_command_records_from_an_adapter(cli, project, start_gateway, command):
    mixture = Mixture()
    (folder := project / "model").mkdir()
    (project / "tasks.jsonl").write_text('{"raw_prompt": "a"}')
    flags = ("--record", "routed_experts", "--record", "sampling_mask", "--sampling", '{"top_k": 5}')
    agent = (sys.executable, "-S", "-c", CHATTING)
    async with (
        ScriptedSglang(adapters=["tuned"], mixture=mixture) as engine,
        start_gateway("smollm2", engine=engine, folder=mixture.folder(folder, "smollm2")) as gateway,
    ):
        gateway.say("Hi.")
        engine.version, cli.env["GATEWAY_URL"] = "tuned-b", gateway.url
        await gateway.request("GET", "/weights")
        engine.version, flags = "tuned-c", (*flags, "--weight-version", "tuned-b")
        status, output = await cli(*command, "-o", "out.jsonl", *flags, "--adapter", "tuned", "--", *agent)
    assert status == 0, output
    assert "expect the weights 'tuned-b'" in output
    row = Batch.load(project / "out.jsonl").episodes[0].main
    assert row.routed_experts.tolist() == mixture.route(row.prompt_ids + row.response_ids).tolist()
    assert (row.turns[0].adapter, row.response_ids[0] in row.sampling_mask[0]) == ("tuned", True)


async def test_session_saves_when_it_is_told_to_stop(cli, tmp_path):
    code = "open('ready', 'w'); import time; time.sleep(600)"
    process = cli.start("session", "-o", "out.jsonl", sys.executable, "-S", "-c", CHATTING + code)
    await until((tmp_path / "ready").exists)
    process.terminate()
    assert (await cli.ended(process))[0] == 128 + signal.SIGTERM
    assert Batch.load(tmp_path / "out.jsonl").episodes[0].main.num_turns == 1


async def test_session_says_so_when_the_command_never_called(cli, tmp_path):
    status, output = await cli("session", "--", "true")
    assert (status, list(tmp_path.iterdir())) == (1, [])
    assert "no reply from the model" in output


def test_session_refuses_to_write_over_a_file(tmp_path, monkeypatch):
    monkeypatch.chdir(tmp_path)
    (tmp_path / "old.jsonl").write_text("kept")
    result = CliRunner().invoke(main, ["session", "-o", "old.jsonl", "--", "touch", "ran"])
    assert result.exit_code == 2 and "old.jsonl exists" in result.output
    assert [path.read_text() for path in tmp_path.iterdir()] == ["kept"]


@pytest.mark.parametrize("words", [("session",), ("run", "tasks.jsonl")])
async def test_max_tokens_cuts_a_reply_and_an_unscored_episode_says_so(cli, project, words):
    agent = (sys.executable, "-S", "-c", CHATTING)
    status, output = await cli(*words, "-o", "out.jsonl", "--max-tokens", 2, "--", *agent)
    assert status == 0 and "an unscored episode is not trained on" in output, output
    assert ("use another --out" in output) == ("run" in words)
    shown = CliRunner().invoke(main, ["show", str(project / "out.jsonl")]).output
    assert "1 turn, " in shown and "2 trainable, but the episode is unscored" in shown
