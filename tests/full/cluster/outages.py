"""Agents with a turn in flight on every replica of a cluster, for a test to disturb."""

import asyncio
import time
from contextlib import asynccontextmanager, suppress

import openai

from tools.cluster.topology import Cluster
from tools.support.gateway import connect, trained_ids, user
from tools.support.models import model_folder
from tools.support.scripted_engine import Scripted, ScriptedEngine

# HAProxy can resend neither, and the second fills the buffers of a replica that does not read.
LARGE, HUGE = ({"extra_body": {"user": "x" * size}} for size in (2**16, 2**23))
HELD = [({}, False), (LARGE, False), ({"stream": True}, False), (LARGE, True)]
LATE = [{}, LARGE, HUGE]


class Agent:
    """On the stock client with its two retries. Its one question is also its last, where a stray reply could
    pass for a vote."""

    def __init__(self, session, request, hold, goes_on):
        """One that `goes_on` does not retry, and asks something else."""
        self.session, self._request, self.hold, self._goes_on = session, request, hold, goes_on
        self.question = f"Question {session.session_id}"
        self.samplings = 0

    async def run(self):
        client = self.session.openai.with_options(max_retries=0 if self._goes_on else 2)
        with suppress(openai.APIConnectionError, openai.InternalServerError, StreamCut):
            return await self._ask(client, self.question)
        assert self._goes_on or self._request.get("stream"), "The client's retries were not enough."
        return await self._ask(client, self.question + " in other words" * self._goes_on)

    async def _ask(self, client, question):
        reply = await client.chat.completions.create(model="m", messages=[user(question)], **self._request)
        if self._request.get("stream"):
            try:
                self.text = "".join([chunk.choices[0].delta.content or "" async for chunk in reply])
            except Exception as error:  # The client passes on the errors of its HTTP library as they are.
                raise StreamCut from error
        else:
            self.text = reply.choices[0].message.content

    async def assert_only_its_reply_counts(self):
        outcome = await self.session.finalize()
        # Nothing makes good a request that is never sent again. A replica that was cut off from the engine
        # too records it, unless its probe is back before it learns of the hang-up.
        standing = [{}, {"engine": 1}] if self._goes_on else [{}]
        assert outcome["incidents"] in standing, outcome["incidents"]
        assert outcome.get("limit") is None
        rows = [
            (row.kind, self.session.gateway.decode(trained_ids(row))) for row in await self.session.rows()
        ]
        assert rows == [("main", f"{self.text}<|im_end|>")]


class StreamCut(Exception):
    pass


class Crowd:
    def __init__(self, cluster, gateway, tasks):
        self.cluster, self.gateway, self._tasks = cluster, gateway, tasks
        self.agents, self._runs = [], []
        self._release = asyncio.Event()
        gateway.engine.script = self._reply

    async def hold_turns(self):
        """One of each kind on each replica, since the balancer takes the least busy."""
        for request, goes_on in HELD:
            for _ in self.cluster.replicas:
                count = len(self.gateway.engine.log)
                self.start(await self.gateway.session(), request, self._release, goes_on)
                await self.gateway.engine.asked(count + 1)

    async def sessions_of_one_turn(self):
        """Made at once, they also leave idle connections for the balancer to use again."""
        count = len(LATE) * len(self.cluster.replicas)
        return await asyncio.gather(*(self.gateway.session(max_turns=1) for _ in range(count)))

    async def add_latecomers(self, sessions):
        """Those that land on a replica that is away wait in its kernel, or on the way there."""
        all_placed = asyncio.Event()
        for request in LATE:
            for _ in self.cluster.replicas:
                self.start(sessions.pop(), request, all_placed)
                await asyncio.sleep(0.1)
        all_placed.set()

    async def outlive(self, lose, bring_back):
        """Loses one replica, and brings it back just as the engine ends the turns that it had."""
        sessions = await self.sessions_of_one_turn()
        lose()
        lost_at = time.monotonic()
        await self.add_latecomers(sessions)
        held_elsewhere = len(HELD) * (len(self.cluster.replicas) - 1)
        async with asyncio.timeout(60):
            while sum(not run.done() for run in self._runs) > held_elsewhere:
                await asyncio.sleep(0.05)
        print(f"The slowest turn was answered after {time.monotonic() - lost_at:.1f} s.")
        assert sum(agent.samplings > 1 for agent in self.agents) == len(HELD)
        self._release.set()
        bring_back()
        await asyncio.gather(*self._runs)

    async def in_flight(self, replica):
        async with connect(replica.url, admin_key=self.gateway.admin_key) as direct:
            return (await direct.request("GET", "/engines")).json["engines"][0]["in_flight"]

    async def assert_only_replies_that_arrived_count(self, *returned):
        for replica in returned:
            while await self.in_flight(replica):
                await asyncio.sleep(0.1)
            # It writes incidents and receipts twice a second.
            await asyncio.sleep(2)
        for agent in self.agents:
            await agent.assert_only_its_reply_counts()

    async def assert_no_turn_was_cut(self):
        self._release.set()
        await asyncio.gather(*self._runs)
        assert [agent.samplings for agent in self.agents] == [1] * len(self.agents)
        await self.assert_only_replies_that_arrived_count()

    def start(self, session, request, hold=None, goes_on=False):
        self.agents.append(Agent(session, request, hold, goes_on))
        self._runs.append(self._tasks.create_task(self.agents[-1].run()))

    def _reply(self, body):
        prompt = self.gateway.decode(body["input_ids"])
        [agent] = [agent for agent in self.agents if agent.question in prompt]
        agent.samplings += 1
        hold, agent.hold = agent.hold, None
        ids = self.gateway.encode(f"This is reply {agent.samplings}.<|im_end|>")
        return Scripted(ids, hold=hold, hold_after=2)


@asynccontextmanager
async def crowd_on(folder, replicas, *flags):
    async with (
        asyncio.timeout(400),
        Cluster(folder, own_networks=True) as cluster,
        ScriptedEngine(api_key=cluster.key("ENGINE_API_KEY")) as engine,
    ):
        await cluster.start([engine.url], "--model", model_folder("smollm2"), *flags, replicas=replicas)
        # Until its first check, one failure is enough to mark a replica down.
        await asyncio.sleep(4)
        async with (
            connect(cluster.url, engine, "smollm2", cluster.key("GATEWAY_ADMIN_KEY")) as gateway,
            asyncio.TaskGroup() as tasks,
        ):
            yield Crowd(cluster, gateway, tasks)
