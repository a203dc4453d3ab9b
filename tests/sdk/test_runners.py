import asyncio
import json
import sys
from contextlib import asynccontextmanager
from decimal import Decimal
from pathlib import Path

import numpy as np
import pytest
from aiohttp import web
from aiohttp.test_utils import TestServer

from client_sdk import CommandRunner, HttpRunner, Session, TaskResult
from client_sdk.runners import run_command
from tests.sdk.agents import ADMIN_KEY, CHATTING, chat, is_running, until

SAMPLE = {"raw_prompt": "Hi"}


def python(code, *arguments):
    return [sys.executable, "-S", "-c", CHATTING + code, *arguments]


async def test_a_command_gets_its_prompt_as_data_and_reports_in_a_file(client, tmp_path):
    prompt = "$(touch marker) `touch marker`; é\r\n" + "x" * 300_000
    code = """
prompts = [sys.stdin.buffer.read(), open(sys.argv[1], "rb").read()]
sample = json.load(open(os.environ["ROLLOUT_SAMPLE_FILE"]))
intact = prompts == [sample["raw_prompt"].encode()] * 2
report(reward=intact, finished=True, extra_info={"level": sample["level"]})
sys.exit(1)
"""
    runner = CommandRunner(python(code, "{prompt_file}"), cwd=tmp_path)
    episode = await client.run_episode({"raw_prompt": prompt, "level": np.int64(3)}, runner)
    assert episode.result == TaskResult(1, None, True, {"level": 3})
    assert list(tmp_path.iterdir()) == []


async def test_a_command_never_inherits_the_admin_key(client, monkeypatch):
    secrets = {
        "MY_HEADER": f"Bearer {ADMIN_KEY}",
        "GATEWAY_REDIS": "redis://:secret@x",
        "ANTHROPIC_AUTH_TOKEN": "t",
    }
    for name, value in (secrets | {"OPENAI_API_KEY": "sk-real", "KEPT": "yes"}).items():
        monkeypatch.setenv(name, value)
    code = "report(extra_info={name: os.environ.get(name) for name in sys.argv[1:]})"
    command = python(code, *secrets, "OPENAI_API_KEY", "ANTHROPIC_API_KEY", "KEPT")
    seen = (await client.run_episode(SAMPLE, CommandRunner(command))).metadata
    assert [seen[name] for name in (*secrets, "KEPT")] == [None, None, None, "yes"]
    assert seen["OPENAI_API_KEY"] == seen["ANTHROPIC_API_KEY"] != "sk-real"
    assert (await client.run_episode(SAMPLE, CommandRunner(command, inherit_env=False))).metadata[
        "KEPT"
    ] is None


@pytest.mark.parametrize("given", [None, "GEMINI_API_KEY", "GOOGLE_API_KEY", "GOOGLE_GEMINI_BASE_URL"])
async def test_a_gemini_model_that_env_names_is_not_the_policy(monkeypatch, given):
    yours = dict.fromkeys(["GEMINI_API_KEY", "GOOGLE_API_KEY", "GOOGLE_GEMINI_BASE_URL"], "yours")
    monkeypatch.setattr("os.environ", yours)
    session, env = Session("id", "session/v1", "session", "key"), {given: "judge"} if given else {}
    lines = (await run_command(["/usr/bin/env"], session, env=env)).stdout.splitlines()
    seen = dict(line.split("=") for line in lines if line.startswith("G"))
    assert seen == (yours | env if given else {"GEMINI_API_KEY": "key", "GOOGLE_GEMINI_BASE_URL": "session"})
    assert "OPENAI_API_KEY=key" in lines


@pytest.mark.parametrize(
    ("content", "message"),
    [
        (b'{"reward": NaN}', "must be finite"),
        (b'{"score": 1}', "unknown key 'score'"),
        (b"1.0", "not a JSON object"),
        (b"", "Expecting value"),
        ('{"reward": 1}'.encode("utf-16"), "not UTF-8"),
        (b'\xef\xbb\xbf{"reward": 1}\r\n', None),
    ],
)
async def test_result_files(client, content, message):
    command = python(f"open(os.environ['ROLLOUT_RESULT_FILE'], 'wb').write({content!r})")
    episode = await client.run_episode(SAMPLE, CommandRunner(command))
    assert episode.reward_score == (None if message else 1)
    assert message is None or message in episode.error


async def test_without_a_result_the_exit_status_decides(client):
    quiet = await client.run_episode(SAMPLE, CommandRunner(python("print('x' * 3_000_000)")))
    assert (quiet.status, quiet.result) == ("ok", TaskResult())
    crashed = await client.run_episode(SAMPLE, CommandRunner(python("sys.exit('out of cheese')")))
    assert crashed.error == "RuntimeError: The command exited with status 1\nout of cheese"
    assert "prompt_key" in (await client.run_episode({"text": "Hi"}, CommandRunner(python("")))).error


WORKING = """
assert "ROLLOUT_SAMPLE_FILE" not in os.environ and "ROLLOUT_RESULT_FILE" not in os.environ
open(os.environ["ROLLOUT_WORKDIR"] + "/answer", "w").write("4")
print(2)
sys.exit(3)
"""
GRADING = """
import json, os, sys
given = open(os.environ["ROLLOUT_WORKDIR"] + "/answer").read() + input() + os.environ["ROLLOUT_EXIT_STATUS"]
answer = json.load(open(os.environ["ROLLOUT_SAMPLE_FILE"]))["answer"]
open(os.environ["ROLLOUT_RESULT_FILE"], "w").write(json.dumps({"reward": given == answer}))
"""


def grade(*, outcome, workdir, answer):
    return TaskResult(
        f"{(workdir / 'answer').read_text()}{outcome.stdout.strip()}{outcome.returncode}" == answer
    )


@pytest.mark.parametrize("grader", [grade, [sys.executable, "-S", "-c", GRADING]])
async def test_a_grader_sees_the_work_and_the_agent_does_not_see_the_answer(client, grader):
    episode = await client.run_episode(
        SAMPLE | {"answer": "423"}, CommandRunner(python(WORKING), grader=grader)
    )
    assert (episode.error, episode.reward_score) == (None, 1)


async def test_a_graded_agents_crash_is_kept_and_warned_of(client, caplog):
    runner = CommandRunner(python("import nosuch"), grader=lambda: TaskResult(0, extra_info={"case": 7}))
    episode = await client.run_episode(SAMPLE, runner)
    assert (episode.status, episode.reward_score) == ("ok", 0)
    assert (episode.metadata["case"], episode.metadata["agent_exit_status"]) == (7, 1)
    assert episode.metadata["agent_output"].endswith("No module named 'nosuch'")
    assert "exited with status 1" in caplog.text and "nosuch" in caplog.text


@pytest.mark.parametrize(
    ("grader", "cause"),
    [(lambda: TaskResult(0), "no reply from the model"), (["false"], "The grader exited with status 1")],
)
async def test_a_graded_agents_crash_is_in_the_error(client, grader, cause):
    runner = CommandRunner(["sh", "-c", "echo no such file >&2; exit 2"], grader=grader)
    episode = await client.run_episode(SAMPLE, runner)
    assert episode.status == "failed" and cause in episode.error.splitlines()[0]
    assert "The agent exited with status 2\nno such file" in episode.error


TELLING = """
import json, os
names = [name for name in os.environ if name.startswith(("OPENAI_", "ANTHROPIC_", "ROLLOUT_SESSION", "MY_"))]
sample = json.load(open(os.environ["ROLLOUT_SAMPLE_FILE"]))
told = {"variables": {name: os.environ[name] for name in names}, "sample": sample}
json.dump({"extra_info": told}, open(os.environ["ROLLOUT_RESULT_FILE"], "w"))
"""
TELLING_GRADER = [sys.executable, "-S", "-c", TELLING]


async def test_a_grader_keeps_the_users_variables_and_gets_none_of_the_sessions(client, monkeypatch):
    own = {"OPENAI_API_KEY": "judge", "ANTHROPIC_AUTH_TOKEN": "token"}
    monkeypatch.setattr("os.environ", own | {"MY_ADMIN_KEY": ADMIN_KEY})
    given = {"OPENAI_BASE_URL": "the judge's"}
    episode = await client.run_episode(SAMPLE, CommandRunner(python(""), grader=TELLING_GRADER, env=given))
    assert episode.metadata["variables"] == own | given


async def test_a_grader_gets_the_sample_exactly(client):
    path, big = "/data/" + "x" * 300, 10**30 + 1
    sample = SAMPLE | {"path": Path(path), "deep": {"a": (big, 0.1, None, np.array([[1, 2]]))}}
    episode = await client.run_episode(sample, CommandRunner(python(""), grader=TELLING_GRADER))
    assert episode.metadata["sample"] == SAMPLE | {"path": path, "deep": {"a": [big, 0.1, None, [[1, 2]]]}}


CYCLE = []
CYCLE.append(CYCLE)


@pytest.mark.parametrize(
    "value",
    [Decimal("3.14"), b"x", {1}, {1: 2}, float("nan"), "\ud83d", np.datetime64(1, "ns"), CYCLE],
    ids=range(8),
)
async def test_a_value_that_json_would_change_is_named_before_the_agent_runs(client, gateway, value):
    async def handler(request):
        return web.json_response({"reward": 0})

    async with service(handler) as url:
        for key, runner in [
            ("answer", CommandRunner(python(""))),
            ("answer", CommandRunner(python(""), grader=TELLING_GRADER)),
            ("raw_prompt", CommandRunner(python(""), grader=grade)),
            ("answer", HttpRunner(url)),
        ]:
            episode = await client.run_episode(SAMPLE | {key: [value]}, runner)
            assert episode.error.startswith(f"ValueError: sample[{key!r}]")
    assert gateway.engine.log == []


SPAWNING = """
import signal, subprocess, time
signal.signal(signal.SIGTERM, signal.SIG_IGN)
children = [subprocess.Popen(["sleep", "600"], start_new_session=own == "own") for own in sys.argv[2:]]
with open(sys.argv[1] + ".tmp", "w") as file:
    json.dump([os.getpid(), *(child.pid for child in children)], file)
os.rename(sys.argv[1] + ".tmp", sys.argv[1])
"""


async def test_cancelling_ends_every_process_even_those_that_resist(client, tmp_path):
    pids = tmp_path / "pids"
    runner = CommandRunner(python(SPAWNING + "time.sleep(600)", pids, "same", "own"))
    task = asyncio.create_task(client.run_episode(SAMPLE, runner))
    await until(pids.exists)
    task.cancel()
    await asyncio.wait([task])
    await until(lambda: not any(map(is_running, json.loads(pids.read_text()))))


async def test_a_timeout_ends_the_command(client, tmp_path):
    pids = tmp_path / "pids"
    runner = CommandRunner(["sh", "-c", 'sleep 600 & echo $$ $! > "$0"; wait', pids])
    assert (await client.run_episode(SAMPLE, runner, timeout=1.5)).status == "timeout"
    await until(lambda: not any(is_running(int(pid)) for pid in pids.read_text().split()))


async def test_a_child_left_in_the_background_is_ended(client, tmp_path):
    pids = tmp_path / "pids"
    assert (await client.run_episode(SAMPLE, CommandRunner(python(SPAWNING, pids, "same")))).status == "ok"
    await until(lambda: not any(map(is_running, json.loads(pids.read_text()))))


def test_a_command_is_never_a_shell_line():
    with pytest.raises(TypeError, match="is a list"):
        CommandRunner("python agent.py")


@asynccontextmanager
async def service(handler):
    app = web.Application()
    app.router.add_post("/solve", handler)
    async with TestServer(app) as server:
        yield str(server.make_url("/solve"))


async def test_a_service_gets_the_session_and_the_sample(client):
    async def handler(request):
        body = await request.json()
        await chat(Session(**body.pop("session")))
        return web.json_response(
            {"reward": 1, "extra_info": body | {"key": request.headers["Authorization"]}}
        )

    async with service(handler) as url:
        runner = HttpRunner(url, headers={"Authorization": "theirs"})
        episode = await client.run_episode(SAMPLE, runner, sample_index=4)
    assert episode.metadata == {
        "sample": SAMPLE,
        "sample_index": 4,
        "repeat_index": 0,
        "key": "theirs",
        "reward": 1,
    }


@pytest.mark.parametrize(
    ("status", "body", "attempts", "message"),
    [
        (503, b"busy", 2, "answered 503: busy"),
        (500, b"bug", 1, "answered 500: bug"),
        (200, b"<html>", 1, "is not a result"),
        (200, b" " * (17 * 2**20), 1, "over 16 MiB"),
    ],
    ids=range(4),
)
async def test_a_service_that_fails(client, status, body, attempts, message):
    async def handler(request):
        return web.Response(status=status, body=body)

    async with service(handler) as url:
        episode = await client.run_episode(SAMPLE, HttpRunner(url), retries=1)
    assert (episode.status, episode.attempts) == ("failed", attempts)
    assert message in episode.error
