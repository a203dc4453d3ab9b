"""The faults. Each says how many turns it hit, going by the engines' journals or the replica's own log."""

import asyncio
import time
from collections.abc import Callable
from contextlib import suppress
from dataclasses import dataclass

from tools.chaos.evidence import read_journal
from tools.support.gateway import connect

ENGINE_AWAY_SECONDS = 3


@dataclass
class Fault:
    name: str
    time: float
    effect: str
    count_hits: Callable[[], int]
    """For when the run is over."""


class Faults:
    def __init__(self, cluster, follower, engines, restarts, redis_away_seconds):
        """`engines` maps services to their journals; the last is bad. `restarts` is a task group."""
        self._follower = follower
        self._cluster, self._engines, self._restarts = cluster, engines, restarts
        self._redis_away_seconds = redis_away_seconds
        self._version = 0
        first, second, third = cluster.replicas
        self.struck = []
        self.to_come = [
            (0, self.note_bad_engine),
            (0.1, lambda: self.kill(first)),
            (0.2, self.update_weights),
            (0.3, self.kill_engine),
            (0.4, self.restart_redis),
            (0.5, lambda: self.drain(second)),
            (0.65, self.update_weights),
            (0.75, lambda: self.kill(third)),
            (0.85, self.fail_over),
        ]

    async def strike(self, progress):
        """`progress()` is the share of all replies that agents have received."""
        while self.to_come:
            share, fault = self.to_come[0]
            while progress() < share:
                await asyncio.sleep(0.02)
            self.struck.append(await fault())
            del self.to_come[0]

    async def kill(self, replica):
        await self._until_busy(replica)
        now = time.time()
        replica.kill()
        self._restarts.create_task(_restart(replica))
        return Fault(f"kill -9 {replica.name}", now, "cut off", lambda: self._ended(now, "hung_up"))

    async def drain(self, replica):
        await self._until_busy(replica)
        now, before, drained = time.time(), _turns_logged(replica), []

        async def stop_and_restart():
            status = await replica.terminate()
            assert status == 0, f"{replica.name} ended with status {status} after SIGTERM"
            drained.append(_turns_logged(replica) - before)
            await _restart(replica)

        self._restarts.create_task(stop_and_restart())
        return Fault(f"SIGTERM {replica.name}", now, "finished in the drain", lambda: sum(drained))

    async def kill_engine(self):
        engine = next(iter(self._engines))
        now = time.time()
        engine.kill()
        self._restarts.create_task(_restart(engine, after=ENGINE_AWAY_SECONDS))
        return Fault(f"kill -9 {engine.name}", now, "cut off", lambda: self._ended(now, None))

    async def restart_redis(self):
        self._cluster.redis.kill()
        now = time.time()
        restart = self._restarts.create_task(_restart(self._cluster.redis, after=self._redis_away_seconds))
        # Redis must come back even if every agent gives up meanwhile.
        await asyncio.shield(restart)
        return self._without_redis("kill -9 Redis", now)

    async def fail_over(self):
        await self._follower.caught_up()
        now = time.time()
        await self._follower.take_over()
        return self._without_redis("Redis FAILOVER", now)

    async def note_bad_engine(self):
        *_, (engine, journal) = self._engines.items()

        def count_hits():
            return sum(step.event == "nan" for step in read_journal(journal))

        return Fault(f"NaN weights in {engine.name}", time.time(), "answered with NaN", count_hits)

    async def update_weights(self):
        self._version += 1
        now, body = time.time(), {"new_version": f"step-{self._version}"}
        for engine in self._engines:
            async with connect(engine.url, admin_key=self._cluster.key("ENGINE_API_KEY")) as direct:
                if await engine.is_healthy():
                    assert (await direct.request("POST", "/update_weight_version", body)).status == 200
        return Fault(f"weights {body['new_version']}", now, "aborted", lambda: self._ended(now, "abort"))

    def _without_redis(self, name, since):
        back = time.time()

        def count_hits():
            return sum(step.event == "stop" and since < step.time < back for step in self._steps())

        return Fault(f"{name}, away {back - since:.1f} s", since, "ended with no Redis", count_hits)

    async def _until_busy(self, replica):
        async with connect(replica.url, admin_key=self._cluster.key("GATEWAY_ADMIN_KEY")) as direct:
            while not any(e["in_flight"] for e in (await direct.request("GET", "/engines")).json["engines"]):
                await asyncio.sleep(0.05)

    def _steps(self):
        return [step for journal in self._engines.values() for step in read_journal(journal)]

    def _ended(self, moment, how):
        """Counts the requests that were in an engine at that moment and ended so; `None` is never."""
        steps = self._steps()
        ends = {step.request: step for step in steps if step.event not in ("began", "sampled")}
        begun = [ends.get(step.request) for step in steps if step.event == "began" and step.time < moment]
        return sum(how is None if end is None else end.event == how and end.time > moment for end in begun)


def _turns_logged(replica):
    return sum('"turn_id"' in line for line in replica.log.read_text().splitlines())


async def _restart(service, after=0):
    """As `restart: unless-stopped` does: a replica that starts while Redis is away exits."""
    await asyncio.sleep(after)
    for _ in range(4):
        with suppress(ChildProcessError):
            return await service.start()
    return await service.start()
