"""The trainers' data sets and each kind of task file, through `run` and the SDK."""

import asyncio
import io
import json
import sys
from base64 import b64encode
from datetime import datetime
from decimal import Decimal
from inspect import Parameter, Signature

import pyarrow as pa
import pyarrow.parquet as pq
import pytest
from aiohttp import web
from click.testing import CliRunner
from PIL import Image

from client_sdk import Batch, CommandRunner, TaskResult, load_tasks
from client_sdk.commands import run as run_command
from client_sdk.layouts import prompt_text
from gateway_service.cli import main
from tests.sdk.agents import ADMIN_KEY, CHATTING, chat
from tests.sdk.test_runners import service

MESSAGES = [{"role": "system", "content": "Be brief."}, {"role": "user", "content": "6 times 7?"}]
VERL = {
    "data_source": "openai/gsm8k",
    "prompt": MESSAGES,
    "ability": "math",
    "reward_model": {"style": "rule", "ground_truth": "42"},
    "extra_info": {"split": "train", "index": 3},
}
SLIME = {"prompt": MESSAGES, "label": "42", "metadata": {"data_source": "openai/gsm8k", "index": 3}}
AGENT = """
from client_sdk import TaskResult
from tests.sdk.agents import chat

async def solve(*, session, raw_prompt):
    await chat(session)
    return TaskResult(1, extra_info={"got": raw_prompt})

async def check(*, session, raw_prompt, ground_truth):
    raise AssertionError

def score(data_source, ground_truth, extra_info):
    return [data_source, ground_truth, extra_info["index"]] == ["openai/gsm8k", "42", 3]
"""


def save(path, rows):
    if path.suffix == ".parquet":
        pq.write_table(pa.Table.from_pylist(rows), path)
    elif path.suffix == ".json":
        path.write_text(json.dumps(rows))
    elif path.suffix == ".jsonl":
        path.write_text("\n".join(map(json.dumps, rows)))
    else:
        separator = {".csv": ",", ".tsv": "\t"}[path.suffix]
        path.write_text("\n".join(map(separator.join, [rows[0], *(row.values() for row in rows)])))
    return path


@pytest.fixture
def run(gateway, client, tmp_path, monkeypatch):
    """In a thread, which is quicker than a process but takes no signals."""
    monkeypatch.chdir(tmp_path)
    monkeypatch.setattr(sys, "path", sys.path.copy())
    monkeypatch.setattr(run_command, "_until_signal", lambda work: work)
    (tmp_path / "layout_agent.py").write_text(AGENT)
    env = {"GATEWAY_URL": gateway.url, "GATEWAY_ADMIN_KEY": ADMIN_KEY}

    async def run(name, rows, *words):
        save(tmp_path / name, rows)
        result = await asyncio.to_thread(CliRunner().invoke, main, ["run", name, *words], env=env)
        return result.output if result.exit_code else Batch.load("trajectories.jsonl").episodes

    return run


@pytest.mark.parametrize(("name", "row"), [("verl.parquet", VERL), ("slime.jsonl", SLIME)])
async def test_a_trainers_file_reaches_each_kind_of_agent_and_the_scorer(run, tmp_path, name, row):
    async def handler(request):
        body = await request.json()
        assert body["sample"].keys() == row.keys()
        await chat(type("Session", (), body["session"]))
        return web.json_response({"extra_info": {"got": body["sample"]["prompt"]}})

    command = [
        "--",
        sys.executable,
        "-S",
        "-c",
        CHATTING + "report(extra_info={'got': json.load(sys.stdin)})",
    ]
    if name.endswith(".parquet"):
        row = row | {"added": datetime(2024, 2, 1), "price": Decimal("1.50"), "file": b"\xff"}
    async with service(handler) as url:
        for agent in (["layout_agent.py:solve"], [url], command):
            [episode] = await run(name, [row], "--scorer", "layout_agent.py:score", *agent)
            assert (episode.reward_score, episode.metadata.get("got")) == (1, MESSAGES), episode.error
            assert episode.sample.keys() == row.keys()
            (tmp_path / "trajectories.jsonl").unlink()


@pytest.mark.parametrize("suffix", [".json", ".csv", ".tsv", ".parquet"])
async def test_a_run_resumes_from_each_format_and_takes_prompt_for_raw_prompt(run, gateway, suffix):
    rows = [{"prompt": text, "id": "007"} for text in "abc"]
    if suffix == ".parquet":
        odd = {"at": datetime(2024, 2, 1), "price": Decimal("1.50"), "file": b"\xff" * 999, "x": float("nan")}
        rows = [row | odd for row in rows]
    await run("t" + suffix, rows[:2], "layout_agent.py:solve")
    episodes = await run("t" + suffix, rows, "layout_agent.py:solve")
    assert [(one.metadata["got"], one.sample["id"]) for one in episodes] == [(text, "007") for text in "abc"]
    assert len(gateway.engine.log) == 3
    assert "another task" in await run("t" + suffix, rows[::-1], "layout_agent.py:solve")


async def test_a_resumed_run_tells_apart_files_that_differ_only_in_the_middle(run):
    rows = [{"prompt": "a", "file": bytes(500) + middle + bytes(500)} for middle in (b"1", b"2")]
    await run("t.parquet", rows[:1], "layout_agent.py:solve")
    assert "another task" in await run("t.parquet", rows[::-1], "layout_agent.py:solve")


@pytest.mark.parametrize(
    ("name", "row", "message"),
    [
        ("t.csv", {"prompt": "", "label": "Total: 1"}, "Line 2 of t.csv has an empty prompt"),
        ("t.csv", {"prompt": "[{'role': 'user'}]", "label": "1"}, "has messages as Python prints them"),
        ("t.jsonl", {"prompt": "a", "answer": "1", "metadata": {}}, "are ['prompt', 'answer', 'metadata']."),
        ("t.jsonl", {"prompt": "a", "reward_model": '{"ground_truth": 1}'}, "has no 'ground_truth'"),
        ("t.parquet", SLIME | {"label": None}, "Row 1 of t.parquet has no 'ground_truth'"),
        ("t.json", SLIME | {"images": ["a.png"]}, "t.json: The prompt has 0 of <image>, and 'images' has 1"),
        ("t.json", SLIME | {"prompt": "<image><image>", "images": ["a"]}, "2 of <image>, and 'images' has 1"),
        ("t.json", SLIME | {"prompt": "<video>", "videos": None}, "1 of <video>, and 'videos' has 0"),
    ],
)
async def test_a_row_that_cannot_work_is_named_before_any_work(run, gateway, name, row, message):
    assert message in await run(name, [row], "layout_agent.py:check")
    assert gateway.engine.log == []


async def test_a_scorer_that_cannot_work_is_named_before_any_work(run, client, gateway):
    row, words = {"prompt": "a", "extra_info": "{}"}, ["layout_agent.py:solve", "--scorer"]
    assert "Line 2 of t.csv: A scorer needs" in await run("t.csv", [row], *words, "layout_agent.py:score")
    assert "The scorer requires 'session'" in await run("t.csv", [row], *words, "layout_agent.py:check")
    with pytest.raises(TypeError, match="The scorer requires 'answer'"):
        await client.run_episode(row, chat, scorer=lambda solution_str, answer: 1)
    with pytest.raises(TypeError, match="load_tasks"):
        await client.run_batch("t.csv", chat)
    assert gateway.engine.log == []


@pytest.mark.parametrize(("key", "truth"), [("label", "4"), ("ground_truth", "4"), ("answer", None)])
async def test_a_scorer_gets_the_ground_truth_or_there_is_a_warning(client, caplog, key, truth):
    async def solve(*, session):
        await chat(session)
        return TaskResult()

    sample = {"prompt": "2+2", key: "4"}
    episode = await client.run_episode(sample, solve, scorer=lambda ground_truth: ground_truth == truth)
    assert (episode.reward_score, "gets None for ground_truth" in caplog.text) == (1, truth is None)


async def given(client, sample, *required):
    """What a runner with those parameters gets, or the episode's error."""
    seen = {}

    async def solve(*, session, sample_index, repeat_index, **fields):
        seen.update(fields)
        await chat(session)
        return TaskResult()

    named = [Parameter(name, Parameter.KEYWORD_ONLY) for name in required]
    solve.__signature__ = Signature([*named, Parameter("rest", Parameter.VAR_KEYWORD)])
    return (await client.run_episode(sample, solve)).error or seen


@pytest.mark.parametrize(
    ("sample", "added"),
    [
        (VERL, {}),
        (VERL, {"raw_prompt": MESSAGES}),
        (VERL | {"label": "easy"}, {"ground_truth": "42", "index": 3}),
        (SLIME, {"ground_truth": "42", "extra_info": SLIME["metadata"], "data_source": "openai/gsm8k"}),
        ({"prompt": "<video> is a tag", "label": 0}, {"raw_prompt": "<video> is a tag", "ground_truth": 0}),
        ({"reward_spec": {"ground_truth": "42"}}, {"ground_truth": "42"}),
        (SLIME | {"ground_truth": None}, {"ground_truth": None}),
    ],
)
async def test_a_runner_gets_the_names_that_it_requires_and_no_others(client, sample, added):
    assert await given(client, sample, *added) == sample | added


async def test_a_name_with_no_source_is_not_made_up(client):
    sample = {"prompt": "a", "metadata": '{"a": 1}', "reward_model": {}}
    assert await given(client, sample, "ground_truth", "extra_info", "data_source", "index") == sample


async def test_a_commands_grader_gets_the_names_that_it_requires(client, tmp_path):
    def grade(outcome, ground_truth):
        return TaskResult(ground_truth == "42")

    tasks = load_tasks(save(tmp_path / "t.parquet", [VERL | {"file": b"\xff"}]))
    command = [sys.executable, "-S", "-c", CHATTING]
    assert (await client.run_episode(tasks[0], CommandRunner(command, grader=grade))).reward_score == 1
    episode = await client.run_episode(tasks[0], CommandRunner(command))
    assert "sample['file'] is of type bytes" in episode.error


@pytest.mark.parametrize("as_text", [False, True])
@pytest.mark.parametrize("kind", ["png", "jpeg", "gif", "webp"])
async def test_an_image_takes_the_place_of_its_mark(client, kind, as_text):
    Image.new("RGB", (2, 2)).save(file := io.BytesIO(), kind)
    text = b64encode(file.getvalue()).decode()
    images = [{"bytes": text if as_text else file.getvalue(), "path": None}, {"bytes": None, "path": "b.png"}]
    row = VERL | {"prompt": [MESSAGES[0], {"role": "user", "content": "<image>or<image>"}], "images": images}
    parts = [
        {"type": "image_url", "image_url": {"url": f"data:image/{kind};base64,{text}"}},
        {"type": "text", "text": "or"},
        {"type": "image", **images[1]},
    ]
    raw_prompt = [MESSAGES[0], {"role": "user", "content": parts}]
    assert await given(client, row, "raw_prompt") == row | {"raw_prompt": raw_prompt}


def test_messages_become_one_text_or_are_refused():
    in_parts = {"role": "user", "content": [{"type": "text", "text": "Why?"}]}
    assert prompt_text([*MESSAGES, in_parts]) == "Be brief.\n\n6 times 7?\n\nWhy?"
    image = {"role": "user", "content": [{"type": "image", "image": "a.png"}]}
    for prompt in ([*MESSAGES, {"role": "assistant", "content": "42"}], [image], [], 42):
        with pytest.raises(ValueError, match="The prompt"):
            prompt_text(prompt)
