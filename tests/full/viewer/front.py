"""A balancer in front of gateways that a test can swap or stall, and a clock for the page behind it."""

import asyncio
import re
from contextlib import asynccontextmanager
from itertools import cycle

from aiohttp import test_utils, web

from tests.full.viewer.browsers import visit

# Timers of a second or more wait for `tick`, so that no test depends on the machine's speed.
CLOCK = """{
  const [set, clear] = [setTimeout.bind(window), clearTimeout.bind(window)];
  const timers = new Map();
  let [now, count] = [0, 0];
  window.setTimeout = (action, ms) => {
    if (!(ms >= 1000)) return set(action, ms);
    timers.set(-++count, { action, at: now + ms });
    return -count;
  };
  window.clearTimeout = (id) => timers.delete(id) || clear(id);
  const until = async (holds) => {
    for (let tries = 0; !holds(); tries++) {
      if (tries > 1000) throw new Error(`It never held: ${holds}`);
      await new Promise((resolve) => set(resolve, 20));
    }
  };
  const [get, answered] = [fetch.bind(window), []];
  window.fetch = async (...given) => {
    const response = await get(...given);
    answered.push(new URL(response.url).pathname);
    return response;
  };
  window.answerBegins = (pattern) => until(() => answered.some((path) => path.match(pattern)));
  window.tick = async (ms, within) => {
    const due = (ms) => [...timers].filter(([, timer]) => timer.at <= now + ms);
    await until(() => (within ? due(within).length > due(within - 1).length : due(ms).length));
    now += ms;
    for (const [id, { action }] of due(0)) if (timers.delete(id)) action();
  };
}"""


async def tick(page, seconds=3, *, once_due_in=0):
    """Lets time pass, as soon as the page has a timer that is due by then, or in exactly `once_due_in`."""
    await page.evaluate("([ms, within]) => tick(ms, within)", [seconds * 1000, once_due_in * 1000])


class Hold:
    """An answer that is sent in `parts`, each only when the test lets it go. With `begun`, one is sent."""

    def __init__(self, pattern, parts, begun):
        self.pattern, self.parts = pattern, parts
        self.reached, self.ended, self._permits = asyncio.Event(), asyncio.Event(), asyncio.Semaphore(begun)

    def let_go(self, parts=1):
        for _ in range(parts):
            self._permits.release()

    async def send(self, request, response, body):
        size = -(-len(body) // self.parts)
        self.reached.set()
        try:
            for start in range(0, len(body), size):
                await self._permits.acquire()
                await response.prepare(request)
                await response.write(body[start : start + size])
        finally:
            self.ended.set()
        return response


class Front:
    def __init__(self, page):
        self.page, self.url, self.paths, self._holds = page, None, [], []

    def serve(self, *gateways):
        """They take turns. With none, it answers as a balancer with no replica does."""
        self._gateways = cycle(gateways or [None])

    def hold(self, pattern, *, parts=1, begun=False):
        """For the next request whose path matches."""
        self._holds.append(Hold(pattern, parts, begun))
        return self._holds[-1]

    async def visit(self, fragment=""):
        await visit(self.page, f"{self.url}/ui#{fragment}")

    async def forward(self, request):
        self.paths.append(request.path)
        if (gateway := next(self._gateways)) is None:
            return web.Response(status=502, text="<h1>Bad Gateway</h1>")
        async with gateway.http.get(gateway.url + request.path_qs, headers=request.headers) as answer:
            body, reply = await answer.read(), {"status": answer.status, "headers": answer.headers}
        for hold in self._holds:
            if re.search(hold.pattern, request.path) and not hold.reached.is_set():
                return await hold.send(request, web.StreamResponse(**reply), body)
        return web.Response(body=body, **reply)


@asynccontextmanager
async def front_of(page, gateway):
    front, app = Front(page), web.Application()
    front.serve(gateway)
    app.router.add_get("/{path:.*}", front.forward)
    await page.add_init_script(CLOCK)
    async with test_utils.TestServer(app) as server:
        front.url = str(server.make_url(""))
        yield front
        await page.goto("about:blank")


async def talk(session, messages, *replies):
    """The conversation after each reply in turn, with a user's message between them."""
    messages = list(messages)
    for reply in replies:
        if messages[-1]["role"] == "assistant":
            messages.append({"role": "user", "content": f"Go on from message {len(messages)}."})
        session.gateway.say(reply)
        messages.append(await session.chat(messages))
    return messages
