"""Exact, Once and Faithful, over random conversations on two replicas."""

import asyncio
import random

import pytest

from tests.gateway.agents import TOOLS, call_text, with_arguments
from tests.support.ledger import assert_exact_and_once
from tools.support.gateway import assistant, system, tool_result, user
from tools.support.scripted_engine import Scripted

WORDS = ["yes", "no", "naïve", "日本語", "🙂", " ", "\n", "banana", "{", '"']


class RandomAgent:
    def __init__(self, seed, replicas, history_mode):
        self.random, self.replicas = random.Random(seed), replicas
        self.gateway = replicas[0].gateway
        self.histories = [(None, [system("Rules."), user(self.fact())])]
        self.parents = {}
        self.history_mode = history_mode

    def fact(self):
        return f"fact-{self.random.getrandbits(40)}"

    def reply(self, _body):
        """Few words, so that replies often coincide; spelled in pieces, so that their ids are unusual."""
        choose = self.random
        pieces = [letters for word in choose.choices(WORDS, k=2) for letters in choose.choice([[word], word])]
        if choose.random() < 0.4:
            pieces = ["<think>", choose.choice(WORDS), "</think>", *pieces]
        pieces += ["\n" + call_text(path=choose.choice("ab")) for _ in range(choose.choice([0, 0, 1, 2]))]
        ids = [token for piece in (*pieces, "<|im_end|>") for token in self.gateway.encode(piece)]
        return Scripted(ids, abort_after=choose.choice([None, None, None, 1]))

    async def step(self):
        last_id, recorded = self.random.choice(self.histories[-3:])
        history = self.edited(list(recorded))
        appends = self.history_mode == "append" and history[: len(recorded)] == recorded
        copies = self.random.choice([1, 1, 1, 3])
        for turn_id in await asyncio.gather(*(self.ask(history) for _ in range(copies))):
            self.parents[turn_id] = last_id if appends else None
        prompt = self.gateway.decode(self.gateway.engine.log[-1].prompt)
        facts = [message["content"] for message in history if (message["content"] or "").startswith("fact-")]
        places = [prompt.index(fact) for fact in facts]
        assert places == sorted(places)
        assert prompt.count("fact-") == len(facts)

    def edited(self, history):
        where = self.random.randrange(len(history))
        match self.random.choice(["none"] * 6 + ["rewrite", "insert", "cut", "restart"]):
            case "rewrite":
                history[where] = history[where] | {"content": self.fact()}
            case "insert":
                history += [assistant(self.fact()), user(self.fact())]
            case "cut":
                history = [*history[: where + 1], user(self.fact())]
            case "restart":
                history = [system(self.fact()), user(self.fact())]
        return (
            history
            if any(message["role"] == "user" for message in history)
            else [*history, user(self.fact())]
        )

    async def ask(self, history):
        cap = self.random.choice([200, 200, 200, 4])
        response = await self.random.choice(self.replicas).ask(history, tools=TOOLS, max_tokens=cap)
        assert response.status == 200, response.body
        echo = response.json["choices"][0]["message"]
        calls = echo.get("tool_calls") or []
        if self.random.random() < 0.5:
            echo.pop("reasoning_content", None)
        if len(calls) == 1 and self.random.random() < 0.3:
            echo = with_arguments(echo, path="tidied")
        answers = [tool_result(call, self.fact()) for call in calls] or [user(self.fact())]
        self.histories.append((response.json["id"], [*history, echo, *answers]))
        return response.json["id"]


def assert_appends_continue(rows, parents):
    """A request that only appended follows the reply that it echoed, or a twin of that reply."""
    turns = {turn.id: turn for row in rows for turn in row.turns}
    assert turns.keys() == parents.keys()
    for turn_id, parent_id in parents.items():
        if parent_id:
            assert turns[turns[turn_id].parent_id].parent_id == turns[parent_id].parent_id


@pytest.mark.parametrize("history", ["append", "template"])
@pytest.mark.parametrize("model", ["qwen3", "qwen2_5", "smollm2"])
async def test_random_conversations(start_gateway, redis_url, model, history):
    async with (
        start_gateway(model, redis=redis_url) as first,
        start_gateway(model, redis=redis_url, engine=first.engine) as second,
    ):
        for seed in range(6):
            first.engine.log.clear()
            session = await first.session(history=history)
            agent = RandomAgent(seed, [session, session.on(second)], history)
            first.engine.script = agent.reply
            for _ in range(20):
                await agent.step()

            rows = await session.rows()
            assert_exact_and_once(rows, first.engine.log)
            assert_appends_continue(rows, agent.parents)
            assert [row.kind for row in rows].count("main") == 1
            assert await session.on(second).rows() == rows


async def test_the_ledger_notices_a_wrong_a_lost_and_a_repeated_token(gateway, session):
    gateway.say("Hello.")
    await session.chat([user("Hi.")])
    for spoil in (
        lambda rows: rows[0].prompt_ids.pop(),
        lambda rows: rows[0].response_logprobs.reverse(),
        lambda rows: rows.append(rows[0]),
        lambda rows: rows.clear(),
    ):
        spoil(rows := await session.rows())
        with pytest.raises(AssertionError):
            assert_exact_and_once(rows, gateway.engine.log)
