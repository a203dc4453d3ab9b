"""Sessions in Redis, Redis Cluster or Valkey, shared by all replicas."""

import asyncio
import time
from collections.abc import AsyncIterator, Awaitable, Callable, Iterator, Mapping, Sequence
from contextlib import asynccontextmanager, contextmanager
from itertools import chain
from typing import Any, cast

import structlog
from redis.asyncio import Redis, RedisCluster
from redis.asyncio.retry import Retry
from redis.backoff import NoBackoff
from redis.exceptions import OutOfMemoryError, RedisClusterException, RedisError

from client_sdk.records import Status
from gateway_service.errors import (
    SessionClosed,
    StartupError,
    StoreUnavailable,
    TooManyTurns,
    Unavailable,
    UnknownSession,
)
from gateway_service.stores import scripts
from gateway_service.stores.base import Counts, Entry, HistoryLost, Tail
from gateway_service.stores.batching import Batcher

log = structlog.get_logger()

SESSION_PREFIX = "rollout-gateway:session:"
WORKERS_KEY = "rollout-gateway:workers"
CONNECTIONS = 64
CALL_SECONDS = 20
COMMIT_PATIENCE_SECONDS = 60
FAULTS = (RedisError, RedisClusterException, OSError)
FULL = "Redis is full. Finalize and delete sessions, or raise its maxmemory."


class RedisAway(StoreUnavailable):
    # The official clients retry twice, and this makes their retries outlast a restart or a failover.
    retry_seconds = 10

    def __init__(self) -> None:
        super().__init__("The session store is not answering. Try again shortly.")


@asynccontextmanager
async def open_redis(url: str) -> AsyncIterator["RedisStore"]:
    client = await _connect(url)
    try:
        yield RedisStore(client)
    finally:
        await client.aclose()


async def _connect(url: str) -> Redis | RedisCluster:
    # Every command here is safe to repeat; the one retry replaces a connection that died while idle.
    # redis-py's own timeout costs a task for each command, so the store keeps the time itself.
    options: dict[str, Any] = {
        "retry": Retry(NoBackoff(), 1),
        "socket_timeout": None,
        "socket_connect_timeout": 2,
    }
    try:
        async with asyncio.timeout(CALL_SECONDS), Redis.from_url(url, **options) as probe:
            info = await probe.info()
        if int(str(info["redis_version"]).split(".")[0]) < 7:
            raise StartupError(f"--redis is version {info['redis_version']}; 7 or later is needed.")
        if info["maxmemory_policy"] != "noeviction" and info["maxmemory"]:
            raise StartupError(
                "--redis would evict sessions when full. Set its maxmemory-policy to noeviction."
            )
        if info["cluster_enabled"]:
            return await RedisCluster.from_url(url, **options).initialize()
    except (*FAULTS, ValueError, TypeError) as error:
        raise StartupError(f"Cannot use --redis: {str(error) or 'it does not answer'}") from None
    return Redis.from_url(url, **options)


class RedisStore:
    def __init__(self, client: Redis | RedisCluster) -> None:
        self._client: Any = client
        self._batcher = Batcher(client, CALL_SECONDS)
        self._failing = False
        self._slots = asyncio.Semaphore(CONNECTIONS)
        self._create, self._read, self._append, self._close = map(
            self._client.register_script, (scripts.CREATE, scripts.READ, scripts.APPEND, scripts.CLOSE)
        )
        self._set_incidents = self._client.register_script(scripts.SET_INCIDENTS)
        self._incidents = self._client.register_script(scripts.INCIDENTS)

    async def create(self, session_id: str, secret: str, header: bytes, ttl_seconds: int) -> bool:
        outcome = await self._run(self._create, session_id, [secret, header, ttl_seconds])
        if outcome == b"full":
            raise StoreUnavailable(FULL)
        return bool(outcome == b"created")

    async def read(self, session_id: str, log_head: bytes) -> Tail:
        if not (tail := await self._run(self._read, session_id, [log_head])):
            raise UnknownSession
        status, log_head, header, *entries = tail
        return Tail(status.decode(), log_head, header or None, entries)

    async def append(
        self, session_id: str, secret: str, log_head: bytes, entry: Entry
    ) -> tuple[bytes, Sequence[bytes]]:
        facts = [entry.id, entry.parent_id or "", entry.data, entry.context_tokens, entry.sampled_tokens]
        outcome, *tail = await self._insist(
            self._append, session_id, [secret, log_head, *facts, entry.limit or 0]
        )
        if outcome == b"stored":
            return tail[0], tail[1:]
        if outcome == b"unknown":
            raise UnknownSession
        if outcome == b"limit":
            raise TooManyTurns(entry.limit or 0)
        if outcome == b"lost":
            raise HistoryLost
        raise SessionClosed(outcome.decode())

    async def close(self, session_id: str, status: Status) -> Status:
        if not (before := await self._run(self._close, session_id, [status])):
            raise UnknownSession
        return cast(Status, before.decode())

    async def delete(self, session_id: str) -> None:
        await self._call(self._client.delete, _key(session_id))

    async def counts(self, session_id: str) -> Counts:
        fields = ["status", "header", "turns", "context", "sampled", "forks"]
        status, header, *counts = await self._call(self._client.hmget, _key(session_id), fields)
        if status is None:
            raise UnknownSession
        return Counts(status.decode(), header, *map(int, counts))

    async def set_incidents(
        self, session_id: str, secret: str, incidents: Mapping[str, bytes], limit: int
    ) -> None:
        await self._run(self._set_incidents, session_id, [secret, limit, *chain(*incidents.items())])

    async def incidents(self, session_id: str) -> Sequence[bytes]:
        incidents: list[bytes] = await self._run(self._incidents, session_id, [])
        return incidents

    async def identity(self) -> str:
        async def servers() -> list[dict[str, Any]]:
            if not isinstance(self._client, RedisCluster):
                return [await self._client.info("server")]
            await self._client.initialize()
            return [
                await self._client.info("server", target_nodes=node) for node in self._client.get_primaries()
            ]

        return " ".join(sorted(str(server.get("run_id")) for server in await self._call(servers)))

    async def session_ids(self) -> set[str]:
        async def scan() -> set[str]:
            keys = self._client.scan_iter(match=f"{SESSION_PREFIX}*", count=2000)
            return {key.decode().removeprefix(SESSION_PREFIX) async for key in keys}

        ids: set[str] = await self._call(scan)
        return ids

    async def workers(self) -> set[str]:
        return {url.decode() for url in await self._call(self._client.smembers, WORKERS_KEY)}

    async def add_worker(self, url: str) -> None:
        await self._call(self._client.sadd, WORKERS_KEY, url)

    async def remove_worker(self, url: str) -> None:
        await self._call(self._client.srem, WORKERS_KEY, url)

    async def ping(self) -> None:
        await self._call(self._client.ping)

    async def _run(self, script: Any, session_id: str, arguments: Sequence[object]) -> Any:
        # In a cluster, one slow shard would hold up the others' calls.
        if isinstance(self._client, RedisCluster):
            return await self._call(script, [_key(session_id)], arguments)
        with self._named_failures():
            return await self._batcher.run(script, _key(session_id), arguments)

    async def _call(self, command: Callable[..., Awaitable[Any]], *arguments: object) -> Any:
        with self._named_failures():
            async with asyncio.timeout(CALL_SECONDS), self._slots:
                return await command(*arguments)

    async def _insist(self, script: Any, session_id: str, arguments: Sequence[object]) -> Any:
        """A finished generation cost GPU time, so it outwaits a restart or a failover."""
        deadline, pause = time.monotonic() + COMMIT_PATIENCE_SECONDS, 0.05
        while True:
            try:
                return await self._run(script, session_id, arguments)
            except Unavailable:
                if time.monotonic() > deadline:
                    raise
            await asyncio.sleep(pause := min(2 * pause, 1))

    @contextmanager
    def _named_failures(self) -> Iterator[None]:
        try:
            yield
        except OutOfMemoryError:
            raise StoreUnavailable(FULL) from None
        except FAULTS as error:
            if not self._failing:
                log.warning("redis_failed", error=f"{type(error).__name__}: {error}")
            self._failing = True
            raise RedisAway from None
        self._failing = False


def _key(session_id: str) -> str:
    return SESSION_PREFIX + session_id
