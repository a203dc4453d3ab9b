"""A column that the SDK knows only by its entry in `COLUMNS` is unpacked, masked, saved and cut."""

import msgspec
import pytest
from aiohttp import web

from client_sdk import Batch, FormatError, TaskResult
from client_sdk.columns import COLUMNS, Column
from client_sdk.export.rows import Limits, training_rows
from client_sdk.records import SessionRows
from tests.export.support import batch_of, episode, row
from tests.sdk.agents import giving
from tests.sdk.proxy import ANSWER, client_through, is_finalize

ENTROPY = Column("entropy", "<f8", fill=-1.0)
CANDIDATES = Column("candidates", "<i4", ragged=True)
MADE_UP = (ENTROPY, CANDIDATES)


@pytest.fixture(autouse=True)
def made_up_columns(monkeypatch):
    for column in MADE_UP:
        monkeypatch.setitem(COLUMNS, column.name, column)


def items_for(response):
    return {
        "entropy": [token / 2 for token in response],
        "candidates": [[token] * (token % 3) for token in response],
    }


def batch_with_columns():
    main = row([1, 2], [3, 4, 5])
    main.columns = items_for(main.response_ids)
    return batch_of(episode(1.0, main))


def made_up_of(training_row):
    return {column.name: training_row.columns[column] for column in MADE_UP}


async def test_masking_an_episode_blanks_its_columns(client, gateway):
    def add_columns(request):
        if not is_finalize(request):
            return None
        rows = msgspec.msgpack.decode(request[ANSWER], type=SessionRows)
        for packed in rows.trajectories:
            items = items_for(packed.unpack().response_ids)
            packed.columns = {column.name: column.pack(items[column.name]) for column in MADE_UP}
        return web.Response(body=msgspec.msgpack.encode(rows), content_type="application/msgpack")

    runner = giving(TaskResult(1, finished=True), TaskResult(0, finished=False))
    async with client_through(gateway, add_columns) as proxied:
        batch = await proxied.run_batch([{}], runner, n=2, mask_unfinished_episode=True)
    kept, masked = (episode.main for episode in batch.episodes)
    assert kept.columns == items_for(kept.response_ids)
    assert masked.columns == {"entropy": [-1] * 3, "candidates": [[], [], []]}
    assert (masked.response_mask, masked.response_logprobs) == ([0] * 3, [0] * 3)


def test_columns_come_back_from_a_file(tmp_path):
    batch_with_columns().save(tmp_path / "batch.jsonl")
    assert Batch.load(tmp_path / "batch.jsonl").episodes[0].main.columns == items_for([3, 4, 5])


@pytest.mark.parametrize("column", MADE_UP, ids=lambda column: column.name)
def test_a_saved_column_of_the_wrong_length_is_named(tmp_path, column):
    batch = batch_with_columns()
    batch.episodes[0].main.columns[column.name].pop()
    batch.save(tmp_path / "batch.jsonl")
    with pytest.raises(FormatError, match=f"{column.name} differ in length"):
        Batch.load(tmp_path / "batch.jsonl")


def test_a_saved_column_of_a_later_release_is_named(tmp_path, monkeypatch):
    batch_with_columns().save(tmp_path / "batch.jsonl")
    monkeypatch.delitem(COLUMNS, "entropy")
    with pytest.raises(FormatError, match="'entropy', which needs a later release"):
        Batch.load(tmp_path / "batch.jsonl")


def test_a_limit_cuts_each_column_at_the_same_token():
    limits = Limits(max_response_length=2, overlong="truncate")
    (cut,) = training_rows(batch_with_columns(), limits, main_only=True)
    assert made_up_of(cut) == items_for([3, 4])


def test_a_placeholder_has_each_column():
    _, placeholder = training_rows([*batch_with_columns().episodes, episode(None)], Limits(), main_only=True)
    assert made_up_of(placeholder) == {"entropy": [-1], "candidates": [[]]}


def test_a_training_row_has_its_own_columns():
    batch = batch_with_columns()
    (own,) = training_rows(batch, Limits(), main_only=True)
    assert made_up_of(own) == items_for([3, 4, 5])
    for items in (*own.columns[CANDIDATES], *own.columns.values()):
        items.append(0)
    assert batch == batch_with_columns()
