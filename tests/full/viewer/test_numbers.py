import random

from click.testing import CliRunner
from playwright.async_api import expect

from client_sdk import Batch
from gateway_service.cli import main
from tests.full.viewer.browsers import column, follow
from tests.viewer.batches import many_episodes

SHOWN = [
    *((0.3125, "0.313"), (-0.3125, "-0.313"), (0.31249999999999994, "0.313"), (1.0005, "1.001")),
    *((-0.0, "0.000"), (-1.25e-4, "-1.3e-4"), (0.0009999999999999998, "0.001"), (2e-9, "2.0e-9")),
    *((999999.5, "999999.500"), (1.25e6, "1.3e+6"), (9.96e21, "1.0e+22")),
    *((0.3 - (0.1 + 0.2), "0.000"), (5e-324, "0.000")),
]


def with_rewards(rewards):
    batch = many_episodes(len(rewards))
    for episode, reward in zip(batch.episodes, rewards, strict=True):
        episode.reward_score = reward
    return batch


def printed(batch: Batch, folder):
    batch.save(folder / "batch.jsonl")
    return CliRunner().invoke(main, ["show", str(folder / "batch.jsonl")]).output.splitlines()


async def test_the_page_and_the_terminal_round_alike(page, show, tmp_path):
    draw = random.Random(0)
    rewards = [value for value, _ in SHOWN] + [draw.randrange(-9999, 9999) / 2000 for _ in range(9)]
    batch = with_rewards(rewards)
    cells = [line.split()[3] for line in printed(batch, tmp_path)[1 : len(rewards) + 1]]
    assert cells[: len(SHOWN)] == [text for _, text in SHOWN]
    await show(batch)
    await expect(column(page, 4)).to_have_text(cells)


async def test_rounding_noise_is_no_advantage(page, show, tmp_path):
    batch = with_rewards([0.3, 0.1 + 0.2])
    batch.episodes[0].advantage, batch.episodes[1].advantage = -5.6e-17, 5.6e-17
    assert [line.split()[4] for line in printed(batch, tmp_path)[1:3]] == ["0.000"] * 2
    await show(batch)
    await expect(page.locator(".advantage[data-sign='0']")).to_have_text(["0.000"] * 2)
    await follow(page, "list=groups&filter=spread=0")
    await expect(page.locator(".chip small")).to_have_text(["0.000"] * 2)


async def test_a_mean_is_the_same_in_every_view(page, show, tmp_path):
    # The mean is 0.3125. Added up one by one, it is a little less.
    batch = with_rewards([0.0, 0.0, 0.375, 0.5, 0.5, 0.5])
    assert any(line.startswith("Reward    mean 0.313,") for line in printed(batch, tmp_path))
    await show(batch)
    await expect(page.locator(".overview")).to_contain_text("mean reward0.313")
    await follow(page, "list=groups")
    await expect(column(page, 4)).to_have_text(["0.313"])
    await follow(page, "group=0")
    await expect(page.locator(".overview")).to_contain_text("mean reward0.313")
