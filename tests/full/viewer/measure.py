"""What large batches cost the viewer: `python -m tests.full.viewer.measure`.

Times are CPU times, of Python and of the page's main thread, so other work on the machine matters little.
"""

import asyncio
import tempfile
import time
from collections import defaultdict
from pathlib import Path
from statistics import median

from client_sdk import Batch
from client_sdk.viewer import save_html
from tests.full.viewer.browsers import WINDOW, launch
from tests.viewer.batches import VOCABULARY, episode, long_row, many_episodes

RUNS = 3
DRAWN = """async (selector) => {
    while (!document.querySelector(selector)) await new Promise((resolve) => setTimeout(resolve, 50));
    for (const _ of [1, 2]) await new Promise(requestAnimationFrame);
}"""


async def use_list(page, url):
    await page.goto(url)
    yield "load", "a.tr"
    await page.evaluate("document.querySelector('button[title=reward]').click()")
    yield "sort", "[aria-sort]"
    await page.evaluate("document.querySelector('input').focus()")
    await page.keyboard.insert_text("reward>0.5 why")
    yield "filter", "a.tr"
    await page.evaluate("location.hash = 'episode=9999'")
    yield "open an episode", ".cursor"


async def use_row(page, url):
    await page.goto(f"{url}#episode=0")
    yield "load", ".cursor"
    for name, key in {"jump to the end": "End", "page up": "PageUp", "next token": "ArrowRight"}.items():
        await page.keyboard.press(key)
        yield name, ".cursor"


async def timed_steps(browser, use, url):
    page = await browser.new_page(viewport=WINDOW)
    devtools, spent = await page.context.new_cdp_session(page), 0
    await devtools.send("Performance.enable", {"timeDomain": "threadTicks"})
    async for name, selector in use(page, url):
        await page.evaluate(DRAWN, selector)
        metrics = (await devtools.send("Performance.getMetrics"))["metrics"]
        total = next(metric["value"] for metric in metrics if metric["name"] == "ThreadTime")
        yield name, total - spent
        spent = total
    await page.close()


async def measure(title, batch, use, path):
    started = time.process_time()
    save_html(batch, path)
    print(f"{title}: {path.stat().st_size / 1e6:.1f} MB, written in {time.process_time() - started:.2f} s")
    seconds = defaultdict(list)
    async with launch("chromium") as browser:
        for _ in range(RUNS):
            async for name, spent in timed_steps(browser, use, path.as_uri()):
                seconds[name].append(spent)
    for name, runs in seconds.items():
        print(f"  {name}: {1000 * median(runs):.0f} ms")


async def main(path):
    row = Batch([episode(long_row(100, 500, 500))], VOCABULARY)
    await measure("A row of 100,000 tokens", row, use_row, path)
    await measure("10,000 episodes of 200 tokens", many_episodes(10_000, tokens=200), use_list, path)


if __name__ == "__main__":
    with tempfile.TemporaryDirectory() as folder:
        asyncio.run(main(Path(folder, "page.html")))
