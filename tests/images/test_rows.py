"""From images in a request to the row that the engine ran."""

import asyncio
import base64
import json
import random

import pytest
from PIL.PngImagePlugin import PngImageFile
from redis.asyncio import Redis

from client_sdk.blobs import blob_digest
from gateway_service.core.pixels import ImageLimits
from gateway_service.protocols import gemini
from gateway_service.protocols import images as reading
from gateway_service.protocols.reader import Reader
from tests.engines.tiny_vision import picture
from tests.images.support import assert_is_what_the_engine_ran, image, text
from tests.protocols.clients import Chat, Gemini, Messages, call_text, every_client
from tools.support.gateway import assistant, tool_result, trained_ids, user
from tools.support.models import model_folder
from tools.support.recording import Mixture
from tools.support.vision import PLACEHOLDER, VisionEngine, files_of, placeholder_id

A, B, C = picture(1), picture(2, 128, 64), picture(3, 64, 160, "JPEG")
MARKER = f"<|vision_start|>{PLACEHOLDER}<|vision_end|>"


def shown(gateway):
    return gateway.decode(gateway.engine.log[-1].body["input_ids"])


def assert_exact(gateway, row, files):
    assert_is_what_the_engine_ran(row, gateway.engine.turns[-1], files, gateway.engine.placeholder)


@every_client
async def test_images_in_a_user_message_and_a_tool_result(gateway, session, client):
    agent = client(session, stream=client is Messages, tools=True)
    agent.tell([text("One", client), text("Two", client), image(A, client), text("Three", client)])
    sampled = gateway.say(call_text("read", path="screen"))
    result = [image(B, client), image(C, client), text("Done", client)]
    agent.answer((await agent.ask()).call_ids, [result])
    sampled += gateway.say("Seen.")
    await agent.ask()
    sampled += gateway.say("The same.")
    heard = await agent.tell([image(A, client)]).ask()

    [row] = await session.rows()
    assert_exact(gateway, row, [A, B, C, A])
    assert [one.end - one.start for one in row.images] == [6, 8, 10, 6]
    assert [one.media_type for one in row.images] == ["image/png", "image/png", "image/jpeg", "image/png"]
    assert (trained_ids(row), heard.usage[0]) == (sampled, len(gateway.engine.turns[-1].prompt))
    assert f"One\nTwo{MARKER}Three<|im_end|>" in shown(gateway)
    # Gemini holds a result's text apart from its images.
    seen = f"Done{MARKER}{MARKER}" if client is Gemini else f"{MARKER}{MARKER}Done"
    assert f"<tool_response>\n{seen}\n</tool_response>" in shown(gateway)
    assert row.messages[0]["content"] == [
        {"type": "text", "text": "One\nTwo"},
        {"type": "image", "digest": blob_digest(A)},
        {"type": "text", "text": "Three"},
    ]
    assert [turn.notes for turn in row.turns] == [()] * 3


async def test_tokens_are_counted_as_the_engine_runs_them(gateway, session):
    agent = Messages(session).tell([image(picture(4, 320, 96), Messages)])
    counted = await session.anthropic.messages.count_tokens(**agent.body())
    gateway.say("Noise.")
    await agent.ask()
    assert counted.input_tokens == len(gateway.engine.turns[-1].prompt)
    assert files_of(gateway.engine.turns[-1]) == [picture(4, 320, 96)]


@pytest.mark.parametrize("like", ["qwen2_5_vl", "qwen3_5_nothink"])
@pytest.mark.parametrize("history", ["append", "template"])
async def test_a_row_is_the_templates_own_render(start_vision, like, history):
    """With `add_vision_id` it numbers the images, so the text of a turn depends on all earlier ones."""
    async with start_vision(like) as gateway:
        session = await gateway.session(history=history, template_kwargs={"add_vision_id": True})
        messages = [user([text("Go"), image(A)])]
        for file in (B, C):
            gateway.say("Looking.")
            messages += [await session.chat(messages), tool_result({"id": "1"}, [image(file)])]
        gateway.say("Seen.")
        await session.chat(messages)
        [row] = await session.rows()
        assert_exact(gateway, row, [A, B, C])
        assert all(f"Picture {number}: {MARKER}" in shown(gateway) for number in (1, 2, 3))


async def test_results_that_change_places_take_their_images_along(gateway, session):
    agent = Chat(session, tools=True).tell("Go")
    gateway.say(call_text("read", path="a") + "\n" + call_text("read", path="b"))
    agent.answer((await agent.ask()).call_ids[::-1], [[image(B)], [image(A)]])
    gateway.say("Seen.")
    await agent.ask()
    assert_exact(gateway, *await session.rows(), [A, B])


async def test_an_image_follows_a_result_that_the_template_would_drop_it_from(start_vision, tmp_path):
    source = (model_folder("qwen3_vl") / "chat_template.jinja").read_text()
    before, _, after = source.rpartition(MARKER)
    (template := tmp_path / "template.jinja").write_text(before + after)
    async with start_vision(chat_template=template) as gateway:
        session = await gateway.session()
        agent = Chat(session, tools=True).tell("Go")
        gateway.say(call_text("read", path="a") + "\n" + call_text("read", path="b"))
        agent.answer((await agent.ask()).call_ids, [[text("Here: "), image(A)], "None."])
        gateway.say("Seen.")
        await agent.ask()
        [row] = await session.rows()
        assert_exact(gateway, row, [A])
        assert row.turns[1].notes == ("image_moved_to_user",)
        assert "Here: [Image below]" in shown(gateway)
        assert f"None.\n</tool_response><|im_end|>\n<|im_start|>user\n{MARKER}<|im_end|>" in shown(gateway)


@pytest.mark.parametrize("escapes", [True, False])
async def test_text_that_spells_a_placeholder_stays_text(start_vision, escapes):
    async with start_vision(escape_special_tokens=escapes) as gateway:
        session = await gateway.session()
        gateway.say("Seen.")
        await session.chat([user([text(PLACEHOLDER), image(A)])])
        assert_exact(gateway, *await session.rows(), [A])
        assert PLACEHOLDER + MARKER in shown(gateway)


async def test_another_image_forks_and_so_does_a_dropped_one(gateway, session):
    for first in ([image(A)], [image(picture(5))], "[dropped]"):
        gateway.say("Seen.")
        await session.chat([user(first), assistant("Seen."), user([image(B)])])
    main, *branches = await session.rows()
    assert_exact(gateway, main, [B])
    [fork] = [row.turns[0].fork for row in branches if row.images[0].data == picture(5)]
    assert (fork.cause, fork.before) == ("message", f"user: [image {blob_digest(A)[:12]}]")
    assert (fork.change, main.turns[0].fork.change, main.turns[0].fork.after) == (
        "edited",
        "edited",
        "user: [dropped]",
    )


async def test_an_image_matches_however_it_is_spelled_and_is_stored_once(gateway, session, redis_url):
    gateway.say("Seen.")
    reply = await session.chat([user([image(A)])])
    url = image(A)["image_url"]["url"].replace("image/png", "image/jpeg")
    bare = user([{"type": "image_url", "image_url": url}])
    body = (
        json.dumps({"messages": [bare, reply, user([image(A)])]}).replace("/", "\\/").replace("+", "\\u002B")
    )
    gateway.say("Again.")
    assert (await session.post("chat/completions", body.encode())).status == 200
    async with Redis.from_url(redis_url) as redis:
        [key] = await redis.keys(f"*{session.session_id}*")
        stored = sum(map(len, await redis.hvals(key)))
    assert len(A) < stored < 1.3 * len(A)
    assert_exact(gateway, *await session.rows(), [A, A])


async def test_a_gemini_image_may_be_in_either_alphabet_with_or_without_padding(gateway, session):
    file = A + bytes(1 + -len(A) % 3)
    standard, url_safe = base64.b64encode(file).decode(), base64.urlsafe_b64encode(file).decode()
    assert standard != url_safe and standard.endswith("==")
    agent = Gemini(session)
    for data in (standard, url_safe, url_safe.rstrip("=")):
        agent.tell([{"inline_data": {"mime_type": "image/png", "data": data}}])
    # As PHP and Gson write it.
    body = json.dumps(agent.body()).replace("/", "\\/").replace("=", "\\u003d").encode()
    counted = await session.post("models/policy:countTokens", body)
    gateway.say("Seen.")
    await session.post(agent.route, body)
    assert counted.json == {"totalTokens": len(gateway.engine.turns[-1].prompt)}
    assert_exact(gateway, *await session.rows(), [file] * 3)


@pytest.mark.parametrize("encode", [base64.b64encode, base64.urlsafe_b64encode])
def test_reading_a_gemini_request_copies_no_image(encode):
    part = {"inlineData": {"data": encode(A).decode()}}
    contents = [
        Gemini.message("user", [part]),
        Gemini.message("user", "word " * 10_000),
        Gemini.message("user", "Hi."),
    ]
    body, seen = json.dumps({"contents": contents}).encode(), {}
    limits = ImageLimits(bytes=10**8, pixels=10**8, count=1)
    for _ in range(3):
        reader = Reader(seen, replace_images=False, image_limits=limits, url_params={"model": "policy"})
        reader.read(body, gemini.request.decode)
        [file] = reader.images
        assert (file.base64, file.standard_base64()) == (encode(A), base64.b64encode(A))
        assert (file.standard_base64() is file.base64) == (encode is base64.b64encode)


async def test_rows_in_json_hold_an_image_once(gateway, session):
    for words in ("One", "Two", "Three"):
        gateway.say("Seen.")
        await session.chat([user([text(words), image(A)])])
    answer = await gateway.request("GET", f"{session.path}/rows")
    assert answer.body.count(base64.b64encode(A)) == 1
    assert [row.images[0].data for row in await session.rows()] == [A] * 3


@every_client
async def test_each_request_of_a_changing_history_brings_the_engine_its_own_images(gateway, session, client):
    """Bodies this large have their repeated start cut out unread."""
    choose, agent, files = random.Random(0), client(session), []
    dropped = client.message("user", "-")
    for number in range(12):
        if number in (5, 9):
            del files[0]
            asked = (one for one in agent.history if one.get("role") == "user" and one != dropped)
            next(asked).update(dropped)
        files.append(picture(choose.randrange(8), 96, choose.choice([64, 96])))
        gateway.say(f"Step {number}.")
        await agent.tell([text("é" * choose.randrange(9), client), image(files[-1], client)]).ask()
        assert files_of(gateway.engine.turns[-1]) == files
    assert_exact(gateway, (await session.rows())[0], files)


async def test_an_echoed_image_is_not_decoded_again(start_vision, gateway, session, monkeypatch):
    decoded, loaded, load = [], [], PngImageFile.load_end
    monkeypatch.setattr(
        reading, "from_base64", lambda data, real=reading.from_base64: decoded.append(1) or real(data)
    )
    agent = Messages(session)
    async with start_vision.replica(gateway.engine) as other:
        monkeypatch.setattr(PngImageFile, "load_end", lambda self: loaded.append(1) or load(self))
        for number in range(4):
            agent.tell([image(picture(number), Messages) | {"cache_control": {"type": "ephemeral"}}])
            gateway.say("Seen.")
            await agent.ask()
            del agent.history[-2]["content"][0]["cache_control"]
        assert (len(decoded), len(loaded)) == (4, 4)
        agent.session = session.on(other)
        gateway.say("Elsewhere.")
        await agent.tell("More.").ask()
        assert len(loaded) == 4
    assert_exact(gateway, *await session.rows(), list(map(picture, range(4))))


async def test_a_reply_is_resumed_with_its_images_on_another_worker(start_vision):
    async with (
        VisionEngine(placeholder_id()) as first,
        VisionEngine(placeholder_id()) as other,
        start_vision.replica(first, engines=(first.url, other.url)) as gateway,
    ):
        session, hold = await gateway.session(), asyncio.Event()
        agent = Chat(session).tell("Hi")
        hello = gateway.say("Hello.")
        await agent.ask()
        sampled = gateway.say("One two three four.", hold=hold, hold_after=2)
        other.say(sampled[2:], abort_after=1)
        agent.tell([image(A)])
        request = await session.openai.chat.completions.create(**agent.body(), stream=True)
        async for chunk in request:
            if chunk.choices[0].delta.content and gateway.engine.in_flight:
                await gateway.engine.stop()
        [row] = await session.rows()
        assert trained_ids(row) == hello + sampled
        assert len(other.turns) == 2
        assert_is_what_the_engine_ran(row, other.turns[-1], [A], other.placeholder)


async def test_routed_experts_cover_the_tokens_of_images(start_vision):
    async with start_vision(engine={"mixture": Mixture()}) as gateway:
        session = await gateway.session(record=["routed_experts"])
        agent = Chat(session)
        for file in (A, B, C):
            gateway.say("One two three.", abort_after=2)
            await agent.tell([image(file)]).ask()
        [row] = await session.rows()
        assert_exact(gateway, row, [A, B, C])
        assert row.routed_experts.tolist() == Mixture().route(row.prompt_ids + row.response_ids).tolist()


async def test_a_sampled_placeholder_flags_its_row_and_the_next_turn_goes_round_it(gateway, session):
    agent = Chat(session).tell([image(A)])
    first = gateway.say("Fine.")
    await agent.ask()
    stray = gateway.say(f"Odd {PLACEHOLDER} words.")
    await agent.tell("Again.").ask()
    later = []
    for file in (B, C):
        later += gateway.say("Better.")
        await agent.tell([image(file)]).ask()
    main, flagged = await session.rows()
    assert_exact(gateway, main, [A, B, C])
    assert (main.stray_placeholder, trained_ids(main)) == (False, first + later)
    assert (flagged.stray_placeholder, trained_ids(flagged)) == (True, stray)
    assert [turn.notes for turn in main.turns] == [(), ("stray_placeholder_as_text",), ()]
    assert (main.turns[1].fork.cause, main.turns[1].fork.change) == ("reply", "stray_placeholder")


async def test_a_flagged_main_row_leaves_the_tokens_that_it_shares_to_a_branch(gateway, session):
    opening, first = [user([image(A)])], gateway.say("Fine.")
    opening.append(await session.chat(opening))
    aside = gateway.say("Well.")
    await session.chat([*opening, user("Why?")])
    stray = gateway.say(f"Odd {PLACEHOLDER}")
    await session.chat([*opening, user("Go on.")])
    rows = [(row.kind, row.stray_placeholder, trained_ids(row)) for row in await session.rows()]
    assert rows == [("main", True, stray), ("branch", False, first + aside)]


async def test_a_reply_is_not_resumed_after_a_placeholder(gateway, session):
    gateway.say(f"{PLACEHOLDER} and more", abort_after=2)
    assert (await session.ask([user([image(A)])])).status == 503
    assert (await session.finalize())["incidents"] == {"engine": 1}
