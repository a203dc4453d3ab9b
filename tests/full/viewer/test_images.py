import re
from base64 import b64encode

from playwright.async_api import expect

from tests.engines.teacher import gateway_of, shown
from tests.engines.test_local_engine import serving
from tests.engines.tiny_vision import make_vision_model
from tests.full.viewer.browsers import follow, press, visit
from tests.viewer.batches import MARKUP, batch_with, long_row, row_with_images, screenshot, with_every_extra
from tools.support.gateway import user

RED, BLUE, GREEN = screenshot("red"), screenshot("blue", (200, 900)), screenshot("green")
SVG = b'<svg xmlns="http://www.w3.org/2000/svg" width="9" height="9"><script>alert(1)</script></svg>'


async def assert_shows(place, *files):
    await expect(place.locator("figcaption", has_text="\u00d7")).to_have_count(len(files))
    sources = await place.locator("img").evaluate_all("images => images.map((image) => image.src)")
    assert sources == [f"data:image/png;base64,{b64encode(file).decode()}" for file in files]


async def test_an_image_stands_for_its_run_of_ids_and_covers_no_token(page, show):
    await show(batch_with(row_with_images(RED, BLUE)), "episode=0&token=0")
    tokens = page.get_by_label("Tokens")
    await assert_shows(tokens, RED, BLUE)
    await expect(tokens.locator(".token")).to_have_count(16)
    caption = f"image/png · {len(RED):,} bytes · 300 tokens at 2:302 · 640\u00d7360"
    await expect(tokens.locator("figcaption").first).to_have_text(caption)
    for start in (2, 310):
        places = (tokens.locator(f'[data-position="{at}"]') for at in (start - 1, start, start + 300))
        before, image, after = [await place.bounding_box() for place in places]
        assert before["y"] + before["height"] <= image["y"] < image["y"] + image["height"] <= after["y"]


async def test_the_cursor_passes_an_image_in_one_step(page, show):
    await show(batch_with(row_with_images(RED, BLUE)), "episode=0&token=1")
    steps = [("ArrowRight", 2), ("ArrowRight", 302), ("ArrowLeft", 2), ("ArrowLeft", 1)]
    for key, position in [*steps, ("ArrowDown", 2), ("ArrowDown", 302), ("ArrowUp", 2)]:
        await press(page, key)
        await expect(page.locator(".cursor")).to_have_attribute("data-position", str(position))
    await page.get_by_label("Tokens").locator("img").last.click()
    await expect(page).to_have_url(re.compile("token=310"))


async def test_messages_lists_and_groups_show_images(page, show):
    await show(batch_with(row_with_images(RED, BLUE, RED), row_with_images(RED, GREEN)))
    await expect(page.locator("a.tr").first).to_contain_text("Look: [image]")
    await follow(page, "episode=0&as=messages")
    await assert_shows(page.locator(".messages"), RED, BLUE, RED)
    await expect(page.locator('[data-message="4"]')).to_contain_text(re.compile("Look:.*618:918"))
    await follow(page, "group=0")
    await assert_shows(page.locator(".shared"), RED)
    await assert_shows(page.locator(".columns"), BLUE, RED, GREEN)


async def test_only_raster_files_are_shown(page, show):
    kinds = {"image/svg+xml": "is not shown", MARKUP: "is not shown", "image/png": "cannot be read"}
    await show(batch_with(*(row_with_images(SVG, media_type=kind) for kind in kinds)))
    for index, (kind, remark) in enumerate(kinds.items()):
        await follow(page, f"episode={index}")
        await expect(page.locator("figcaption")).to_have_text(re.compile(f"^{re.escape(kind)} .*{remark}$"))
        await expect(page.locator("img")).to_have_count(0)


async def test_a_rows_extras_are_named(page, show):
    await show(batch_with(with_every_extra(row_with_images(RED)), long_row(1, 2, 2)), "episode=0")
    await expect(page.locator(".panel").first.locator("dd")).to_have_text(
        ["1, in 300 tokens", "8 a token in 48 layers", "mean size 3.000", "mean logprob -1.250"]
    )
    await expect(page.locator(".status")).to_contain_text("teacher -1.25 drawn from 3 ids")
    await expect(page.locator(".note")).to_contain_text("sampled an image's placeholder: main.")
    await follow(page, "episode=1")
    await expect(page.locator(".panel h2").first).to_have_text("Turn 1 of main")
    await expect(page.locator(".note")).to_have_count(0)


async def test_a_live_session_shows_its_images_and_the_one_that_it_forked_at(page, tmp_path):
    model = make_vision_model(tmp_path)
    async with serving(model) as (engine, _), gateway_of(model, engine) as gateway:
        session = await gateway.session(sampling={"max_tokens": 3, "temperature": 0})
        await session.chat([user(shown("Look.", [BLUE, RED]))])
        await session.chat([user(shown("Look.", [BLUE, GREEN]))])
        await visit(page, f"{gateway.url}/ui#session={session.session_id}&token=0")
        await assert_shows(page.get_by_label("Tokens"), BLUE, GREEN)
        await expect(page.get_by_label("Tokens")).not_to_contain_text("image_pad")
        await page.locator(".places button").click()
        await assert_shows(page.locator(".cursor"), GREEN)
        await press(page, "]", "m")
        await assert_shows(page.locator(".messages"), BLUE, RED)
