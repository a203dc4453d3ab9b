import re

import pytest
from playwright.async_api import expect

from client_sdk import Batch
from client_sdk.records import Sampling, Vocabulary
from tests.full.viewer.browsers import follow, press
from tests.full.viewer.story import ANSWER
from tests.viewer.batches import VOCABULARY, episode, long_row

DRAWN = """tokens => tokens.map(token => ({
    text: token.textContent,
    underlined: getComputedStyle(token).borderBottomStyle === "solid",
    boxed: getComputedStyle(token).boxShadow !== "none",
    heat: Number(token.style.getPropertyValue("--heat")),
    fits: token.getBoundingClientRect().right <= token.closest(".virtual").getBoundingClientRect().right,
}))"""


@pytest.mark.parametrize("index", [0, 1, 2])
async def test_every_token_is_drawn_once_as_it_is_trained(page, show, story, index):
    row = story.episodes[0].trajectories[index]
    ids, padding = row.prompt_ids + row.response_ids, [0] * len(row.prompt_ids)
    await page.set_viewport_size({"width": 1100, "height": 4000})
    await show(story, f"episode=0&row={index}")
    drawn = await page.locator("[data-position]").evaluate_all(DRAWN)
    assert [token["text"] for token in drawn] == [story.vocabulary.pieces[token] for token in ids]
    assert [token["underlined"] for token in drawn] == padding + row.response_mask
    assert [token["boxed"] for token in drawn] == [token in story.vocabulary.special_ids for token in ids]
    assert all(token["fits"] for token in drawn)
    logprobs = padding + row.response_logprobs
    heats = [drawn[position]["heat"] for position in sorted(range(len(ids)), key=logprobs.__getitem__)]
    assert heats == sorted(heats, reverse=True)
    assert heats[0] > heats[-1]


async def test_a_tokens_id_and_logprob_show_by_keyboard_and_on_hover(page, show, story):
    row = story.episodes[0].main
    await show(story, "episode=0")

    async def describes(selector, offset):
        await expect(page.locator(selector)).to_contain_text(f"response_ids[{offset}]")
        text = await page.locator(selector).text_content()
        token, logprob = re.search(r"id (\d+) mask 1 logprob (\S+)", text).groups()
        assert int(token) == row.response_ids[offset]
        assert float(logprob) == pytest.approx(row.response_logprobs[offset], rel=1e-5)

    await press(page, "ArrowRight")
    await describes(".status", 1)
    await press(page, "ArrowDown", "ArrowUp", "ArrowLeft", "ArrowLeft")
    await expect(page.locator(".status")).to_contain_text(f"mask 0 prompt_ids[{len(row.prompt_ids) - 1}]")
    await page.locator(f"[data-position='{len(row.prompt_ids) + 5}']").hover()
    await describes(".tip", 5)
    for offset in sorted(range(len(row.response_ids)), key=row.response_logprobs.__getitem__)[:3]:
        await press(page, "s")
        await describes(".status", offset)


async def test_a_weight_update_is_marked_at_its_token(page, show, story):
    row = story.episodes[0].main
    boundary = len(row.prompt_ids) + row.turns[2].weight_versions[1].start
    await show(story, f"episode=0&token={boundary}")
    await expect(page.locator(".heading.weights")).to_contain_text("step-41 → step-42")
    await expect(page.locator(".heading.weights + .line .token").first).to_contain_class("cursor")
    await expect(page.locator(".status")).to_contain_text("weights step-42")
    await press(page, "ArrowLeft")
    await expect(page.locator(".status")).to_contain_text("weights step-41")


async def test_the_tree_leads_to_each_row_and_the_url_follows(page, show, story):
    await show(story, "episode=0")
    await expect(page.locator(".node b")).to_have_text(["1", "2", "3", "3", "4", "5", "1"])
    await expect(page.locator(".node[aria-level='2']")).to_contain_text("grep -rn")
    await press(page, "j", "j", "k")
    await expect(page.get_by_text("context here, trained in main").last).to_be_visible()
    row = story.episodes[0].trajectories[1]
    await expect(page).to_have_url(re.compile(f"row=1&token={len(row.prompt_ids) + row.turns[1].start}$"))
    await page.reload()
    await expect(page.locator("aside h2").first).to_have_text("Turn 2 of branch 1")
    await press(page, "]")
    await expect(page.locator("aside h2").first).to_have_text("Turn 1 of branch 2")


async def test_messages(page, show, story):
    await show(story, "episode=0&row=1")
    await press(page, "m")
    roles = [message["role"] for message in story.episodes[0].trajectories[1].messages]
    await expect(page.locator(".message header b")).to_have_text(roles)
    tags = ["turn 1 · not trained here", "turn 2 · not trained here", "turn 3 · trained"]
    await expect(page.locator(".message .tag")).to_have_text(tags)
    await follow(page, "episode=0&as=messages")
    await expect(page.locator(".message").last).to_contain_text(ANSWER)


async def test_find_spans_tokens_and_wraps_around(page, show, story):
    await show(story, "episode=0")
    await press(page, "/", *"test -q")
    for count in ("1 of 2", "2 of 2", "1 of 2"):
        await expect(page.locator(".finder small")).to_have_text(count)
        await expect(page.locator(".cursor")).to_have_text("pytest")
        await press(page, "Enter")


async def test_copying_gives_the_tokens_own_text(page, show, story):
    await show(story, "episode=0")
    row = story.episodes[0].main
    select = """([from, to]) => {
        const token = (position) => document.querySelector(`[data-position="${position}"]`);
        getSelection().setBaseAndExtent(token(from), 0, token(to), 1);
        document.body.append(document.createElement("textarea"));
    }"""
    await page.evaluate(select, [len(row.prompt_ids), len(row.prompt_ids) + 9])
    await press(page, "ControlOrMeta+c")
    await page.locator("textarea").press("ControlOrMeta+v")
    text = "".join(story.vocabulary.pieces[token] for token in row.response_ids[:10])
    await expect(page.locator("textarea")).to_have_value(text)


async def test_a_zeroed_mask_is_not_shown_as_trained(page, show):
    row = long_row(2, 4, 4)
    row.response_mask = [0] * len(row.response_mask)
    await show(Batch([episode(row)], VOCABULARY), "episode=0")
    await expect(page.locator(".tokens .heading.masked")).to_contain_text(["masked", "masked"])
    await expect(page.locator(".tokens .trained")).to_have_count(0)
    await expect(page.locator(".note")).to_contain_text("Not scored")


async def test_ids_with_no_text_and_large_seeds_are_exact(page, show):
    row = long_row(1, 2, 2)
    row.turns[0].sampling = Sampling(seed=2**63 - 1)
    await show(Batch([episode(row)], Vocabulary()), "episode=0&row=9&token=x")
    ids = row.prompt_ids + row.response_ids
    await expect(page.locator("[data-position]")).to_have_text([f"id {token}" for token in ids])
    await expect(page.locator("aside")).to_contain_text(f"seed {2**63 - 1}")


async def test_an_episode_with_no_rows_shows_its_error(page, show, story):
    await show(story, "episode=10")
    await expect(page.locator("pre.error")).to_contain_text("The sandbox did not start.")
