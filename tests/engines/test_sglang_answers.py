"""SGLang's answers, held against their request and against themselves."""

import pytest

from gateway_service.errors import EngineFault
from tests.engines.support import sample
from tests.engines.test_requests import event, pool_that_reads

STOP, ABORT = {"type": "stop", "matched": 2}, {"type": "abort"}
CONTRADICTIONS = {
    "more ids than counted": event([5, 6, 2], 2, STOP),
    "fewer ids than counted": event([6, 2], 3, STOP),
    "more logprobs than ids": event([6, 2], 2, STOP, scored=[5, 6, 2]),
    "ids that are not counted": event([5, 2], 0, ABORT, prompt_tokens=3),
    "another request's id": event([2], 1, STOP, id="0" * 32),
    "a cut prompt": event([2], 1, STOP, prompt_tokens=2),
    "a longer prompt": event([2], 1, STOP, prompt_tokens=4),
}


@pytest.mark.parametrize("stream", [True, False], ids=["streamed", "whole"])
@pytest.mark.parametrize("answer", CONTRADICTIONS.values(), ids=CONTRADICTIONS)
async def test_an_answer_that_contradicts_is_a_fault(answer, stream):
    async with pool_that_reads(answer if stream else answer.removeprefix(b"data: ")) as pool:
        with pytest.raises(EngineFault):
            await sample(pool, [1, 3, 4], stream=stream)


@pytest.mark.parametrize(
    "last",
    [
        event([7, 7, 2], 3, STOP),
        event([7, 8, 2], 4, STOP),
        event([7], 2, {"type": "length"}),
    ],
    ids=["earlier ids changed", "too many new ids", "a new id that is not counted"],
)
async def test_an_event_that_contradicts_those_before_it_is_a_fault(last):
    async with pool_that_reads(event([5, 6], 2), last) as pool:
        with pytest.raises(EngineFault, match="counts"):
            await sample(pool, stream=True)


@pytest.mark.parametrize(
    "abort",
    [event([7], 3, ABORT, scored=[5, 6, 7]), event([6, 7, 7], 3, ABORT, scored=[6, 7, 5, 6, 7])],
    ids=["cumulative", "incremental"],
)
async def test_an_abort_in_the_queue_that_swallowed_an_event_adds_nothing(abort):
    async with pool_that_reads(event([5], 1), abort) as pool:
        reply = await sample(pool, stream=True, max_tokens=3)
    assert (reply.ids, reply.finish.resumed_tokens) == ([5, 5, 5], 2)
