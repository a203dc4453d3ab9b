"""A new column needs its entry and its reader in the engine, and then reaches the rows by itself."""

import msgspec
import pytest

from client_sdk import GatewayClient
from client_sdk.columns import COLUMNS, Column
from client_sdk.records import SessionRows
from gateway_service.core.tokens import SampledTokens
from gateway_service.engines.sglang.api import SGLangOutput
from tests.gateway.agents import talk
from tools.support.gateway import user

PLAIN = Column("doubled", "<i4", fill=-1)
RAGGED = Column("digits", "u1", ragged=True)


def item(column, token):
    return {PLAIN: 2 * token, RAGGED: list(map(int, str(token)))}[column]


@pytest.fixture
def columns(monkeypatch):
    """Those that the engine gives. Each item follows from its token's id."""
    given, extend = [PLAIN, RAGGED], SGLangOutput.extend

    def read(self, tokens, scored_ids):
        more = {column.name: [item(column, token) for token in tokens.ids] for column in given}
        extend(self, SampledTokens(tokens.ids, tokens.columns | more), scored_ids)

    for column in given:
        monkeypatch.setitem(COLUMNS, column.name, column)
    monkeypatch.setattr(SGLangOutput, "extend", read)
    return given


@pytest.mark.parametrize("stream", [False, True])
async def test_columns_stay_beside_their_tokens_over_resumes_turns_and_forks(
    columns, gateway, session, stream
):
    first = [user("Hi.")]
    gateway.say("One two three four.", abort_after=2)
    assert (await session.ask(first, stream=stream)).status == 200
    first.append({"role": "assistant", "content": "One two three four."})
    await talk(session, [*first, user("Left.")], "Two.", "Three.")
    await talk(session, [*first, user("Right.")], "Four.")

    async with GatewayClient(gateway.url) as client:
        rows = await client.finalize(session.session_id)
    assert [row.num_turns for row in rows] == [2, 3]
    assert rows == await session.rows()
    for row in rows:
        masked = list(zip(row.response_ids, row.response_mask, strict=True))
        assert row.columns == {
            "doubled": [item(PLAIN, token) if trained else -1 for token, trained in masked],
            "digits": [item(RAGGED, token) if trained else [] for token, trained in masked],
        }


async def test_a_column_that_some_turn_lacks_is_left_out_of_its_row(columns, session):
    history = await talk(session, [user("Hi.")], "One.")
    columns.remove(PLAIN)
    await talk(session, [*history, user("More.")], "Two.")
    [row] = await session.rows()
    assert row.columns.keys() == {"digits"}


async def test_a_row_without_other_columns_has_no_such_field(session):
    await talk(session, [user("Hi.")], "One.")
    assert "columns" not in (await session.finalize())["trajectories"][0]


async def test_a_column_of_a_later_release_is_passed_over(columns, gateway, session, monkeypatch):
    await talk(session, [user("Hi.")], "One.")
    packed = await gateway.request("GET", f"{session.path}/rows", headers={"Accept": "application/msgpack"})
    monkeypatch.delitem(COLUMNS, PLAIN.name)
    [row] = await session.rows()
    assert row.columns.keys() == {"digits"}
    assert msgspec.msgpack.decode(packed.body, type=SessionRows).trajectories[0].unpack() == row


@pytest.mark.parametrize(("column", "items"), [(PLAIN, [[1, 2], [3, 4]]), (RAGGED, [[[1, 2], [3, 4]]])])
def test_items_of_another_shape_are_refused(column, items):
    with pytest.raises(ValueError, match=column.name):
        column.pack(items)
