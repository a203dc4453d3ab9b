"""A model whose template shows tools and renders no calls, with its own vocabulary and weights."""

import json

import pytest
import transformers

from gateway_service.local_engine.checkpoint import checkpoint_folder
from gateway_service.local_engine.process import embedded_engine
from gateway_service.server import running
from gateway_service.settings import Settings
from tools.support.gateway import connect, tool_result, trained_ids, user

GRANITE = "ibm-granite/granite-3.1-1b-a400m-instruct"
CITY = {"type": "object", "properties": {"city": {"type": "string"}}, "required": ["city"]}
WEATHER = {"name": "get_weather", "description": "Get the current weather in a city.", "parameters": CITY}
TOOLS = [{"type": "function", "function": WEATHER}]
QUESTION = [user("What is the weather in Boston now?")]


@pytest.fixture(scope="module")
async def gateway():
    with embedded_engine(GRANITE, context_length=1024) as engine:
        settings = Settings(model=GRANITE, engines=(engine,), port=0)
        async with running(settings) as url, connect(url) as gateway:
            yield gateway


async def test_a_real_call_and_its_result_are_one_row(gateway):
    session = await gateway.session(sampling={"temperature": 0, "max_tokens": 48})
    reply = await session.chat(QUESTION, tools=TOOLS)
    [call] = reply["tool_calls"]
    assert call["function"]["name"] == "get_weather"
    assert json.loads(call["function"]["arguments"]) == {"city": "Boston"}
    result = tool_result(call, '{"temperature": "17 C", "sky": "rain"}')
    answer = await session.chat([*QUESTION, reply, result], tools=TOOLS)
    assert "17" in answer["content"]

    [row] = await session.rows()
    assert [turn.notes for turn in row.turns] == [(), ()]
    tokenizer = transformers.AutoTokenizer.from_pretrained(checkpoint_folder(GRANITE))
    written, _, _ = tokenizer.decode(trained_ids(row)).partition(tokenizer.eos_token)
    history = [*QUESTION, {"role": "assistant", "content": written}, result]
    ids = [*row.prompt_ids, *row.response_ids]
    for messages in QUESTION, history:
        prompt = tokenizer.apply_chat_template(messages, TOOLS, add_generation_prompt=True, return_dict=False)
        assert ids[: len(prompt)] == prompt
