"""How busy a trainer keeps an engine, with `run_batch` and with `buffer`."""

import asyncio
import math
import random
import time
from dataclasses import dataclass
from itertools import count, islice
from statistics import NormalDist, fmean

import aiohttp

from client_sdk import GatewayClient, TaskResult
from tools.support.gateway import tokenizer_of
from tools.support.models import model_folder
from tools.support.processes import ServeProcess
from tools.support.scripted_engine import ScriptedEngine

MODEL = "smollm2"
SLOTS = 16
# Above the slots, since an episode holds none between its turns.
CONCURRENCY = 24
EPISODES_A_GROUP = 2
TOKENS_A_TURN = 250
MEAN_TOKENS = 500
# Lengths are log-normal: the spread is that of their logarithm.
SPREAD = 1.0
LOG_TOKENS = NormalDist(math.log(MEAN_TOKENS) - SPREAD**2 / 2, SPREAD)
LONG_TOKENS = math.exp(LOG_TOKENS.inv_cdf(0.9))


@dataclass(frozen=True)
class Shape:
    groups_a_step: int = 32
    steps: int = 25
    warm_up_steps: int = 5
    """Left out of the engine's time, since a buffer that is filling keeps it busy whatever the trainer."""
    seconds_a_token: float = 0.001

    @property
    def engine_seconds(self):
        """What a mean batch takes with every slot full."""
        return self.groups_a_step * EPISODES_A_GROUP * MEAN_TOKENS * self.seconds_a_token / SLOTS


FULL_SIZE = Shape()


class SlottedEngine(ScriptedEngine):
    """Serves `SLOTS` requests at a time, each for as long as its `max_tokens` would take. Others queue."""

    def __init__(self, seconds_a_token):
        super().__init__(model=str(model_folder(MODEL)), script=self.answer, keep_log=False)
        self.seconds_a_token = seconds_a_token
        self.reply = tokenizer_of(MODEL).encode("Done<|im_end|>").ids
        self.slots = asyncio.Semaphore(SLOTS)
        self.spans = []

    async def answer(self, body):
        seconds = body["sampling_params"]["max_new_tokens"] * self.seconds_a_token
        async with self.slots:
            began = time.monotonic()
            try:
                await asyncio.sleep(seconds)
            finally:
                # A sleep that overruns on a loaded machine is no work.
                self.spans.append((began, min(time.monotonic(), began + seconds)))
        return self.reply

    def busy_share(self, start, end):
        busy = sum(max(0, min(ended, end) - max(began, start)) for began, ended in self.spans)
        return busy / (SLOTS * (end - start))


def tasks():
    rng = random.Random(0)
    return ({"tokens": math.ceil(rng.lognormvariate(LOG_TOKENS.mean, SPREAD))} for _ in count())


async def solve(*, session, tokens):
    messages = []
    async with aiohttp.ClientSession(headers={"Authorization": f"Bearer {session.api_key}"}) as http:
        for done in range(0, tokens, TOKENS_A_TURN):
            messages.append({"role": "user", "content": "Go on."})
            body = {"model": "policy", "messages": messages, "max_tokens": min(TOKENS_A_TURN, tokens - done)}
            async with http.post(f"{session.base_url}/chat/completions", json=body) as response:
                messages.append((await response.json())["choices"][0]["message"])
    return TaskResult(reward=1)


class Trainer:
    """Blocks its own event loop for each step, then gives the engine a new version."""

    def __init__(self, url, engine, shape, seconds):
        self.url, self.engine, self.shape, self.seconds = url, engine, shape, seconds
        self.options = {"n": EPISODES_A_GROUP, "concurrency": CONCURRENCY}
        self.groups, self.staleness, self.step_ends = [], [], []
        engine.version = "0"

    async def with_run_batch(self):
        source = tasks()
        async with GatewayClient(self.url) as gateway:
            for _ in range(self.shape.steps):
                samples = islice(source, self.shape.groups_a_step)
                self.train(await gateway.run_batch(samples, solve, **self.options))
        return {}

    async def with_buffer(self, max_staleness):
        async with (
            GatewayClient(self.url) as gateway,
            gateway.buffer(tasks(), solve, max_staleness=max_staleness, **self.options) as buffer,
        ):
            for _ in range(self.shape.steps):
                self.train(await buffer.take(self.shape.groups_a_step))
                buffer.step()
        assert max(self.staleness) <= max_staleness, "a group is staler than allowed"
        return {"groups_run_again": buffer.stats()["buffer/stale"]}

    def train(self, batch):
        assert all(episode.scored for episode in batch.episodes), "an episode failed"
        step = len(self.step_ends)
        self.groups += batch.groups
        # By the versions that the engine stamped on the tokens, and not by the buffer's own count.
        self.staleness += [step - int(group.oldest_version) for group in batch.groups]
        time.sleep(self.seconds)
        self.engine.version = str(step + 1)
        self.step_ends.append(time.monotonic())

    async def figures(self, training):
        # In a thread, since this loop serves the engine.
        own = await asyncio.to_thread(asyncio.run, training)
        ends = self.step_ends[self.shape.warm_up_steps - 1 :]
        return {
            "train_seconds": self.seconds,
            "seconds_a_step": (ends[-1] - ends[0]) / (len(ends) - 1),
            "engine_busy_percent": 100 * self.engine.busy_share(ends[0], ends[-1]),
            "max_staleness": max(self.staleness),
            "long_percent": _long_percent(group.sample for group in self.groups),
            "long_percent_of_source": _long_percent(islice(tasks(), len(self.groups))),
            **own,
        }


def _long_percent(samples):
    return 100 * fmean(sample["tokens"] > LONG_TOKENS for sample in samples)


async def asynchronous(stack, targets, shape=FULL_SIZE):
    """A rollout's time is taken in two ways: with every slot full, and as `run_batch` takes it."""
    async with SlottedEngine(shape.seconds_a_token) as engine:
        flags = ["--model", model_folder(MODEL), "--engine", engine.url, "--redis", stack.redis.url]
        async with ServeProcess(*flags) as gateway:
            trainer = Trainer(gateway.url, engine, shape, shape.engine_seconds)
            figures = {"run_batch": await trainer.figures(trainer.with_run_batch())}
            with_tail = figures["run_batch"]["seconds_a_step"] - shape.engine_seconds
            for name, max_staleness, seconds in [
                ("buffer, staleness 1", 1, shape.engine_seconds),
                ("buffer, staleness 2", 2, shape.engine_seconds),
                ("buffer, staleness 4", 4, shape.engine_seconds),
                ("the same, slower trainer", 4, with_tail),
            ]:
                trainer = Trainer(gateway.url, engine, shape, seconds)
                figures[name] = await trainer.figures(trainer.with_buffer(max_staleness))
    return figures
