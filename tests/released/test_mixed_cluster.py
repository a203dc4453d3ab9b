"""During a rolling upgrade, a released replica and one of today's share a Redis."""

import pytest

from tests.engines.tiny_vision import picture
from tests.images.support import image
from tests.protocols.clients import call_text, thinking
from tests.released.comparing import less_additions
from tests.released.stories import CLIENTS, STORIES, outgrow_whole_turns
from tools.support.gateway import trained_ids, user
from tools.support.scripted_engine import ScriptedEngine
from tools.support.vision import VisionEngine, placeholder_id, vision_folder


@pytest.mark.parametrize("client", CLIENTS)
@pytest.mark.parametrize("creator", ["released", "current"])
async def test_they_take_turns_on_one_row(released, current, creator, client):
    first, second = (released, current) if creator == "released" else (current, released)
    session = await first.session(sampling={"temperature": 0.5})
    agent, sampled = CLIENTS[client](session, system="Sei kurz.", tools=True).tell("Lies 世界."), []
    for number, replica in enumerate([first, second, first, second]):
        agent.session = session.on(replica)
        sampled += replica.say(thinking(f"Schritt {number}.") + call_text("read", path=f"größe-{number}.txt"))
        agent.answer((await agent.ask()).call_ids, [f"{number} m²"])
    [row] = await session.on(second).rows()
    last = first.engine.log[-1]
    assert (row.num_turns, trained_ids(row)) == (4, sampled)
    assert row.prompt_ids + row.response_ids == last.prompt + last.ids
    assert (await agent.post()).status == 410
    old, new = [await session.on(replica).finalize() for replica in (released, current)]
    assert less_additions(new, old) == old


@pytest.mark.parametrize("story", STORIES)
async def test_a_released_replica_reads_all_that_todays_stores(released, current, story):
    session, _ = await story(current)
    for read in (type(session).summary, type(session).finalize):
        theirs = await read(session.on(released))
        assert less_additions(await read(session), theirs) == theirs


async def test_a_long_session_that_the_release_made_gets_no_revisions(released, current):
    session = await released.session(history="template")
    await outgrow_whole_turns(session.on(current))
    assert len(await session.rows()) == len(await session.on(current).rows()) > 1


async def test_each_goes_on_from_the_others_cursor(released, current):
    made = [(await released.session(session_id=f"zy{'-' * number}")).session_id for number in range(7)]
    listed, cursor = [], "zx"
    for replica in (current, current, released, current, released, released, current):
        page = (await replica.request("GET", f"/sessions?limit=1&cursor={cursor}")).json
        listed += [summary["session_id"] for summary in page["sessions"]]
        cursor = page["next_cursor"]
    assert listed == made


async def test_a_worker_that_one_adds_is_known_to_the_other(released, current):
    async def urls(replica):
        return [worker["url"] for worker in (await replica.request("GET", "/engines")).json["engines"]]

    async with ScriptedEngine() as worker:
        await released.request("POST", "/engines", {"url": worker.url})
        try:
            assert worker.url in await urls(current)
        finally:
            await current.request("DELETE", f"/engines?url={worker.url}")
        assert worker.url not in await urls(released)


@pytest.mark.parametrize(
    ("options", "stored_as"),
    [
        ({"agents": {"policy": {"train": False}}}, "format 2"),
        ({"max_turns": 1}, "format 2"),
        ({"adapter": "policy"}, "format 3"),
        ({"agents": {"judge": {}, "solver": {"adapter": "policy"}}}, "format 3"),
    ],
)
async def test_the_release_refuses_a_session_with_options_that_it_would_ignore(
    released, current, options, stored_as
):
    session = (await current.session(**options)).on(released)
    for response in (await session.ask([user("Hi.")]), await released.request("GET", f"{session.path}/rows")):
        assert (response.status, stored_as in response.error["message"]) == (409, True)


async def test_a_reply_from_the_release_clears_an_incident(released, current):
    session = await current.session()
    current.say("Lost.", broken="no_logprobs")
    assert (await session.ask([user("Hi.")])).status == 502
    assert (await current.request("GET", f"{session.path}/rows")).json["incidents"] == {"engine": 1}
    released.say("Heard.")
    await session.on(released).chat([user("Hi.")])
    assert (await session.finalize())["incidents"] == {}


async def test_the_release_fails_on_a_session_with_images(released, start_gateway, redis_url, tmp_path):
    """It would take their placeholders for text."""
    folder = vision_folder(tmp_path)
    async with (
        VisionEngine(placeholder_id()) as engine,
        start_gateway("qwen3_vl", engine=engine, folder=folder, redis=redis_url) as current,
    ):
        session = await current.session()
        assert (await released.request("GET", f"{session.path}/rows")).status == 200
        current.say("Seen.")
        await session.chat([user([image(picture(1))])])
        assert (await released.request("GET", f"{session.path}/rows")).status == 500
