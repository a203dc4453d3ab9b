"""Draws the picture in the docs: `python -m tests.full.viewer.screenshot docs/images/viewer.png`."""

import asyncio
import sys
import tempfile
from pathlib import Path

from client_sdk.viewer import save_html
from tests.full.viewer.browsers import launch
from tests.full.viewer.story import record_batch
from tools.support.gateway import start_gateway


async def main(target, folder):
    async with start_gateway("qwen3") as gateway:
        batch = await record_batch(gateway)
    save_html(batch, folder / "page.html", title="batch.jsonl")
    row = batch.episodes[0].main
    token = len(row.prompt_ids) + row.turns[2].start + 5
    async with launch("chromium") as browser:
        page = await browser.new_page(viewport={"width": 1320, "height": 760})
        await page.goto(f"{(folder / 'page.html').as_uri()}#episode=0&token={token}")
        await page.locator(".cursor").evaluate("token => token.scrollIntoView()")
        await page.get_by_label("Tokens").evaluate("list => list.scrollTop -= 13 * 22 + 2")
        await page.screenshot(path=target)


if __name__ == "__main__":
    with tempfile.TemporaryDirectory() as folder:
        asyncio.run(main(sys.argv[1], Path(folder)))
