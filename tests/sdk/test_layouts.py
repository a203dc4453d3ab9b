"""The trainers' data sets and each kind of task file, through `run` and the SDK."""

import asyncio
import io
import json
import sys
from base64 import b64encode
from datetime import datetime
from decimal import Decimal

import pyarrow as pa
import pyarrow.parquet as pq
import pytest
from aiohttp import web
from click.testing import CliRunner
from PIL import Image

from client_sdk import Batch, SubgoalFraction, TaskResult, compute_score, load_tasks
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
        await chat(type("Session", (), body["session"]))
        return web.json_response({"extra_info": {"got": body["sample"]["raw_prompt"]}})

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


async def test_a_row_with_an_empty_prompt_is_named_before_any_work(run, gateway):
    rows = [{"raw_prompt": "a", "points": "1"}, {"raw_prompt": "", "points": "Total: 1"}]
    assert "Line 3 of t.csv has an empty prompt" in await run("t.csv", rows, "layout_agent.py:solve")
    assert gateway.engine.log == []


async def given(client, sample):
    """What a runner gets."""
    seen = {}

    async def solve(*, session, sample_index, repeat_index, **fields):
        seen.update(fields)
        await chat(session)
        return TaskResult()

    await client.run_episode(sample, solve)
    return seen


async def test_a_runner_gets_the_names_of_the_trainer_and_no_other_sample_changes(client):
    names = {"raw_prompt": MESSAGES, "ground_truth": "42"}
    assert await given(client, VERL) == VERL | names | {
        "index": 3,
        "tools_kwargs": {},
        "interaction_kwargs": {},
    }
    about = {"extra_info": SLIME["metadata"], "data_source": "openai/gsm8k"}
    assert await given(client, SLIME) == SLIME | names | about
    assert (await given(client, SLIME | {"ground_truth": 0}))["ground_truth"] == 0
    for sample in ({"prompt": "a", "answer": "b"}, SLIME | {"raw_prompt": "mine"}):
        assert await given(client, sample) == sample


async def test_slimes_data_source_picks_the_runner_and_the_adapter(client):
    async def solve(*, session):
        await chat(session)
        return TaskResult(extra_info={"subgoals": [True, False]})

    adapters = {"openai/gsm8k": SubgoalFraction()}
    episode = await client.run_episode(
        SLIME, {"openai/gsm8k": solve}, reward_adapter=adapters, scorer=compute_score
    )
    assert episode.reward_score == 0.5


@pytest.mark.parametrize("as_json", [False, True])
@pytest.mark.parametrize("kind", ["png", "jpeg", "gif", "webp"])
async def test_an_image_takes_the_place_of_its_mark(client, tmp_path, kind, as_json):
    Image.new("RGB", (2, 2)).save(file := io.BytesIO(), kind)
    images = [{"bytes": file.getvalue(), "path": None}, {"bytes": None, "path": "b.png"}]
    row = VERL | {"prompt": [MESSAGES[0], {"role": "user", "content": "<image>or<image>"}], "images": images}
    [sample] = load_tasks(save(tmp_path / "t.parquet", [row]), as_json=as_json)
    url = f"data:image/{kind};base64,{b64encode(file.getvalue()).decode()}"
    parts = [
        {"type": "image_url", "image_url": {"url": url}},
        {"type": "text", "text": "or"},
        {"type": "image", **images[1]},
    ]
    fields = await given(client, sample)
    assert (fields["raw_prompt"], fields["prompt"]) == (
        [MESSAGES[0], {"role": "user", "content": parts}],
        row["prompt"],
    )


def test_messages_become_one_text_or_are_refused():
    in_parts = {"role": "user", "content": [{"type": "text", "text": "Why?"}]}
    assert prompt_text([*MESSAGES, in_parts]) == "Be brief.\n\n6 times 7?\n\nWhy?"
    image = {"role": "user", "content": [{"type": "image", "image": "a.png"}]}
    for prompt in ([*MESSAGES, {"role": "assistant", "content": "42"}], [image], [], 42):
        with pytest.raises(ValueError, match="The prompt"):
            prompt_text(prompt)
