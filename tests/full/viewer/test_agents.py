import re

import pytest
from playwright.async_api import expect

from client_sdk import Batch, TaskResult
from tests.full.viewer.browsers import column, follow, press, visit
from tests.released.files import BATCH
from tests.viewer.batches import MARKUP, batch_with, long_row, with_every_extra
from tests.viewer.dialogue import AGENTS, ANSWER, WISH, ask, booking, endings, masked, record
from tools.support.gateway import assistant, user


@pytest.fixture(scope="module")
async def batches(start_gateway):
    async with start_gateway("qwen3") as gateway:
        return {"booking": await booking(gateway), "endings": await endings(gateway)}


def panel(page, title):
    return page.locator(".panel").filter(has=page.locator("h2", has_text=re.compile(f"^{title}")))


def fact(page, title, name):
    return panel(page, title).locator(f"dt:text-is('{name}') + dd")


async def test_each_row_has_its_agent_and_what_that_agent_earned(page, show, batches):
    await show(batches["booking"], "episode=0")
    names = [r"^main \(solver\), row 0", r"^branch 1 \(critic\), row 1", r"^frozen 1 \(customer\), row 2: 0 "]
    await expect(page.locator("option")).to_have_text(list(map(re.compile, names)))
    await expect(panel(page, "Row").locator("dd")).to_have_text(["solver", "0.750", "0.000"])
    await press(page, "]")
    await expect(panel(page, "Row").locator("dd")).to_have_text(["critic", "0.000", "-2.000"])
    card = page.locator(".fork-card").first
    await expect(card.locator("h3")).to_have_text("Another agent spoke")
    await expect(card.locator("del, ins")).to_have_text(["solver", "critic"])
    await press(page, "]")
    await expect(panel(page, "Row").locator("dd")).to_have_text(["customer", "no, this agent is frozen"])
    await expect(page.locator(".tokens .heading.masked")).to_contain_text("frozen")
    await expect(page.locator(".tokens .trained")).to_have_count(0)
    await press(page, "m")
    await expect(page.locator(".message .tag")).to_have_text("turn 1 · frozen")


async def test_a_turn_has_its_reward_time_cache_and_malformed_call(page, show, batches):
    row = batches["booking"].episodes[0].main
    row.turns[0].cached_tokens = 16
    await show(batches["booking"], "episode=0")
    await expect(fact(page, "Turn 1", "reward")).to_have_text("-0.250")
    assert float(await fact(page, "Turn 1", "seconds").text_content()) == pytest.approx(
        row.turns[0].seconds, abs=1e-3
    )
    await expect(fact(page, "Turn 1", "cached")).to_have_text(f"16 of {len(row.prompt_ids)} prompt tokens")
    await expect(fact(page, "Turn 1", "notes")).to_contain_text("malformed_call")
    await expect(page.locator(".node .tag", has_text="malformed call")).to_have_count(1)
    await expect(page.locator(".node .tag.earned")).to_have_text("reward -0.250")
    await expect(fact(page, "Episode", "before turn rewards")).to_have_text("1.000")
    await press(page, "m")
    await expect(page.locator(".message .tag").first).to_have_text("turn 1 · trained · reward -0.250")
    await press(page, "j")
    await expect(fact(page, "Turn 2", "finish")).to_have_text("stop")
    await expect(fact(page, "Turn 2", "reward")).to_have_count(0)


async def test_equal_rewards_give_a_signal_when_an_agents_differ(page, show, batches):
    await show(batches["booking"], "group=0")
    await expect(page.locator(".column b", has_text="reward")).to_have_text(["reward 0.750"] * 2)
    await expect(page.locator(".note")).to_have_count(0)


async def test_the_list_says_why_each_ended_and_a_failure_can_be_scored(page, show, batches):
    for episode in batches["endings"].episodes:
        episode.model_seconds, episode.other_seconds = 2.0, 5.0
    await show(batches["endings"])
    for figure in ("pass@10.333", "pass@31.000", "2.0 model 5.0 other", "main guessed2", "earlier attempts1"):
        await expect(page.locator(".overview")).to_contain_text(figure)
    await expect(column(page, 4)).to_have_text(["done", "max_turns", "error"])
    await expect(column(page, 5)).to_have_text(["1.000", "-1.000", "–"])  # noqa: RUF001
    for query, episode in {"stop=max_turns": "1", "main_guessed=1 status=ok": "0", "repeat=2": "2"}.items():
        await page.get_by_label("Filter").fill(query)
        await expect(column(page, 1)).to_have_text([episode])
    await follow(page, "episode=1")
    await expect(page.locator(".overview")).to_contain_text("stopmax_turnsreward-1.000")
    await expect(page.locator("main")).not_to_contain_text("Not scored")
    for words in ("more turns than max_turns allows", "Incidents: max_turns 1 (requests that failed"):
        await expect(page.locator(".ending p")).to_contain_text(words)


async def test_a_guess_and_an_earlier_attempt_are_told(page, show, batches):
    await show(batches["endings"], "episode=0")
    await expect(page.locator(".note")).to_contain_text("is a guess")
    await expect(page.locator(".ending")).to_contain_text("after 1 earlier attempt (infrastructure)")
    await expect(fact(page, "Earlier attempts", "stop")).to_have_text("infrastructure")
    await expect(fact(page, "Earlier attempts", "error")).to_contain_text("The sandbox went away.")


async def test_a_command_that_crashed_and_was_graded_says_so(page, show):
    batch = batch_with(long_row(1, 2, 2))
    batch.episodes[0].metadata = {"agent_exit_status": 3, "agent_output": "No such tool."}
    await show(batch, "episode=0")
    await expect(page.locator("pre.error")).to_have_text("The agent exited with status 3. No such tool.")


async def test_a_row_that_exports_leave_out_is_not_called_trained(page, show):
    await show(batch_with(with_every_extra(long_row(1, 2, 2))), "episode=0")
    await expect(page.locator("option")).to_have_text("main: 4 tokens, left out of exports")
    await expect(page.locator(".tokens .heading").last).to_contain_text("turn 1left out of exports")
    await expect(fact(page, "Turn 1", "tokens")).to_have_text("2 sampled, 0 trained here")
    await press(page, "m")
    await expect(page.locator(".message .tag")).to_have_text("turn 1 · not trained here")


async def test_a_masked_or_unscored_row_is_not_called_trained(page, show, gateway):
    await show(await masked(gateway), "episode=1")
    await expect(page.locator(".note")).to_contain_text("mask_unfinished_episode masked its rows")
    await follow(page, "episode=2")
    await expect(page.locator("option").first).to_contain_text("tokens trainable")
    await expect(page.locator(".tokens .heading").last).to_contain_text("turn 1trainable")
    await expect(fact(page, "Turn 1", "tokens")).to_contain_text("trainable here")
    await press(page, "m")
    await expect(page.locator(".message .tag")).to_have_text("turn 1 · trainable")


async def test_a_frozen_row_never_stands_in_for_the_main_one(page, show, batches):
    await show(batches["endings"], "group=0")
    await expect(page.locator(".column").first).to_contain_text("Fine.")
    await expect(page.locator(".column").last).to_contain_text("The solver did not start.")
    await expect(page.locator(".column").last.locator(".message")).to_have_count(0)
    await follow(page, "episode=2")
    await expect(page.locator("option")).to_contain_text(["frozen 1 (customer)"])


async def test_other_text_appended_to_a_reply(page, gateway, session):
    gateway.say("Run it END", end="", stop_string="END")
    await session.chat([user("Hi")], stop=["END"])
    for added in ("END one", "END two"):
        gateway.say("Done.")
        await session.chat([user("Hi"), assistant(f"Run it {added}"), user("More")])
    await visit(page, f"{gateway.url}/ui#session={session.session_id}")
    await expect(page.locator(".fork-card h3")).to_have_text("The agent added other text to a reply")
    await expect(page.locator(".fork-card").locator("del, ins")).to_have_text(["one", "two"])


async def test_a_live_session_can_be_matched_to_its_batch(page, show, start_gateway):
    seen = []

    async def play(agent, repeat):
        await ask(agent, "solver", ANSWER, user(WISH))
        await visit(page, f"{agent.gateway.url}/ui#filter=repeat={repeat}")
        await expect(column(page, 1)).to_have_text([agent.session_id])
        cells = await page.locator("a.tr").get_by_role("cell").all_text_contents()
        await press(page, "Enter")
        await expect(fact(page, "Session", "run")).to_have_text(cells[2])
        seen.append(cells[2:5])
        return TaskResult(reward=1.0)

    async with start_gateway("qwen3") as gateway:
        await gateway.session(metadata={"rollout_gateway": MARKUP})
        batch = await record(gateway, play, n=2, agents=AGENTS)
        await follow(page, "filter=repeat=none")
        await expect(column(page, 8)).to_have_text([f"rollout_gateway: {MARKUP}"])
    assert seen == [[episode.run_id, "0", str(episode.repeat_index)] for episode in batch.episodes]
    await show(batch, "episode=1")
    await expect(fact(page, "Episode", "run")).to_have_text(seen[1][0])


async def test_a_live_session_shows_its_incidents_and_limit(page, gateway):
    session = await gateway.session(max_turns=1)
    await ask(session, "policy", ANSWER, user(WISH))
    assert (await session.ask([user("More?")])).status == 400
    await visit(page, f"{gateway.url}/ui#session={session.session_id}")
    await expect(fact(page, "Session", "limit")).to_have_text("max_turns")
    await expect(fact(page, "Session", "incidents")).to_contain_text("max_turns")


async def test_a_batch_of_the_last_release_shows_with_nothing_made_up(page, show):
    batch = Batch.load(BATCH)
    await show(batch)
    await expect(column(page, 3)).to_have_text([episode.status for episode in batch.episodes])
    await expect(page.locator(".head")).not_to_contain_text("stop")
    for index in range(len(batch.episodes)):
        await follow(page, f"episode={index}&as=messages")
        await expect(page.locator("h1")).to_have_text(f"Episode {index}")
        await expect(page.locator("main")).not_to_contain_text(re.compile("NaN|undefined|cached|a guess"))
        await expect(panel(page, "Row")).to_have_count(0)
    await follow(page, "episode=0&as=messages")
    await expect(page.locator(".message .tag")).to_have_count(batch.episodes[0].main.num_turns)
