"""Stop strings end the answer only, on engines that stop at them wherever they stand."""

import json
import random
from contextlib import asynccontextmanager

import pytest

from tests.engines.scripted_vllm import ScriptedVllm
from tests.protocols.clients import Messages, thinking, whole_and_streamed
from tools.support.gateway import assistant, tokenizer_of, trained_ids, user
from tools.support.scripted_engine import Scripted, ScriptedEngine, logprob_of

LINES = "\n".join(f"Line {number}." for number in range(200))
# What the model would write, in pieces that no token spans; the stop strings; the pieces sampled; the answer.
CASES = {
    "a word in both": (
        [thinking("Next comes Observation: a list."), "Action: ls\nObservation:", " none"],
        ["Observation:"],
        2,
        "Action: ls\n",
    ),
    "only in reasoning": ([thinking("Observation: a."), "Done.", "<|im_end|>"], ["Observation:"], 3, "Done."),
    "a line break": ([thinking(LINES), "First", ".\n", "Second."], ["\n"], 3, "First."),
    "across the end": ([thinking("Hm."), "So. Yes", "!", " No"], ["think>\n\nSo", "!"], 3, "So. Yes"),
    "begun before a false stop": ([thinking("Hm."), "Go", " on"], ["\n", "\nGo"], 2, ""),
    "like the start of a marker": ([thinking("a < b"), "So <", " b"], ["<"], 2, "So "),
    "a false stop inside the marker": (
        ["<think>\nA</b></b></b>\n", "</", "th", "ink", ">", "So ", "</", "b>"],
        ["</"],
        7,
        "So ",
    ),
    "half a character": ([thinking("𓀀 𓀀"), "So 𓀀", " on"], ["𓀀"], 2, "So "),
}


class Model:
    """Writes one reply, from wherever a prompt ends in it, and stops as an engine does."""

    def __init__(self, gateway, pieces, abort_after=lambda: None):
        self.gateway, self.abort_after, self.start = gateway, abort_after, None
        self.pieces = [gateway.encode(piece) for piece in pieces]
        self.ids = [token for piece in self.pieces for token in piece]
        gateway.engine.log.clear()
        gateway.engine.script, gateway.engine.keep_rests = self, False

    def __call__(self, body):
        engine, tokenizer = self.gateway.engine, tokenizer_of(self.gateway.model)
        prompt, sampling = engine.log[-1].prompt, body["sampling_params"]
        self.start = self.start or len(prompt)
        done = len(prompt) - self.start
        assert prompt[self.start :] == self.ids[:done]
        rest = self.ids[done:]
        for end, token in enumerate(rest, 1):
            tail = rest[max(0, end - 16) : end]
            text = tokenizer.decode(tail, skip_special_tokens=isinstance(engine, ScriptedVllm))
            found = next((stop for stop in sampling["stop"] if stop in text), None)
            if found or token in sampling["stop_token_ids"]:
                return Scripted(rest[:end], stop_string=found, per_event=50, abort_after=self.abort_after())
        return Scripted(rest, per_event=50, abort_after=self.abort_after())

    def assert_exact(self, row, pieces):
        ids = [token for piece in self.pieces[:pieces] for token in piece]
        assert trained_ids(row) == [token for asked in self.gateway.engine.log for token in asked.ids] == ids
        assert list(row.response_logprobs) == [logprob_of(*pair) for pair in enumerate(ids, self.start)]


@pytest.fixture(scope="module")
def serving(start_gateway, redis_url):
    @asynccontextmanager
    async def serving(model, kind):
        async with kind() as engine, start_gateway(model, engine=engine, redis=redis_url) as gateway:
            yield gateway

    return serving


@pytest.fixture(scope="module", params=[ScriptedEngine, ScriptedVllm])
async def gateway(serving, request):
    async with serving("qwen3", request.param) as gateway:
        yield gateway


async def answer_to(session, stream, **parameters):
    response = await session.ask([user("Go.")], stream=stream, **parameters)
    assert response.status == 200, response.body
    if not stream:
        [choice] = response.json["choices"]
        return choice["message"]["content"], choice["finish_reason"]
    lines = [line[5:] for line in response.body.splitlines() if line.startswith(b"data: {")]
    choices = [json.loads(line)["choices"][0] for line in lines]
    return "".join(choice["delta"].get("content", "") for choice in choices), choices[-1]["finish_reason"]


@whole_and_streamed
@pytest.mark.parametrize("case", CASES)
async def test_the_reply_goes_on_to_the_stop_string_in_its_answer(gateway, case, stream):
    pieces, stop, sampled, answer = CASES[case]
    model, session = Model(gateway, pieces), await gateway.session(on_abort="fail")
    assert await answer_to(session, stream, stop=stop) == (answer, "stop")
    model.assert_exact(*await session.rows(), sampled)
    assert len(gateway.engine.log) <= (6 if case == "a line break" else 16)


@pytest.mark.parametrize("case", [case for case in CASES if case != "a line break"])
async def test_aborts_in_any_place_change_nothing(gateway, case):
    pieces, stop, sampled, answer = CASES[case]
    chance = random.Random(case)
    for stream, abort_after in (False, lambda: 1), (True, lambda: chance.randint(1, 6)):
        model, session = Model(gateway, pieces, abort_after), await gateway.session()
        assert await answer_to(session, stream, stop=stop) == (answer, "stop")
        model.assert_exact(*await session.rows(), sampled)


@pytest.mark.parametrize("cap", [2, 3, 40])
async def test_the_cap_holds_over_all_requests(gateway, cap):
    model, session = Model(gateway, [thinking(LINES)]), await gateway.session()
    assert await answer_to(session, False, stop="\n", max_tokens=cap) == ("", "length")
    assert trained_ids(*await session.rows()) == model.ids[:cap]


async def test_a_seed_draws_no_random_number_twice(gateway):
    Model(gateway, CASES["a line break"][0])
    session, resumed = await gateway.session(sampling={"seed": 7}), "gateway_resumed_tokens_total"
    before = await gateway.metric(resumed)
    await answer_to(session, False, stop="\n")
    [row], log = await session.rows(), gateway.engine.log
    seed = row.turns[0].sampling.seed
    if isinstance(gateway.engine, ScriptedVllm):
        seeds = [asked.sampling["seed"] for asked in log]
        assert seeds[0] == seed and len(set(seeds)) == len(log) > 1
    else:
        assert {asked.sampling["sampling_seed"] for asked in log} == {seed}
    assert await gateway.metric(resumed) == before


async def test_the_echo_continues_the_row(gateway):
    pieces, stop, _, answer = CASES["a word in both"]
    Model(gateway, pieces)
    session = await gateway.session()
    reply = (await session.post("messages", Messages(None).tell("Go.").body(stop_sequences=stop))).json
    assert (reply["stop_reason"], reply["stop_sequence"]) == ("stop_sequence", "Observation:")
    assert [block[block["type"]] for block in reply["content"]] == ["Next comes Observation: a list.", answer]
    gateway.say("Done.")
    await session.chat([user("Go."), assistant(answer), user("Observation: none")])
    assert [row.num_turns for row in await session.rows()] == [2]


async def test_reasoning_that_a_special_token_ends(serving):
    thought = f"<|channel|>analysis<|message|>{LINES}<|end|>"
    async with serving("gptoss", ScriptedVllm) as gateway:
        model = Model(gateway, [thought, "<|start|>assistant<|channel|>final<|message|>One\n", "Two"])
        session = await gateway.session()
        assert await answer_to(session, False, stop="\n") == ("One", "stop")
        model.assert_exact(*await session.rows(), 2)
        assert len(gateway.engine.log) == 5
