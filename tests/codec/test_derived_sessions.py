"""Sessions through the gateway, on formats that are derived."""

import json
from contextlib import asynccontextmanager

import pytest
from tokenizers import Tokenizer

from gateway_service.server import running
from gateway_service.settings import Settings
from tests.codec.kinds import KINDS, save_model, template
from tests.codec.talk import TOOLS
from tools.support.gateway import connect, tool_result, trained_ids, user
from tools.support.scripted_engine import ScriptedEngine

SCHEMAS = list(TOOLS.schemas)


@asynccontextmanager
async def serving(folder, **settings):
    """The gateway, and the model's tokenizer."""
    async with ScriptedEngine() as engine:
        settings = Settings(model=str(folder), engines=(engine.url,), port=0, **settings)
        async with running(settings) as url, connect(url, engine) as gateway:
            yield gateway, Tokenizer.from_file(str(folder / "tokenizer.json"))


@pytest.mark.parametrize(("history", "renames"), [("append", False), ("append", True), ("template", True)])
async def test_the_model_sees_its_own_ids_even_after_a_fork(tmp_path, redis_url, history, renames):
    folder = save_model(tmp_path, KINDS["ids_alone"])
    async with serving(folder, redis=redis_url) as (gateway, tokenizer):
        session, messages, ids = await gateway.session(history=history), [user("Go")], set()
        for number in range(2):
            gateway.engine.say(tokenizer.encode("<|do|>functions.run:5<|with|>{}<|done|><|over|>").ids)
            reply = await session.chat(messages, tools=SCHEMAS)
            [call] = reply["tool_calls"]
            ids.add(call["id"])
            if renames:
                call["id"] = f"mine_{number}"
            messages += [reply, tool_result(call, "A")]
        for last in "A", "edited":
            gateway.engine.say(tokenizer.encode("Done<|over|>").ids)
            messages[2]["content"] = last
            if last == "edited" and renames:
                # Nothing ties a renamed call to its turn once the history before it has changed.
                del messages[3:]
            await session.chat(messages, tools=SCHEMAS)
            seen = tokenizer.decode(gateway.engine.log[-1].prompt, skip_special_tokens=False)
            assert seen.count("functions.run:5") == len(messages) - 1
        assert len(ids) == 2 and len(await session.rows()) == 2


async def test_a_call_that_the_agent_turns_to_another_tool_is_shown_so(tmp_path):
    async with serving(save_model(tmp_path, KINDS["ids_alone"])) as (gateway, tokenizer):
        gateway.engine.say(tokenizer.encode("<|do|>functions.run:5<|with|>{}<|done|><|over|>").ids)
        session = await gateway.session()
        reply = await session.chat([user("Go")], tools=SCHEMAS)
        [call] = reply["tool_calls"]
        call["function"]["name"] = "edit"
        gateway.engine.say(tokenizer.encode("Done<|over|>").ids)
        await session.chat([user("Edit"), reply, tool_result(call, "A")], tools=SCHEMAS)
        assert tokenizer.decode(gateway.engine.log[-1].prompt).count("functions.edit:0") == 2


async def test_a_session_from_before_its_format_was_corrected_finalizes_whole(tmp_path, redis_url):
    folder = save_model(tmp_path, template(hint=" Reply with <|act|> followed by a JSON list."))
    async with serving(folder, redis=redis_url, reply_format="hermes") as (old, tokenizer):
        sampled = tokenizer.encode('<tool_call>{"name": "run", "arguments": {}}</tool_call><|over|>').ids
        old.engine.say(sampled)
        session = await old.session()
        await session.chat([user("Go")], tools=SCHEMAS)
    async with serving(folder, redis=redis_url) as (new, _):
        assert (await session.on(new).ask([user("Go")])).status == 409
        [row] = await session.on(new).rows()
    assert trained_ids(row) == sampled


async def test_a_format_file_lets_a_model_call_tools(tmp_path):
    folder = save_model(tmp_path, template())
    async with serving(folder) as (gateway, _):
        refusal = await (await gateway.session()).ask([user("Go")], tools=SCHEMAS)
        assert refusal.status == 400 and "--reply-format-file" in refusal.error["message"]
    (folder / "format.json").write_text(json.dumps({"call": "<do $name>$arguments</do>"}))
    async with serving(folder, reply_format_file=folder / "format.json") as (gateway, tokenizer):
        gateway.engine.say(tokenizer.encode('<do run>{"cmd": "ls"}</do><|over|>').ids)
        reply = await (await gateway.session()).chat([user("Go")], tools=SCHEMAS)
    assert reply["tool_calls"][0]["function"] == {"name": "run", "arguments": '{"cmd": "ls"}'}
