"""Each token's temperature and turn."""

import pytest

from client_sdk import Batch
from client_sdk.export import to_arrays
from tests.export.support import batch_of, episode, row
from tests.released.files import BATCH
from tools.support.gateway import user


def by_turn(arrays, line):
    """The ids and the temperatures of each turn."""
    turns = arrays["turn_index"][line]
    assert set(arrays["temperatures"][line][turns == -1]) == {1}
    return [
        (
            arrays["input_ids"][line][turns == index].tolist(),
            set(arrays["temperatures"][line][turns == index]),
        )
        for index in range(turns.max() + 1)
    ]


async def test_they_follow_agents_requests_and_forks(gateway):
    session = await gateway.session(agents={"solver": {}, "critic": {"sampling": {"temperature": 0.25}}})
    one, greedy, top, other, critic = (gateway.say(text) for text in ("1", "2 2", "3 3 3", "4", "5"))
    start = [user("Go."), await session.chat([user("Go.")], model="solver", temperature=0.5)]
    more = [*start, user("A"), await session.chat([*start, user("A")], model="solver", temperature=0)]
    await session.chat([*more, user("B")], model="solver", temperature=2, top_k=1)
    await session.chat([*start, user("C")], model="solver", temperature=1.5)
    await session.chat([user("Judge.")], model="critic", temperature=2)
    rows = await session.rows()
    arrays = to_arrays(batch_of(episode(1.0, *rows)), pad_token_id=0)
    assert sorted(by_turn(arrays, line) for line in range(3)) == [
        [(one, {0.5}), (greedy, {1}), (top, {1})],
        [(one, {0.5}), (other, {1.5})],
        [(critic, {0.25})],
    ]
    for line, index in enumerate(arrays["row_index"]):
        turns = [rows[index].response_ids[turn.start : turn.end] for turn in rows[index].turns]
        assert [ids for ids, _ in by_turn(arrays, line)] == turns


def test_a_turn_that_a_limit_cut_does_not_reach_into_the_padding():
    batch = batch_of(episode(1.0, row([1], [3, 4, 5, 6])), episode(0.0, row([1, 1, 1, 1], [7])))
    arrays = to_arrays(batch, pad_token_id=0, max_response_length=2, overlong="truncate")
    assert arrays["turn_index"].tolist() == [[-1, 0, 0, -1, -1], [-1, -1, -1, -1, 0]]
    assert arrays["row_index"].tolist() == [0, 0]


def test_a_batch_of_the_first_release_has_them():
    arrays = to_arrays(Batch.load(BATCH), pad_token_id=0)
    trained = arrays["loss_mask"] == 1
    assert arrays["temperatures"][trained] == pytest.approx(0.5)
    assert set(arrays["turn_index"][trained]) == {0, 1}
