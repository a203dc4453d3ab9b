import re
from urllib.parse import urlencode

from playwright.async_api import expect

from client_sdk.viewer import listings
from tests.full.viewer.browsers import column, follow, listed, press, visit
from tests.viewer.batches import many_episodes
from tests.viewer.crowd import METADATA, ODD_NAMES, crowd

# In one call for all of them, since there are many.
RESULTS = """(queries) => queries.map((query) => {
    const input = document.querySelector("input");
    input.value = query;
    input.dispatchEvent(new KeyboardEvent("keydown", { key: "Enter" }));
    const texts = (selector) => Array.from(document.querySelectorAll(selector), (one) => one.textContent);
    return [texts("a.tr > :first-child"), texts(".empty:not([hidden]), .filter-notes").join("")];
})"""
BY_METADATA = {
    "metadata/env=code": [0],
    'metadata/env="two words"': [1],
    'metadata/env="none"': [2],
    "metadata/step=3.0": [0],
    "metadata/step>5": [1, 2],
    "metadata/step=7": [2],
    "metadata/hard=true": [0],
    "metadata/hard=False": [1],
    "metadata/hard=none metadata/step>0": [2],
    "metadata/cfg/lr=0.5": [0],
    "metadata/cfg.lr>0": [0, 1],
    "metadata/cfg/tags=b": [0],
    "metadata/größe=1": [2],
    f"metadata/seed={2**63 - 2}": [1],
}


async def results(page, queries):
    """By query, the first cell of each line, and what the page says."""
    await expect(page.locator("a.tr").first).to_be_visible()
    return dict(zip(queries, await page.evaluate(RESULTS, list(queries)), strict=True))


async def assert_finds(page, expected):
    assert await results(page, expected) == {
        query: [list(map(str, lines)), ""] for query, lines in expected.items()
    }


async def test_a_term_finds_its_lines_however_it_is_written(page, show):
    await show(crowd())
    of_metrics = [
        *("metrics/pass@1=1", '"metrics/unit tests">0.5', 'metrics/"unit tests"=1', "metrics/a:b=1"),
        *("“metrics/unit tests” >= 1", "metrics/'unit tests'=1", "metrics/точность=1", "metrics/5-shot=1"),
        *('"metrics/len<=100"=1', r'"metrics/say \"hi\""=1', "metrics/it's=1", "metrics/__proto__=1"),
    ]
    of_rewards = ["reward > 0.5", "reward==1", "reward= 1", "reward ≥.5", 'reward="1"', "reward=1e0"]
    of_text = [
        *('status="failed"', "status != ok", "don't", "don\u2019t", '"said "don\'t""', 'print("hi")'),
        *('"CAFÉ, then"', "stop=max_turns <think>", "'It said \"don'"),
    ]
    await assert_finds(
        page,
        dict.fromkeys(of_metrics, (1,))
        | dict.fromkeys(of_rewards, (3,))
        | dict.fromkeys(["reward=0.313", "reward=0.3125", "reward>=0.313 reward<1"], (2,))
        | dict.fromkeys(of_text, (4,))
        | {"advantage=+0.035": [7, 15], "advantage=\u22120.035": [0, 8]}
        | BY_METADATA,
    )


async def test_a_term_that_is_not_understood_says_so(page, show):
    await show(crowd())
    problems = {
        "metrics/pass@2=1": 'No field "metrics/pass@2". Use episode,',
        "rewad > 0": '"metrics/unit tests"',
        "metadata/evn=code": "Use metadata/env, metadata/step",
        "reward=>1": 'No operator "=>"',
        "reward<>1": 'No operator "<>"',
        "reward=0x10": 'reward takes a number or "none", not "0x10"',
        "reward=0,5": "takes a number",
        "reward<Infinity": "takes a number",
        'reward=""': "takes a number",
        "reward>none": "only with = and !=",
        ">0.5": "names no field",
        "status:ok": "write status=ok",
        "reward=1 OR reward=0": "all must hold",
        "status=ok or status=failed": 'There is no "or"',
        "reward=1 and status=ok": "all must hold",
        "not status=ok": "all must hold",
        "ok or failed": 'There is no "or"',
        "status=okay": "Nothing matches status=okay. The values here are: ok, failed.",
        "reward 0.5": "Nothing matches the text reward. It was looked for in: status,",
        "status=failed reward=1": "never all together",
    }
    for query, (lines, said) in (await results(page, problems)).items():
        assert (lines, problems[query] in said) == ([], True), (query, said)


async def test_a_half_typed_term_leaves_the_list_to_the_others(page, show):
    await show(crowd())
    notes = {
        "reward=1 turns>": "has no value yet",
        "turns> reward=1": "turns> has no",
        'reward=1 "no su': "not closed",
    }
    for query, (lines, said) in (await results(page, notes)).items():
        assert (lines, notes[query] in said) == (["3"], True), (query, said)
    counts = await page.get_by_label("Filter").evaluate(
        """(input) => [..."status=failed"].map((_, end, all) => {
            input.value = all.slice(0, end + 1).join("");
            input.dispatchEvent(new Event("input"));
            return document.querySelectorAll("a.tr").length;
        })"""
    )
    assert (0 in counts, counts[-1]) == (False, 1)
    await page.get_by_label("Filter").fill("status=f")
    await expect(page.locator(".empty")).to_contain_text("Nothing matches status=f.")


async def test_any_name_survives_the_address_and_the_hint(page, show):
    await show(crowd(), "filter=x=1")
    hint = await page.locator(".empty").text_content()
    written = re.findall(r'"metrics/(?:\\.|[^"\\])*"|metrics/[^ ,]*', hint)
    assert len(written) == len(ODD_NAMES)
    await press(page, "Escape")
    await assert_finds(page, {f"{name}=1": [1] for name in written})
    await press(page, "Escape")
    await page.get_by_label("Sort by").select_option(label="metrics/100% & #1+")
    await page.wait_for_url(re.compile("sort="))
    await page.reload()
    await expect(page.locator("[aria-sort=descending]")).to_have_text("100% & #1+")
    await expect(column(page, 1).first).to_have_text("1")
    await follow(page, urlencode({"sort": "-metrics/gone"}))
    await expect(page.locator(".filter-notes")).to_have_text('Not sorted: there is no field "metrics/gone".')


async def test_a_click_picks_just_what_it_counts(page, show):
    batch = many_episodes(4)
    # The middle two are shown alike, and are in different bars.
    for episode, reward in zip(batch.episodes, [0.3, 0.3106, 0.311, 0.3332], strict=True):
        episode.reward_score = reward
    await show(batch, urlencode({"filter": 'status = "failed" turns>0'}))
    await page.get_by_role("button", name="ok 4").click()
    await expect(page.get_by_label("Filter")).to_have_value("turns>0 status=ok")
    for number in range(4):
        await page.locator(".bars button").nth(number).click()
        await listed(page, number)
    await page.locator(".bars button").last.click()
    await listed(page, 0, 1, 2, 3)


async def test_the_replies_that_the_header_counts_can_be_found(page, show):
    batch = many_episodes(3)
    batch.episodes[1].main.turns[0].notes = ("malformed_call",)
    batch.episodes[2].main.turns[0].finish_reason = "length"
    await show(batch)
    for name, episode in {"malformed calls": 1, "cut replies": 2}.items():
        await page.locator(".overview").get_by_role("button", name=name).click()
        await listed(page, episode)
        await expect(page.get_by_label("Filter")).to_have_value(f"{name.replace(' ', '_')}>0")
        await press(page, "Escape")


async def test_long_text_is_searched_or_the_page_says_that_it_was_not(page, show, monkeypatch):
    batch = many_episodes(3)
    batch.episodes[1].error = "word " * 2000 + "needle"
    batch.episodes[2].sample = {"raw_prompt": "word " * 2000 + "needle"}
    await show(batch, "filter=needle")
    await listed(page, 1, 2)
    monkeypatch.setattr(listings, "TEXT_BUDGET", 3000)
    await show(batch, "filter=needle")
    note = "In 2 other episodes, text past the first 1,000 characters was not searched."
    await expect(page.locator(".filter-notes")).to_have_text(note)


async def test_live_sessions_are_filtered_by_their_metadata(page, start_gateway):
    async with start_gateway("qwen3") as gateway:
        for number, metadata in enumerate(METADATA):
            await gateway.session(session_id=str(number), metadata=metadata)
        await visit(page, f"{gateway.url}/ui#sort=session")
        await assert_finds(page, BY_METADATA | {"created>2020-01-01 words": [1]})
        await follow(page, "sort=metadata/step&filter=metadata/step>0")
        await listed(page, 0, 1, 2)
        await press(page, "j", "Enter")
        await expect(page.locator("h1")).to_have_text("Session 1")
        await page.reload()
        await expect(page.locator("h1")).to_have_text("Session 1")
        await press(page, "n")
        await expect(page.locator("h1")).to_have_text("Session 2")
        await press(page, "Escape")
        await expect(page.locator("a.tr[aria-current=true] code")).to_have_text("2")
        await listed(page, 0, 1, 2)
