"""Finding text, and the least likely tokens."""

import re

import pytest
from playwright.async_api import expect

from client_sdk import Batch, TaskResult
from tests.full.viewer.browsers import press
from tests.viewer.batches import VOCABULARY, batch_of_bytes, episode, long_row
from tests.viewer.dialogue import ask, record
from tools.support.gateway import user

POSITIONS = "tokens => tokens.map((token) => Number(token.dataset.position))"


async def found(page, query):
    await page.get_by_label("Find in row").fill(query)
    return await page.locator(".found").evaluate_all(POSITIONS)


async def test_a_character_that_is_split_over_tokens(page, show):
    text = "İİ ẞ 世界 👩‍🚀 Café ΟΔΟΣ Straße e\u0301te\u0301 \ufffd end".encode()
    # A token for each byte, as with byte fallback, and then tokens that end in the middle of characters.
    for size in (1, 2, 5):
        await show(batch_of_bytes([text[at : at + size] for at in range(0, len(text), size)]), "episode=0")
        spelled = {"CAFE\u0301": "Café", "οδος": "ΟΔΟΣ", "STRASSE": "Straße", "été": "e\u0301te\u0301"}
        spelled |= {"ii ss": "İİ ẞ", "İİ".lower(): "İİ"}
        for query in ("界", "世界 👩", "🚀", "\ufffd", "end", *spelled):
            wanted = spelled.get(query, query).encode()
            start = text.index(wanted)
            tokens = list(range(start // size + 1, (start + len(wanted) - 1) // size + 2))
            assert await found(page, query) == tokens, (size, query)
            assert await page.locator(".cursor").evaluate_all(POSITIONS) == tokens[:1]
        for query in ("xe4", "丗", "cafe"):
            assert await found(page, query) == []
            await expect(page.locator(".finder small")).to_have_text("no match")


async def test_escapes_that_the_model_wrote_and_bytes_of_no_character_stay_as_they_are(page, show):
    tokens = [rb"\xde", rb"\xad", b" ", b"\xe4", b"\xe4\xb8", b"\x96", b"\xed\xa0", b"\x80"]
    await show(batch_of_bytes(tokens), "episode=0")
    hits = {"\u07ad": [], "xad": [2], r"\xde\xad": [1, 2], "世": [5, 6], r"\xb8": [5], "\ufffd": []}
    assert {query: await found(page, query) for query in hits} == hits


async def test_find_from_the_messages_shows_the_match(page, show):
    await show(batch_of_bytes([b"hay\n"] * 300 + [b"NEE", b"DLE"]), "episode=0")
    await expect(page.locator(".cursor")).to_be_visible()
    await press(page, "m", "/", *"NEEDLE", "Enter")
    await expect(page.locator(".found")).to_have_text(["NEE", "DLE"])
    await expect(page.locator(".found").last).to_be_in_viewport()
    await expect(page.get_by_label("Find in row")).to_be_focused()


async def test_the_list_of_turns_has_a_split_character_whole(page, show):
    batch = batch_of_bytes([b"\xe4\xb8", b"\x96"])
    batch.episodes[0].main.messages[-1] = {"role": "assistant", "content": "", "reasoning_content": "世"}
    await show(batch, "episode=0")
    await expect(page.locator(".preview")).to_have_text("世")


async def test_a_real_vocabulary_splits_a_character_and_a_copy_has_it_whole(page, show, gateway):
    async def play(agent, _):
        await ask(agent, "policy", "A 🦩 and 龘.", user("Which?"))
        return TaskResult(reward=1.0)

    batch = await record(gateway, play)
    row = batch.episodes[0].main
    ids = row.prompt_ids + row.response_ids
    await show(batch, "episode=0")
    tokens = await found(page, "🦩")
    assert len(tokens) > 1
    assert gateway.decode([ids[position] for position in tokens]).strip() == "🦩"
    await page.get_by_label("Tokens").focus()
    await page.locator(".found").evaluate_all(
        """(tokens) => {
            getSelection().setBaseAndExtent(tokens[0], 0, tokens.at(-1), 1);
            document.body.append(document.createElement("textarea"));
        }"""
    )
    await press(page, "ControlOrMeta+c")
    await page.locator("textarea").press("ControlOrMeta+v")
    await expect(page.locator("textarea")).to_have_value(re.compile("^ ?🦩$"))


@pytest.mark.parametrize("mode", ["tokens", "messages"])
async def test_s_ranks_the_trained_tokens_of_all_rows(page, show, mode):
    rows = [long_row(1, 2, 3) for _ in range(3)]
    for index, logprobs in enumerate([[-1.0, -8.0, -0.1], [-9.0, -0.2, -7.0], [-20.0] * 3]):
        rows[index].response_logprobs, rows[index].turns[0].id = logprobs, f"turn {index}"
    rows[2].response_mask, rows[2].kind, rows[1].kind = [0] * 3, "frozen", "branch"
    await show(Batch([episode(*rows)], VOCABULARY), f"episode=0&row=2&as={mode}")
    steps = [("s", 1, 1, -9), ("s", 2, 0, -8), ("s", 3, 1, -7), ("S", 2, 0, -8), ("S", 1, 1, -9)]
    for key, rank, row, logprob in [*steps, ("S", 6, 0, -0.1), ("s", 1, 1, -9)]:
        await press(page, key)
        await expect(page.locator(".status")).to_contain_text(f"logprob {logprob} ")
        await expect(page.locator(".status .remark")).to_have_text(f"least likely {rank} of 6")
        assert await page.get_by_label("Row", exact=True).evaluate("picker => picker.selectedIndex") == row
    await show(Batch([episode(rows[2])], VOCABULARY), "episode=0")
    await press(page, "s")
    await expect(page.locator(".status .remark")).to_have_text("no token is trained")
