import pydantic
import pytest

from tests.protocols.clients import Responses, call_text, thinking, whole_and_streamed
from tools.support.gateway import trained_ids, user

PATCH = {
    "type": "custom",
    "name": "patch",
    "description": "Edit files.",
    "format": {"type": "grammar", "syntax": "lark", "definition": "start: /.+/"},
}
FILES = {"type": "namespace", "name": "files", "description": "On disk.", "tools": [Responses.tool, PATCH]}
SEARCH = {"type": "tool_search", "execution": "client", "description": "Find tools.", "parameters": {}}


def last_prompt(gateway):
    return gateway.decode(gateway.engine.log[-1].prompt)


def message(role, text):
    return {
        "type": "message",
        "id": "msg_own",
        "role": role,
        "content": [{"type": "input_text", "text": text}],
    }


async def test_the_parse_helper_takes_a_string_as_input(gateway, session):
    class Sum(pydantic.BaseModel):
        answer: int

    gateway.say('{"answer": 4}')
    reply = await session.openai.responses.parse(model="policy", input="2 + 2?", text_format=Sum)
    assert reply.output_parsed == Sum(answer=4)
    assert last_prompt(gateway).startswith("<|im_start|>user\n2 + 2?<|im_end|>")


@whole_and_streamed
async def test_logprobs_are_the_engines(gateway, session, stream):
    gateway.say("Hello there")
    agent = Responses(session, stream).tell("Hi.")
    await agent.ask(include=["message.output_text.logprobs"])
    entries = agent.reply.output[0].content[0].logprobs[:2]
    assert [entry.token for entry in entries] == ["Hello", " there"]
    assert [entry.logprob for entry in entries] == gateway.engine.log[0].logprobs[:2]


async def test_a_length_cut_ends_with_the_event_that_codex_accepts(gateway, session):
    gateway.say("one two three")
    agent = Responses(session, stream=True).tell("Count.")
    await agent.ask(max_output_tokens=2)
    assert agent.events[-1].type == "response.completed"
    assert (agent.reply.status, agent.reply.incomplete_details.reason) == ("incomplete", "max_output_tokens")


@whole_and_streamed
async def test_namespaced_and_custom_tools_get_calls_of_their_own_kind(gateway, session, stream):
    calls = [call_text("files__read", path="a"), call_text("files__patch", input="+ a line \n")]
    sampled = gateway.say("\n".join(calls)) + gateway.say("Done.")
    agent = Responses(session, stream).tell("Go.")
    await agent.ask(tools=[FILES])
    read, patch = agent.reply.output
    assert (read.type, read.namespace, read.name) == ("function_call", "files", "read")
    assert (patch.type, patch.namespace, patch.name) == ("custom_tool_call", "files", "patch")
    assert patch.input == "+ a line \n"
    assert all(text in last_prompt(gateway) for text in ("On disk.", "Edit files.", "start: /.+/"))

    agent.answer([read.call_id], [[{"type": "input_text", "text": "text"}]])
    agent.history.append({"type": "custom_tool_call_output", "call_id": patch.call_id, "output": "patched"})
    await agent.ask(tools=[FILES])
    [row] = await session.rows()
    assert trained_ids(row) == sampled
    assert row.turns[0].notes == ("namespace_flattened", "custom_tool_as_function")


@pytest.mark.parametrize(
    ("call", "kind", "field"),
    [
        (call_text("patch", diff="x"), "custom_tool_call", "input"),
        (call_text("nope", diff="x"), "function_call", "arguments"),
    ],
)
async def test_the_models_mistake_in_a_call_reaches_the_agent(gateway, session, call, kind, field):
    gateway.say(call)
    [item] = (await Responses(session).tell("Go.").post(tools=[PATCH])).json["output"]
    assert (item["type"], item[field].replace(" ", "")) == (kind, '{"diff":"x"}')


@whole_and_streamed
async def test_tools_that_a_search_finds_can_be_called(gateway, session, stream):
    gateway.say(call_text("tool_search", query="files"))
    gateway.say(call_text("files__read", path="a"))
    agent = Responses(session, stream).tell("Go.")
    await agent.ask(tools=[SEARCH])
    [search] = agent.reply.output
    assert (search.type, search.execution, search.arguments) == (
        "tool_search_call",
        "client",
        {"query": "files"},
    )
    agent.history.append({"type": "tool_search_output", "call_id": search.call_id, "tools": [FILES]})
    await agent.ask(tools=[SEARCH])
    assert agent.reply.output[0].namespace == "files"
    assert "Tools loaded: files__read, files__patch" in last_prompt(gateway)
    assert "Read a file." in last_prompt(gateway)


async def test_codexs_shapes_stay_in_one_row(gateway, session):
    """Tools in an item, several opening messages, ids of its own, and each reply as three items."""
    extras = {
        "store": False,
        "include": ["reasoning.encrypted_content"],
        "reasoning": {"effort": "high", "summary": "auto"},
        "text": {"verbosity": "low"},
        "prompt_cache_key": "thread",
        "client_metadata": {"window": "1"},
        "tools": [{"type": "web_search"}],
    }
    history = [{"type": "additional_tools", "role": "developer", "tools": [FILES]}]
    history += [message("developer", "Rules."), message("developer", "More rules."), message("user", "Go.")]
    sampled = []
    for _ in range(3):
        sampled += gateway.say(f"{thinking('Next.')}Looking.\n{call_text('files__read', path='a')}")
        thought, text, call = (await session.post("responses", {"input": history, **extras})).json["output"]
        result = {
            "type": "function_call_output",
            "id": "fco_own",
            "call_id": call["call_id"],
            "output": "text",
        }
        history += [thought | {"encrypted_content": None}, text, call, result]
    [row] = await session.rows()
    assert trained_ids(row) == sampled
    assert {"hosted_tool_left_out", "tools_moved_to_start"} < set(row.turns[-1].notes)
    assert all(text in last_prompt(gateway) for text in ("Rules.", "More rules.", "files__read"))


async def test_two_replies_side_by_side_stay_two(gateway, session):
    sampled = (
        gateway.say(thinking("A.") + "One.") + gateway.say(thinking("B.") + "Two.") + gateway.say("Three.")
    )
    agent = Responses(session).tell("Count.")
    await agent.ask()
    await agent.ask()
    agent.history.append(user("Go on."))
    await agent.ask()
    [row] = await session.rows()
    assert trained_ids(row) == sampled
