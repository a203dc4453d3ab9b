"""The faults. Each says how many turns it hit, going by the engines' journals or the replica's own log."""

import asyncio
import time
from collections.abc import Callable
from contextlib import suppress
from dataclasses import dataclass
from urllib.parse import urlsplit

from tools.chaos import hits
from tools.chaos.evidence import close_journal, journal_of
from tools.chaos.takeover import TAKEOVER_SECONDS, Silence
from tools.support.gateway import connect

SHORT_ABSENCE_SECONDS = 3
REPLIES_AN_AGENT_BETWEEN_FAULTS = 0.75


@dataclass
class Fault:
    name: str
    time: float
    effect: str
    count_hits: Callable[[list], int]
    """For when the run is over. It gets the steps of all journals."""


@dataclass
class Absences:
    """Seconds from a kill to the restart."""

    redis: float
    only_engine: float


class Faults:
    def __init__(self, cluster, follower, engines, trainer, agents, restarts, absences):
        """`engines` are two good ones and a bad one. `restarts` is a task group."""
        self._cluster, self._follower, self._trainer, self._agents = cluster, follower, trainer, agents
        self._restarts, self._absences = restarts, absences
        first, second, third = cluster.replicas
        engine, spare_engine, bad_engine = engines
        self.struck, self.silences = [], []
        self.to_come = [
            lambda: self.kill(first),
            self.update_weights,
            lambda: self.restart_engine(engine),
            self.restart_redis,
            lambda: self.kill(third),
            lambda: self.drain(second),
            lambda: self.silence("freeze", first, first.freeze, first.thaw),
            lambda: self.silence("cut", third, third.cut_off, third.reconnect),
            lambda: self.lose_engine(spare_engine),
            self.update_weights,
            lambda: self.restart_only_engine(engine),
            self.fail_over_as_episodes_end,
        ]
        self.struck.append(
            Fault(f"NaN weights in {bad_engine.name}", time.time(), "answered with NaN", hits.nans)
        )

    async def strike(self):
        while self.to_come:
            await self._agents.receive(REPLIES_AN_AGENT_BETWEEN_FAULTS)
            self.struck.append(await self.to_come[0]())
            del self.to_come[0]

    async def kill(self, replica):
        await self._until_busy(replica)
        now = time.time()
        replica.kill()
        self._restarts.create_task(_restart(replica))
        return Fault(f"kill -9 {replica.name}", now, "cut off", hits.ended(now, "hung_up"))

    async def drain(self, replica):
        await self._until_busy(replica)
        now, before, drained = time.time(), _turns_logged(replica), []

        async def stop_and_restart():
            status = await replica.terminate()
            assert status == 0, f"{replica.name} ended with status {status} after SIGTERM"
            drained.append(_turns_logged(replica) - before)
            await _restart(replica)

        self._restarts.create_task(stop_and_restart())
        return Fault(f"SIGTERM {replica.name}", now, "finished in the drain", lambda _: sum(drained))

    async def silence(self, name, replica, begin, end):
        """It lasts until every agent has had a reply, or else for too long to pass."""
        for each in self._cluster.replicas:
            await _until_healthy(each)
        await self._until_busy(replica)
        begin()
        now, address = time.time(), urlsplit(replica.url).hostname
        try:
            await self._agents.all_receive(since=now, limit=TAKEOVER_SECONDS + 5)
        finally:
            end()
        ended = time.time()
        self.silences.append(Silence(name, address, now, ended))
        # Or the next fault would add to the time of the turns that this one hit.
        await self._agents.all_receive(since=now, limit=TAKEOVER_SECONDS)
        return Fault(
            f"{name} {replica.name} for {ended - now:.0f} s", now, "held", hits.held_by(address, now)
        )

    async def restart_engine(self, engine):
        fault = _kill_engine(engine, f"kill -9 {engine.name}")
        self._restarts.create_task(_restart(engine, after=SHORT_ABSENCE_SECONDS))
        return fault

    async def lose_engine(self, engine):
        return _kill_engine(engine, f"kill -9 {engine.name}, for good")

    async def restart_only_engine(self, engine):
        """It comes back with its first weights. Only the trainer's keeper can give it the last ones."""
        away = self._absences.only_engine
        fault = _kill_engine(engine, f"kill -9 the only engine, away {away:g} s")
        await _restart(engine, after=away)
        async with connect(engine.url, admin_key=self._cluster.key("ENGINE_API_KEY")) as direct:
            while (await direct.request("GET", "/model_info")).json[
                "weight_version"
            ] != self._trainer.version:
                await asyncio.sleep(0.1)
        return fault

    async def restart_redis(self):
        self._cluster.redis.kill()
        now = time.time()
        restart = self._restarts.create_task(_restart(self._cluster.redis, after=self._absences.redis))
        # Redis must come back even if every agent gives up meanwhile.
        await asyncio.shield(restart)
        return _without_redis("kill -9 Redis", now)

    async def fail_over_as_episodes_end(self):
        await self._follower.caught_up()
        self._agents.end()
        now = time.time()
        await self._follower.take_over()
        return _without_redis("Redis FAILOVER", now)

    async def update_weights(self):
        now = time.time()
        await self._trainer.push()
        return Fault(f"weights {self._trainer.version}", now, "aborted", hits.ended(now, "abort"))

    async def _until_busy(self, replica):
        await _until_healthy(replica)
        async with connect(replica.url, admin_key=self._cluster.key("GATEWAY_ADMIN_KEY")) as direct:
            while not any(e["in_flight"] for e in (await direct.request("GET", "/engines")).json["engines"]):
                await asyncio.sleep(0.05)


async def _until_healthy(service):
    while not await service.is_healthy():
        await asyncio.sleep(0.05)


def _kill_engine(engine, name):
    engine.kill()
    now = time.time()
    close_journal(journal_of(engine))
    return Fault(name, now, "cut off", hits.ended(now, "killed"))


def _without_redis(name, since):
    back = time.time()
    return Fault(
        f"{name}, away {back - since:.1f} s", since, "ended with no Redis", hits.finished(since, back)
    )


def _turns_logged(replica):
    return sum('"turn_id"' in line for line in replica.log.read_text().splitlines())


async def _restart(service, after=0):
    """As `restart: unless-stopped` does: a replica that starts while Redis is away exits."""
    await asyncio.sleep(after)
    for _ in range(4):
        with suppress(ChildProcessError):
            return await service.start()
    return await service.start()
