"""Explaining a fork is on the path of a turn, and must neither weigh on it nor fail it."""

import gc
import sys
import tracemalloc
import weakref

from msgspec.structs import replace

from gateway_service.core.conversation import Message, digest
from gateway_service.runtime.replica import SessionCopy
from gateway_service.sessions.histories import Histories
from gateway_service.sessions.turns import Frame
from tests.finalizing.logs import Log
from tests.forks.agents import RULES, TASK


def judged(steps):
    """A conversation, and after each of its steps a request that quotes only that step."""
    log, last, rules = Log(), None, Message("system", "Be careful.")
    session = SessionCopy("judged", None, b"")
    for number in range(steps):
        question = Message("user", f"Question {number}?")
        last = log.add(last)
        asked = [question] if number else [rules, question]
        quoted = [rules, question, last.reply, Message("user", f"Was step {number} good?")]
        for turn, messages in (last, asked), (log.add(), quoted):
            frame = turn.frame and Frame(b"[]", b"{}")
            session.add(replace(turn, messages=messages, request=digest(turn.id), frame=frame), 0)
    return session


def calls_to_explain_last(session):
    session.forks.explain(session.tree.latest)
    events = []
    sys.setprofile(lambda *event: events.append(None))
    try:
        session.forks.explain(session.tree.latest)
    finally:
        sys.setprofile(None)
    return len(events)


def test_a_judge_of_each_step_does_not_have_the_whole_conversation_read_each_time():
    assert calls_to_explain_last(judged(400)) < 1.2 * calls_to_explain_last(judged(200))


def test_the_index_counts_towards_the_cache():
    session = judged(200)
    size = session.size
    tracemalloc.start()
    session.forks.explain(session.tree.latest)
    held, _ = tracemalloc.get_traced_memory()
    tracemalloc.stop()
    assert 0.7 * held < session.size - size < 2 * held


def test_a_copy_is_freed_without_a_collection():
    class Text(str):
        """Unlike a turn, it can be referred to weakly."""

    session = judged(2)
    turn = replace(session.tree.latest, id="last", parent_id="turn-0", echoed_id="turn-0", worker=Text())
    session.add(turn, 0)
    assert session.forks.explain(turn)
    text = weakref.ref(turn.worker)
    gc.disable()
    try:
        del session, turn
        assert text() is None
    finally:
        gc.enable()


async def test_a_failure_to_explain_loses_neither_the_turn_nor_the_rows(agent, monkeypatch):
    monkeypatch.setattr(Histories, "repeated", lambda *_: 1 / 0)
    messages = await agent.talk([RULES, TASK], 2)
    await agent.ask([RULES, *messages[3:]])
    assert await agent.told() == [None, None, ("message", None, 0, 0, 0)]
