"""Images that cannot be taken, and engines that cannot be trusted with them."""

import pytest
from PIL import Image

from gateway_service.check.episode import check_engine
from gateway_service.check.model import check_model
from gateway_service.codec import Codec
from tests.engines.scripted_vllm import ScriptedVllm
from tests.engines.tiny_vision import picture
from tests.images.support import blank, image, linked, text
from tests.protocols.clients import CLIENTS, Chat, Gemini, Messages, Responses, every_client
from tools.support.gateway import user
from tools.support.models import model_folder
from tools.support.vision import VisionEngine, placeholder_id

A = picture(1)
FLAG = "--enable-token-space-processor"


def assert_refused(response, *words, status=400):
    assert response.status == status, response.body
    assert all(word in response.error["message"] for word in words), response.error


@every_client
async def test_an_image_by_url_or_id_must_be_inlined(gateway, session, client):
    by_id = {
        Chat: linked("/etc/hostname"),
        Messages: {"type": "image", "source": {"type": "file", "file_id": "file_1"}},
        Responses: {"type": "input_image", "file_id": "file_1"},
        Gemini: linked("files/1", Gemini),
    }
    for part in (linked(f"{gateway.engine.url}/a.png", client), by_id[client]):
        response = await client(session).tell([text("See", client), part]).post()
        assert_refused(response, f"`{client.field}[0].{client.content_field}[1]`", "Inline it")
    assert not gateway.engine.log


BAD = {
    "cut short": (A[:-4000], "is broken"),
    "cut JPEG": (picture(1, kind="JPEG")[:-500], "is broken"),
    "no image": (b"<svg/>", "no PNG"),
    "empty": (b"", "no PNG"),
    "TIFF": (picture(1, kind="TIFF"), "no PNG"),
    "huge": (blank((9000, 9000)), "--max-image-pixels"),
    "narrow": (blank((1, 201)), "200 times"),
    "animated": (blank((8, 8), "GIF", save_all=True, append_images=[Image.new("1", (8, 8), 1)]), "animated"),
}


@pytest.mark.parametrize("name", BAD)
async def test_a_bad_image_names_its_message(gateway, session, name):
    file, problem = BAD[name]
    for client in CLIENTS:
        agent = client(session).tell([image(A, client)]).tell([image(file, client)])
        assert_refused(await agent.post(), f"`{client.field}[1].{client.content_field}[0]`", problem)
        agent.history.insert(0, client.message("user", "Moved."))
        assert_refused(await agent.post(), f"`{client.field}[2].{client.content_field}[0]`", problem)
    assert not gateway.engine.turns


@pytest.mark.parametrize("data", ["not base64!", "AAAAA", 'AA"A', "é", 7, None, {"a": 1}])
async def test_data_that_is_no_base64(session, data):
    part = {"type": "image", "source": {"type": "base64", "data": data}}
    assert_refused(await Messages(session).tell([part]).post(), "`messages[0].content[0]`", "base64")
    part = {"inlineData": {"data": data}}
    assert_refused(await Gemini(session).tell([part]).post(), "`contents[0].parts[0]`", "base64")


@pytest.mark.parametrize("role", ["system", "assistant"])
async def test_only_users_and_tools_send_images(session, role):
    response = await session.ask([user("Hi"), {"role": role, "content": [image(A)]}, user("Well?")])
    assert_refused(response, "`messages[1].content[0]`", "user's message")


async def test_the_limits(start_vision):
    limits = {
        "max_images": 3,
        "max_session_blob_bytes": 30_000,
        "max_image_bytes": len(A),
        "max_body_bytes": 2000,
        "max_body_image_bytes": 110_000,
    }
    async with start_vision(**limits) as gateway:
        session = await gateway.session()
        agent = Chat(session)
        for _ in range(3):
            gateway.say("Seen.")
            await agent.tell([image(A)]).ask()
        assert_refused(await agent.tell([image(A)]).post(), "`messages[6].content[0]`", "--max-images")
        assert_refused(await agent.tell([image(A)]).post(), "112000 bytes", status=413)
        assert_refused(await session.ask([user([image(picture(1, 96, 65))])]), "--max-image-bytes")
        for content in ("a" * 2000, [text("a" * 2000), image(A)]):
            assert_refused(await session.ask([user(content)]), "2000 bytes", status=413)
        assert_refused(await session.ask([user([image(picture(2))])]), "images", "30000 bytes")


@pytest.mark.parametrize("client", [Chat, Gemini])
async def test_a_message_too_large_for_text_may_be_an_image(gateway, session, client):
    file = A + bytes(7 * 2**20)
    gateway.say("Seen.")
    assert (await client(session).tell([image(file, client)]).post()).status == 200
    assert_refused(await client(session).tell("a" * 9 * 2**20).post(), "prompt is too long: 2359")
    assert [one.data == file for row in await session.rows() for one in row.images] == [True]


async def test_images_count_towards_the_context(gateway):
    session = await gateway.session(max_context_tokens=100)
    for count in (1, 50):
        response = await session.ask([user([image(blank((320, 320 + n))) for n in range(count)])])
        assert response.error["code"] == "context_length_exceeded"
    assert len(gateway.engine.log) < 5


ENGINES = {
    "without the flag": {"server_info": {"enable_token_space_processor": False}},
    "tokenizes anew": {"retokenize": lambda ids: ids[::-1]},
    "a router": {"retokenize": lambda ids: ids[1:], "router": True},
}


@pytest.mark.parametrize("name", ENGINES)
async def test_an_engine_that_may_tokenize_anew_serves_text_only(start_vision, name):
    async with start_vision(engine=ENGINES[name]) as gateway:
        tried = [exchange for exchange in gateway.engine.log if "image_data" in exchange.body]
        assert len(tried) == (name == "tokenizes anew")
        session = await gateway.session()
        assert_refused(await session.ask([user([image(A)])]), "`messages[0].content[0]`", FLAG)
        gateway.say("Hello.")
        assert (await session.chat([user("Hi")]))["content"] == "Hello."


TRANSPARENT = [
    blank((64, 64), mode="RGBA", colour=(0, 0, 0, 254)),
    blank((64, 64), "WEBP", "RGBA"),
    blank((64, 64), "GIF", "P", transparency=0),
    blank((64, 64), mode="LA"),
    blank((64, 64), mode="RGB", transparency=(0, 0, 0)),
    blank((64, 64), mode="I;16", transparency=0),
]


async def test_vllm_gets_no_image_that_it_would_paint_a_background_behind(start_vision, gateway, session):
    async with ScriptedVllm() as engine, start_vision.replica(engine) as other:
        on_vllm = await other.session()
        for file in TRANSPARENT:
            assert_refused(await on_vllm.ask([user([image(file)])]), "messages[0].content[0]", "transparent")
        assert not any("content_parts" in exchange.body for exchange in engine.log)
        await on_vllm.ask([user([image(blank((64, 64), mode="RGBA", colour="teal"))])])
        assert "content_parts" in engine.log[-1].body
    gateway.say("Seen.")
    await session.chat([user(list(map(image, TRANSPARENT)))])
    assert [one.data for one in (await session.rows())[0].images] == TRANSPARENT


async def test_a_worker_without_the_flag_is_passed_over(start_vision):
    async with (
        VisionEngine(placeholder_id(), **ENGINES["without the flag"]) as first,
        VisionEngine(placeholder_id()) as other,
        start_vision.replica(first, engines=(first.url, other.url)) as gateway,
    ):
        agent = Chat(await gateway.session()).tell("Hi")
        gateway.say("Hello.")
        await agent.ask()
        other.say(gateway.encode("Seen.<|im_end|>"))
        assert (await agent.tell([image(A)]).ask()).text == "Seen."


@pytest.mark.parametrize("max_tokens", [9, None])
async def test_a_prompt_of_another_length_is_not_stored_and_the_engine_is_asked_anew(
    start_vision, max_tokens
):
    """With no cap on the reply, the longer prompt looks to the engine like an overflow."""
    async with start_vision() as gateway:
        gateway.engine.script = lambda _: gateway.encode("Seen.<|im_end|>")
        await (await gateway.session()).chat([user([image(A)])])
        gateway.engine.token_side = 16
        session = await gateway.session()
        assert_refused(await session.ask([user([image(A)])], max_tokens=max_tokens), "tokens", status=502)
        await session.chat([user([image(A)])])
        [row] = await session.rows()
        assert [one.end - one.start for one in row.images] == [24]


async def test_a_template_without_the_placeholder_refuses(start_vision):
    async with start_vision(chat_template=model_folder("qwen2_5") / "chat_template.jinja") as gateway:
        assert_refused(await (await gateway.session()).ask([user([image(A)])]), "chat template")


async def test_replace_images_holds_for_a_vision_model(start_vision):
    async with start_vision(replace_images=True) as gateway:
        session = await gateway.session()
        gateway.say("Blind.")
        await session.chat([user([linked("x")])])
        [row] = await session.rows()
        assert (row.images, row.turns[0].notes) == ([], ("image_replaced",))


@pytest.mark.parametrize("like", ["qwen2_5_vl", "qwen3_vl", "qwen3_5_nothink"])
def test_check_goes_on_from_a_reply_with_images(start_gateway, folder_of, like):
    findings = {one.name: one.verdict for one in check_model(Codec.load(folder_of(like)))}
    assert (findings["image from the user"], findings["image in a tool result"]) == ("ok", "ok")


@pytest.mark.parametrize(("options", "verdict"), [({}, "ok"), (ENGINES["tokenizes anew"], "note")])
async def test_check_tries_images_on_the_engine(start_gateway, folder_of, options, verdict):
    codec = Codec.load(folder_of("qwen3_vl"))
    async with VisionEngine(
        codec.vision.marker.placeholder, script=lambda _: codec.stop_ids[:1], **options
    ) as engine:
        *_, found = await check_engine(codec, engine.url, None, 1e-3)
    assert (found.name, found.verdict) == ("images", verdict)
    assert ("take 70 and 12 tokens" if verdict == "ok" else FLAG) in found.detail
