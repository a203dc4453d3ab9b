"""`rollout-gateway export`. tests/full/trainers gives its files to `datasets` and TRL."""

import json
import sys
import tracemalloc
from pathlib import Path

import numpy as np
import pytest
from click.testing import CliRunner
from msgspec import structs

from client_sdk import Batch
from client_sdk.export import to_arrays, to_messages
from gateway_service.cli.export import command
from tests.export.conversations import READ, ZOOM, calling, chatting
from tests.export.rich_rows import seeing, with_experts, with_masks, with_stray, with_teacher
from tests.export.support import batch_of, debate_batch, episode, mixed_batch, row
from tests.released.files import BATCH

both_formats = pytest.mark.parametrize("out", ["out.jsonl", "out.parquet"])


@pytest.fixture(autouse=True)
def in_a_folder(tmp_path, monkeypatch):
    monkeypatch.chdir(tmp_path)


def export(batch, words, status=0):
    if batch:
        batch.save("batch.jsonl")
    result = CliRunner().invoke(command, ["batch.jsonl", *words.split()], catch_exceptions=False)
    assert result.exit_code == status, result.output
    return result.output


def read(name):
    if name.endswith(".jsonl"):
        return list(map(json.loads, Path(name).read_bytes().splitlines()))
    import pyarrow.parquet as pq

    records = pq.ParquetFile(name).read().to_pylist()
    for record in records:
        if "messages" in record:
            record["messages"] = list(map(json.loads, record["messages"]))
    return records


def column(name, key):
    return [record[key] for record in read(name)]


@both_formats
def test_messages_are_those_of_to_messages(out):
    rows = chatting(), calling(READ, {"limit": 1, "path": "é\u2028"}), calling(ZOOM, {"limit": 0.5})
    batch = batch_of(episode(None, status="failed"), episode(0.0), episode(1.0, *rows))
    assert export(batch, f"--to messages --min-reward 1 -o {out}").splitlines() == [
        f"Wrote 3 rows from 1 of 3 episodes to {out}.",
        "Left out: 1 row of an episode that failed or timed out, with no reward; "
        "1 row with a reward below 1.0.",
        "In 1 row: a call with a decimal number, which `datasets` may round.",
    ]
    assert [record | {"tools": json.loads(record["tools"])} for record in read(out)] == [
        record | {"episode_index": 2, "row_index": index, "reward": 1.0}
        for index, record in enumerate(to_messages(batch, min_reward=1))
    ]


def rich_batch():
    rows = [with_teacher(with_masks(with_experts(one))) for one in (row(), seeing())]
    return batch_of(episode(1.0, rows[0], with_stray(row(kind="branch"))), episode(0.0, rows[1]))


@both_formats
@pytest.mark.parametrize("make", [mixed_batch, debate_batch, rich_batch, lambda: Batch.load(BATCH)])
def test_arrays_are_those_of_to_arrays_without_padding(make, out):
    arrays = to_arrays(make(), pad_token_id=0)
    if not (trains := arrays["loss_mask"].any(1)).all():
        arrays = {name: array[trains] for name, array in arrays.items()}
    export(make(), f"--to arrays --select all -o {out}")
    records = read(out)
    assert [list(record["labels"]) for record in records] == [
        np.where(mask, ids, -100)[: len(record["labels"])].tolist()
        for record, mask, ids in zip(records, arrays["loss_mask"], arrays["input_ids"], strict=True)
    ]
    assert all(set(record) == {*arrays, "labels"} for record in records)
    if make is rich_batch:
        assert [token for ids in column(out, "sampling_mask_ids") for token in ids] == list(
            arrays.pop("sampling_mask_ids")
        )
        assert column(out, "images") == [
            [],
            ["data:image/png;base64,Zmlyc3Q=", "data:image/png;base64,c2Vjb25k"],
        ]
        del arrays["images"]
    lengths = arrays["attention_mask"].sum(1)
    for name, array in arrays.items():
        expected = [line[:length] if line.ndim else line for line, length in zip(array, lengths, strict=True)]
        assert column(out, name) == [line.tolist() for line in expected], name


@pytest.mark.parametrize(("saved", "advantage"), [(7.0, 7.0), (None, 2.0)])
def test_advantages_are_those_of_the_whole_group(saved, advantage):
    rewards = [(0.0, "g"), (-5.0, "other"), (3.0, "g"), (0.0, "g")]
    batch = Batch([episode(reward, group=group, advantage=saved) for reward, group in rewards])
    said = export(batch, "--to arrays --min-reward 1")
    assert [(one["episode_index"], one["advantages"]) for one in read("batch.arrays.jsonl")] == [
        (2, advantage)
    ]
    assert ("lacks the advantages" in said) == (saved is None)


@pytest.mark.parametrize(("flag", "answers"), [("", ["kept"]), ("--select all", ["thrown away", "kept"])])
def test_a_reply_that_the_agent_threw_away_is_no_example_unless_asked_for(flag, answers):
    rows = chatting(answer="thrown away", kind="superseded"), chatting(answer="kept")
    export(batch_of(episode(1.0, *rows)), f"--to messages {flag}")
    written = [messages[-1]["content"] for messages in column("batch.messages.jsonl", "messages")]
    assert sorted(written) == sorted(answers)


def test_a_filter_does_not_change_the_agents_numbers():
    assert "0 is 'critic', 1 is 'solver'" in export(debate_batch(), "--to arrays --max-reward 1")
    assert column("batch.arrays.jsonl", "agent_index") == [1, 1]


@pytest.mark.parametrize("to", ["messages", "arrays"])
def test_a_batch_with_no_rewards_gives_a_file_with_none(to):
    batch = batch_of(episode(None), episode(None, status="failed"))
    assert "No episode has a reward" in export(batch, f"--to {to}")
    [record] = read(f"batch.{to}.jsonl")
    assert [name for name in record if "reward" in name or "advantage" in name] == []
    assert "1 row with no reward" in export(batch, f"--to {to} --min-reward 0", status=1)


def test_a_call_that_would_spoil_the_file_is_left_out():
    batch = batch_of(*(episode(1.0, calling(READ, {"limit": [limit]})) for limit in (2**64, 2**64 - 1)))
    assert "1 row with an integer over 64 bits" in export(batch, "--to messages")
    assert column("batch.messages.jsonl", "episode_index") == [1]


def test_the_first_messages_of_a_long_file_differ_in_their_keys():
    export(batch_of(*(episode(1.0, chatting("Hi " * 4000)) for _ in range(3))), "--to messages")
    replies = [messages[-1] for messages in column("batch.messages.jsonl", "messages")]
    assert [reply.get("weight") for reply in replies] == [1, None, None]


@both_formats
def test_a_line_that_is_too_long_for_datasets_is_announced(out):
    said = export(batch_of(episode(1.0, chatting("x" * 10**6), chatting())), f"--to messages -o {out}")
    assert ("In 1 row: a line of over 1 MB" in said) == out.endswith(".jsonl")


@both_formats
def test_an_export_that_fails_leaves_the_old_file(out):
    batch = batch_of(episode(1.0, with_teacher(row())), episode(0.0))
    Path(out).write_text("old")
    assert "without teacher_logprobs" in export(batch, f"--to arrays -o {out}", status=1)
    assert export(batch, f"--to arrays --min-reward 2 -o {out}", status=1) == (
        "Error: No row is left to export, so nothing was written. Left out: 2 rows with a reward below 2.0.\n"
    )
    assert (Path(out).read_text(), len(list(Path().iterdir()))) == ("old", 2)
    export(batch, f"--to arrays --omit teacher_logprobs -o {out}")
    assert len(read(out)) == 2


@pytest.mark.parametrize(
    ("words", "status", "message"),
    [
        ("-o link.jsonl", 2, "that is BATCH itself"),
        ("-o other.jsonl", 1, "is a saved batch"),
        ("-o out.csv", 1, "must end in .jsonl or .parquet"),
        ("--min-reward nan", 1, "No reward is at least nan"),
        ("--omit routed_experts", 2, "only for --to arrays"),
    ],
)
def test_a_mistake_is_named_and_changes_no_file(words, status, message):
    for name in ("batch.jsonl", "other.jsonl"):
        mixed_batch().save(name)
    Path("link.jsonl").symlink_to("batch.jsonl")
    assert message in export(None, f"--to messages {words}", status)
    assert [Batch.load(path) for path in Path().iterdir()] == [mixed_batch()] * 3


def test_pyarrow_is_missed_before_the_batch_is_read(monkeypatch):
    monkeypatch.setitem(sys.modules, "pyarrow", None)
    Path("batch.jsonl").write_text("no batch")
    [line] = export(None, "--to arrays -o out.parquet", status=1).splitlines()
    assert line.endswith("pip install '.[parquet]'")
    assert export(None, "--to arrays", status=1).startswith("Error: Line 1 of batch.jsonl is not an episode")


def test_an_edited_file_with_a_torn_end():
    Path("batch.jsonl").write_bytes(b"\xef\xbb\xbf" + BATCH.read_bytes().replace(b"\n", b"\r\n\r\n")[:-40])
    said = export(None, "--to messages --select main")
    assert "Line 7 of batch.jsonl was cut short" in said
    assert "an earlier release did not keep their schemas" in said
    assert column("batch.messages.jsonl", "tools") == ["null", "null"]


@pytest.mark.parametrize(
    ("old", "new"), [('"role":"tool"', '"role":"Tool"'), ('"role":"tool",', ""), ('"arguments":', '"args":')]
)
def test_a_message_that_an_edit_has_spoiled_is_named(old, new):
    batch_of(episode(1.0), episode(1.0, calling(READ, {}))).save("batch.jsonl")
    Path("batch.jsonl").write_text(Path("batch.jsonl").read_text().replace(old, new))
    assert export(None, "--to messages", status=1).startswith(
        "Error: Line 2 of batch.jsonl: A row's messages"
    )


def test_one_long_row_does_not_make_the_others_take_memory():
    short = episode(1.0, advantage=0.0)
    Batch([structs.replace(short, trajectories=[row(range(10_000))]), *[short] * 60]).save("batch.jsonl")
    tracemalloc.start()
    try:
        export(None, "--to arrays")
        _, peak = tracemalloc.get_traced_memory()
    finally:
        tracemalloc.stop()
    # Padded, the ids alone would take this much, and there are eight such arrays.
    assert peak < 61 * 10_000 * 8
