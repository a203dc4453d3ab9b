"""Drives a workload through any gateway, and reads what that cost its processes."""

import asyncio
import io
import time
import uuid
from dataclasses import dataclass, field

import msgspec
import psutil

JSON = {"Content-Type": "application/json"}


def cpu_seconds(pids):
    """User and system time of all threads, from Linux's per-process clock, which counts nanoseconds."""
    return sum(time.clock_gettime((~pid << 3) | 2) for pid in pids)


@dataclass
class Target:
    name: str
    urls: list
    """Base URLs with `{session}` in them. A session's turns take them in rotation."""
    pids: list
    create_url: str | None = None
    """Gets `{"session_id": ...}` before a session's first turn."""
    store_pids: list = field(default_factory=list)
    options: dict = field(default_factory=dict)
    """Of its sessions."""

    def memory(self):
        return sum(psutil.Process(pid).memory_info().rss for pid in self.pids)


class Agent:
    def __init__(self, http, workload, target, number):
        self.http, self.workload, self.target, self.number = http, workload, target, number
        self.session = uuid.uuid4().hex
        self.messages = workload.opening(number)
        self.sent_bytes = self.text_events = 0
        self.latencies, self.first_token_latencies = [], []

    async def begin(self):
        if self.target.create_url:
            options = {"session_id": self.session} | self.target.options
            async with self.http.post(self.target.create_url, json=options) as response:
                response.raise_for_status()

    async def turn(self, number):
        tools = self.workload.tool_schemas()
        request = {"stream": self.workload.stream, "model": "policy", "messages": self.messages}
        body = msgspec.json.encode(request | ({"tools": tools} if tools else {}))
        url = self.target.urls[number % len(self.target.urls)].format(session=self.session)
        self.sent_bytes += len(body)
        began = time.perf_counter()
        async with self.http.post(f"{url}/chat/completions", data=io.BytesIO(body), headers=JSON) as response:
            assert response.status == 200, await response.text()
            if self.workload.stream:
                reply = await self._streamed(response, began)
            else:
                reply = msgspec.json.decode(await response.read())["choices"][0]["message"]
        self.latencies.append(time.perf_counter() - began)
        said = {"role": "tool", "tool_call_id": reply["tool_calls"][0]["id"]} if tools else {"role": "user"}
        self.messages += [reply, said | {"content": self.workload.observation(self.number, number)}]

    async def _streamed(self, response, began):
        text, calls = [], []
        async for line in response.content:
            if line.startswith(b"data: {"):
                for choice in msgspec.json.decode(line[6:])["choices"]:
                    calls += choice["delta"].get("tool_calls") or []
                    if piece := choice["delta"].get("content"):
                        if not text:
                            self.first_token_latencies.append(time.perf_counter() - began)
                        text.append(piece)
        self.text_events += len(text)
        return {"role": "assistant", "content": "".join(text), "tool_calls": calls}


@dataclass
class Run:
    """One workload on one target. Costs are in CPU milliseconds a turn, by turn number."""

    http: object
    workload: object
    target: Target
    first_session: int = 0
    costs: list = field(default_factory=list)
    store_costs: list = field(default_factory=list)

    def __post_init__(self):
        numbers = range(self.first_session, self.first_session + self.workload.sessions)
        self.agents = [Agent(self.http, self.workload, self.target, number) for number in numbers]

    async def begin(self):
        await asyncio.gather(*(agent.begin() for agent in self.agents))

    async def turn(self, number):
        groups = {"costs": self.target.pids, "store_costs": self.target.store_pids}
        before = {name: cpu_seconds(pids) for name, pids in groups.items()}
        await asyncio.gather(*(agent.turn(number) for agent in self.agents))
        for name, pids in groups.items():
            getattr(self, name).append(1000 * (cpu_seconds(pids) - before[name]) / len(self.agents))


async def run_side_by_side(http, workload, targets, first_session=0):
    return await take_turns([Run(http, workload, target, first_session) for target in targets])


async def take_turns(runs):
    """The runs take each turn one after another, so that a machine's changing speed hits all alike."""
    for run in runs:
        await run.begin()
    for number in range(runs[0].workload.turns):
        for run in runs:
            await run.turn(number)
    return runs
