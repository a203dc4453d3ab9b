import json
import math
import pickle
from pathlib import Path

import numpy as np
import pytest
from click.testing import CliRunner

from client_sdk import Batch, FormatError, GatewayClient, TaskResult
from gateway_service.cli import main
from tests.sdk.agents import chat, giving, solve, user

# Files of this version are in users' hands. Never write this one again.
VERSION_1 = Path(__file__).with_name("batch_v1.jsonl")


def show(*words):
    return CliRunner().invoke(main, ["show", *map(str, words)])


def test_format_version_1_loads():
    batch = Batch.load(VERSION_1)
    assert [(one.status, one.reward_score, one.advantage) for one in batch.episodes] == [
        ("ok", 1.0, 0.25),
        ("ok", 0.5, -0.25),
        ("failed", None, None),
    ]
    episode = batch.episodes[1]
    assert episode.result == TaskResult(None, 0.0, True, {"subgoals": [True, False]})
    assert (episode.sample, episode.reward_components) == ({"raw_prompt": "Hi"}, [1, 0])
    assert [row.kind for row in episode.trajectories] == ["main", "branch"]
    turn = episode.main.turns[1]
    text = "".join(
        batch.vocabulary.pieces[token] for token in episode.main.response_ids[turn.start : turn.end]
    )
    assert (text, turn.sampling.temperature, episode.weight_versions) == ("Hello there<|im_end|>", 1, ["7"])


def test_format_version_1_is_saved_again_byte_for_byte(tmp_path):
    Batch.load(VERSION_1).save(tmp_path / "again.jsonl")
    assert (tmp_path / "again.jsonl").read_bytes() == VERSION_1.read_bytes()


async def test_a_batch_comes_back_equal(client, tmp_path):
    runner = giving(TaskResult(0.1, 1, True, {"case": ["é", 2**70]}), TaskResult(), KeyError("x"))
    batch = await client.run_batch(
        [{"raw_prompt": [user("a\u2028b")]}, {}], runner, n=3, sampling={"stop": ["x"]}
    )
    batch.save(tmp_path / "new" / "batch.jsonl")
    assert Batch.load(tmp_path / "new" / "batch.jsonl") == batch == pickle.loads(pickle.dumps(batch))


async def test_odd_values_do_not_lose_the_batch(client, tmp_path):
    class Unprintable:
        def __repr__(self):
            raise RuntimeError

    cycle = []
    cycle += [cycle, cycle]
    sample = {"array": np.eye(2), "nan": math.nan, "half": "\ud83d", "keys": {(1, 2): b"x"}, "cycle": cycle}
    runner = giving(TaskResult(1, extra_info={"handle": object()}), ValueError("\udc80"))
    batch = await client.run_batch([sample | {"object": Unprintable()}], runner, n=2)
    batch.episodes[0].advantage = np.float32(2)
    batch.save(tmp_path / "batch.jsonl")
    episode = Batch.load(tmp_path / "batch.jsonl").episodes[0]
    assert episode.sample.pop("object").startswith("<Unprintable")
    assert episode.sample == {
        "array": [[1, 0], [0, 1]],
        "nan": None,
        "half": "\\ud83d",
        "keys": {"(1, 2)": "b'x'"},
        "cycle": ["...", "..."],
    }
    assert (episode.trajectories, episode.advantage) == (batch.episodes[0].trajectories, 2)


def test_a_save_keeps_the_permissions_and_one_that_fails_keeps_the_file(tmp_path):
    batch, path = Batch.load(VERSION_1), tmp_path / "batch.jsonl"
    path.touch(0o600)
    batch.save(path)
    assert path.stat().st_mode & 0o777 == 0o600
    with pytest.raises(TypeError):
        Batch([batch.episodes[0], None]).save(path)
    assert (Batch.load(path), list(tmp_path.iterdir())) == (batch, [path])


def test_a_file_saved_by_an_editor_loads_the_same(tmp_path):
    path = tmp_path / "batch.jsonl"
    path.write_bytes(b"\xef\xbb\xbf" + VERSION_1.read_bytes().rstrip().replace(b"\n", b"\r\n\r\n"))
    assert Batch.load(path) == Batch.load(VERSION_1)


def test_a_line_stands_alone(tmp_path):
    (tmp_path / "one.jsonl").write_bytes(VERSION_1.read_bytes().splitlines()[1])
    batch = Batch.load(tmp_path / "one.jsonl")
    assert set(batch.episodes[0].main.prompt_ids) <= batch.vocabulary.pieces.keys()


def test_a_torn_last_line_is_left_out_with_a_warning(tmp_path, caplog):
    (tmp_path / "torn.jsonl").write_bytes(VERSION_1.read_bytes()[:-40])
    assert len(Batch.load(tmp_path / "torn.jsonl").episodes) == 2
    assert "Line 3" in caplog.text


@pytest.mark.parametrize(
    ("old", "new", "message"),
    [
        (b'"format_version":1', b'"format_version":3', "Line 1 .* version 3. Upgrade"),
        (b'"format_version":1,', b"", "Line 1 .* not an episode"),
        (b'"status":"failed"', b'"status":"lost"', "Line 3 .*status"),
        (b'"response_mask":[1,', b'"response_mask":[', "differ in length"),
    ],
)
def test_a_bad_line_is_named(tmp_path, old, new, message):
    (tmp_path / "bad.jsonl").write_bytes(VERSION_1.read_bytes().replace(old, new))
    with pytest.raises(FormatError, match=message):
        Batch.load(tmp_path / "bad.jsonl")


def test_show_marks_the_trained_tokens_without_colour():
    lines = show(VERSION_1).output.splitlines()
    assert [line for line in lines if line.startswith("trained")] == ["trained ┃ Hello there<|im_end|>"] * 2
    assert "context │ Hi<|im_end|>↵" in lines
    assert "Reward    mean 0.75, std 0.25, min 0.5, max 1.0" in lines
    assert "KeyError" in show(VERSION_1, "--episode", 2).output


def test_show_works_on_a_terminal_without_utf8():
    result = CliRunner(charset="ascii").invoke(main, ["show", str(VERSION_1)])
    assert "trained \\u2503 Hello there" in result.output


def test_show_names_what_is_wrong(tmp_path):
    assert "the last episode is 2" in show(VERSION_1, "--episode", 3).output
    (tmp_path / "tasks.jsonl").write_text(json.dumps({"raw_prompt": "Hi"}))
    assert show(tmp_path / "tasks.jsonl").output.startswith("Error: Line 1 of")


async def test_show_lets_no_text_drive_the_terminal(client, gateway, tmp_path):
    hostile = "\x1b[2J\x07\r[bold]\ntrained ┃ forged"

    async def runner(*, session):
        await chat(session, user(hostile))
        raise ValueError(hostile)

    episodes = [await client.run_episode({}, runner), await client.run_episode({}, solve)]
    Batch(episodes, await client.vocabulary()).save(tmp_path / "batch.jsonl")
    output = show(tmp_path / "batch.jsonl").output
    assert "\ntrained ┃ forged" not in output
    assert not set("\x1b\x07\r") & set(output)
    assert "context │ \\x1b[2J\\x07\\r[bold]↵\ncontext │ trained " in output


@pytest.mark.parametrize("between", [b"\r", b""])
def test_episodes_that_no_newline_parts_are_refused_and_not_dropped(tmp_path, between):
    lines = Path(__file__).with_name("batch_v1.jsonl").read_bytes().splitlines()
    (tmp_path / "batch.jsonl").write_bytes(between.join(lines))
    with pytest.raises(FormatError, match="Line 1"):
        Batch.load(tmp_path / "batch.jsonl")


async def test_a_batch_has_the_vocabulary_of_the_model_that_the_gateway_restarted_with(start_gateway):
    async with start_gateway("smollm2") as before:
        before.engine.script = lambda _: before.encode("Hello.<|im_end|>")
        client = GatewayClient(before.url)
        await client.run_batch([{}], solve)
    async with client, start_gateway("qwen3", port=int(before.url.rpartition(":")[2])) as after:
        after.engine.script = lambda _: after.encode("Hello.<|im_end|>")
        batch = await client.run_batch([{}], solve)
        async with GatewayClient(after.url) as fresh:
            assert batch.vocabulary == Batch.from_groups(batch.groups, await fresh.vocabulary()).vocabulary
