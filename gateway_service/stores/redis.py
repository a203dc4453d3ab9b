"""Sessions in Redis, Redis Cluster or Valkey, shared by all replicas."""

import asyncio
import math
import time
from collections.abc import AsyncIterator, Awaitable, Callable, Iterator, Mapping, Sequence
from contextlib import aclosing, asynccontextmanager, contextmanager
from functools import partial
from hashlib import sha1
from itertools import chain
from typing import Any, cast

import structlog
from redis.asyncio import Redis, RedisCluster
from redis.asyncio.retry import Retry
from redis.backoff import NoBackoff
from redis.exceptions import ConnectionError as RedisConnectionError
from redis.exceptions import OutOfMemoryError, RedisClusterException, RedisError
from redis.exceptions import TimeoutError as RedisTimeoutError

from client_sdk.records import Status
from gateway_service.errors import (
    SessionClosed,
    StartupError,
    StoreUnavailable,
    TooManyTurns,
    Unavailable,
    UnknownSession,
    WrongKey,
)
from gateway_service.stores import scripts
from gateway_service.stores.base import KEPT_PUSHES, Counts, Entry, HistoryLost, Tail
from gateway_service.stores.batching import REPLACED, Batcher

log = structlog.get_logger()

SESSION_PREFIX = "rollout-gateway:session:"
LISTING_PREFIX = "rollout-gateway:listing:"
WORKERS_KEY = "rollout-gateway:workers"
PUSHES_KEY = "rollout-gateway:pushes"
CONNECTIONS = 64
BLOBS_AT_ONCE = 8
CALL_SECONDS = 20
PING_SECONDS = 2
COMMIT_PATIENCE_SECONDS = 60
OUTAGE_GAP_SECONDS = 5
# redis-py's own timeout costs a task for each command, so the store keeps the time itself.
TIMEOUTS: dict[str, Any] = {"socket_timeout": None, "socket_connect_timeout": 2}
FAULTS = (RedisError, RedisClusterException, OSError)
FULL = "Redis is full. Finalize and delete sessions, or raise its maxmemory."


class RedisAway(StoreUnavailable):
    # The official clients retry twice, and this makes their retries outlast a restart or a failover.
    retry_seconds = 10

    def __init__(self) -> None:
        super().__init__("The session store is not answering, or takes no writes. Try again shortly.")


@asynccontextmanager
async def open_redis(url: str) -> AsyncIterator["RedisStore"]:
    async with aclosing(await _connect(url)) as client:
        if isinstance(client, RedisCluster):
            # There, one slow shard would hold up the others' calls in a batch.
            yield RedisStore(client, None)
        else:
            async with _single_server(url) as batched:
                yield RedisStore(client, Batcher(batched, CALL_SECONDS))


def _single_server(url: str) -> Redis:
    # Every command here is safe to repeat. The one retry is on a new connection, in place of one that died
    # while idle, or that leads to the primary from before a failover.
    retry = Retry(NoBackoff(), 1, (RedisConnectionError, RedisTimeoutError, *REPLACED))
    return Redis.from_url(url, retry=retry, **TIMEOUTS)


async def _connect(url: str) -> Redis | RedisCluster:
    try:
        async with asyncio.timeout(CALL_SECONDS), _single_server(url) as probe:
            info = await probe.info()
        if int(str(info["redis_version"]).split(".")[0]) < 7:
            raise StartupError(f"--redis is version {info['redis_version']}; 7 or later is needed.")
        if info["maxmemory_policy"] != "noeviction" and info["maxmemory"]:
            raise StartupError(
                "--redis would evict sessions when full. Set its maxmemory-policy to noeviction."
            )
        if info["cluster_enabled"]:
            return await RedisCluster.from_url(url, retry=Retry(NoBackoff(), 1), **TIMEOUTS).initialize()
    except (*FAULTS, ValueError, TypeError) as error:
        raise StartupError(f"Cannot use --redis: {str(error) or 'it does not answer'}") from None
    return _single_server(url)


class RedisStore:
    def __init__(self, client: Redis | RedisCluster, batcher: Batcher | None) -> None:
        self._client: Any = client
        self._batcher = batcher
        self._failed_at = -math.inf
        self._slots = asyncio.Semaphore(CONNECTIONS)
        self._create, self._read, self._append, self._close = map(
            self._client.register_script, (scripts.CREATE, scripts.READ, scripts.APPEND, scripts.CLOSE)
        )
        self._status = self._client.register_script(scripts.STATUS)
        self._set_incidents = self._client.register_script(scripts.SET_INCIDENTS)
        self._incidents = self._client.register_script(scripts.INCIDENTS)
        self._add_receipts = self._client.register_script(scripts.ADD_RECEIPTS)
        self._receipts = self._client.register_script(scripts.RECEIPTS)
        self._counts = self._client.register_script(scripts.COUNTS)
        self._save_listing = self._client.register_script(scripts.SAVE_LISTING)
        self._read_listing = self._client.register_script(scripts.READ_LISTING)

    async def create(self, session_id: str, secret: str, header: bytes, ttl_seconds: int) -> bool:
        outcome = await self._run(self._create, session_id, [secret, header, ttl_seconds])
        if outcome == b"full":
            raise StoreUnavailable(FULL)
        return bool(outcome == b"created")

    async def read(
        self,
        session_id: str,
        log_head: bytes,
        keys: Sequence[str] | None = None,
        page_bytes: int | None = None,
    ) -> Tail:
        status, tail = await self._open(self._read, session_id, keys, log_head, page_bytes or 0)
        log_head, has_incidents, has_more, header, *entries = tail
        return Tail(status, log_head, header or None, entries, bool(has_incidents), bool(has_more))

    async def status(self, session_id: str, keys: Sequence[str] | None = None) -> Status:
        return (await self._open(self._status, session_id, keys))[0]

    async def _open(
        self, script: Any, session_id: str, keys: Sequence[str] | None, *arguments: object
    ) -> tuple[Status, list[Any]]:
        proof = "any" if keys is None else " ".join(sha1(key.encode()).hexdigest() for key in keys)
        status, *rest = await self._run(script, session_id, [proof, *arguments])
        if status == b"unknown":
            raise UnknownSession
        if status == b"wrong key":
            raise WrongKey
        return status.decode(), rest

    async def append(
        self, session_id: str, secret: str, log_head: bytes, entry: Entry
    ) -> tuple[bytes, Sequence[bytes] | None]:
        facts = [entry.id, entry.parent_id or "", entry.data, entry.context_tokens, entry.sampled_tokens]
        outcome, *tail = await self._insist(
            self._append,
            session_id,
            [secret, log_head, *facts, entry.limit or 0, *chain(*entry.blobs.items())],
        )
        if outcome == b"stored":
            return tail[0], tail[1:]
        if outcome == b"stored far on":
            return tail[0], None
        if outcome == b"unknown":
            raise UnknownSession
        if outcome == b"limit":
            raise TooManyTurns(entry.limit or 0)
        if outcome == b"lost":
            raise HistoryLost
        raise SessionClosed(outcome.decode())

    async def blobs(self, session_id: str, digests: Sequence[str]) -> dict[str, bytes]:
        """A few at a time and past the batcher, so that no turn waits behind them."""
        found: dict[str, bytes] = {}
        for start in range(0, len(digests), BLOBS_AT_ONCE):
            some = digests[start : start + BLOBS_AT_ONCE]
            blobs = await self._call(self._client.hmget, _key(session_id), [f"b:{digest}" for digest in some])
            if None in blobs:
                raise UnknownSession
            found.update(zip(some, blobs, strict=True))
        return found

    async def close(self, session_id: str, status: Status) -> Status:
        if not (before := await self._run(self._close, session_id, [status])):
            raise UnknownSession
        return cast(Status, before.decode())

    async def delete(self, session_id: str) -> None:
        await self._call(self._client.delete, _key(session_id))

    async def counts(self, session_id: str) -> Counts:
        status, header, *counts = await self._run(self._counts, session_id, [])
        if status is None:
            raise UnknownSession
        return Counts(status.decode(), header, *(int(count or 0) for count in counts))

    async def set_incidents(
        self, session_id: str, secret: str, incidents: Mapping[str, bytes], limit: int
    ) -> None:
        await self._run(self._set_incidents, session_id, [secret, limit, *chain(*incidents.items())])

    async def incidents(self, session_id: str) -> Sequence[bytes]:
        incidents: list[bytes] = await self._run(self._incidents, session_id, [])
        return incidents

    async def add_receipts(self, session_id: str, turn_ids: Sequence[str]) -> None:
        await self._run(self._add_receipts, session_id, turn_ids)

    async def receipts(self, session_id: str, turn_ids: Sequence[str]) -> set[str]:
        return {turn_id.decode() for turn_id in await self._run(self._receipts, session_id, turn_ids)}

    async def identity(self) -> str:
        return b" ".join(sorted(await self._call(self._on_each_primary, scripts.IDENTITY))).decode()

    async def session_ids(self) -> set[str]:
        async def scan() -> set[str]:
            keys = self._client.scan_iter(match=f"{SESSION_PREFIX}*", count=2000)
            return {key.decode().removeprefix(SESSION_PREFIX) async for key in keys}

        ids: set[str] = await self._call(scan)
        return ids

    async def save_listing(self, name: str, text: bytes, ttl_seconds: int) -> None:
        await self._call(self._save_listing, [_listing_key(name)], [name.encode() + text, ttl_seconds])

    async def read_listing(self, name: str, offset: int, size: int, ttl_seconds: int) -> bytes:
        arguments = [name, offset, size, ttl_seconds]
        text: bytes = await self._call(self._read_listing, [_listing_key(name)], arguments)
        return text

    async def delete_listing(self, name: str) -> None:
        await self._call(self._client.delete, _listing_key(name))

    async def workers(self) -> set[str]:
        return {url.decode() for url in await self._call(self._client.smembers, WORKERS_KEY)}

    async def add_worker(self, url: str) -> None:
        await self._call(self._client.sadd, WORKERS_KEY, url)

    async def remove_worker(self, url: str) -> None:
        await self._call(self._client.srem, WORKERS_KEY, url)

    async def share_pushes(self, pushes: Mapping[str, float]) -> dict[str, float]:
        if pushes:
            await self._call(partial(self._client.zadd, gt=True), PUSHES_KEY, pushes)
            await self._call(self._client.zremrangebyrank, PUSHES_KEY, 0, -KEPT_PUSHES - 1)
        kept = await self._call(partial(self._client.zrange, withscores=True), PUSHES_KEY, 0, -1)
        return {label.decode(): moment for label, moment in kept}

    async def ping(self) -> None:
        await self._call(self._on_each_primary, scripts.WRITABLE, seconds=PING_SECONDS)

    async def _on_each_primary(self, script: str) -> list[Any]:
        if not isinstance(self._client, RedisCluster):
            return [await self._client.eval(script, 0)]
        await self._client.initialize()
        return [
            await self._client.execute_command("EVAL", script, 0, target_nodes=node)
            for node in self._client.get_primaries()
        ]

    async def _run(self, script: Any, session_id: str, arguments: Sequence[object]) -> Any:
        if self._batcher is None:
            return await self._call(script, [_key(session_id)], arguments)
        with self._named_failures():
            return await self._batcher.run(script, _key(session_id), arguments)

    async def _call(
        self, command: Callable[..., Awaitable[Any]], *arguments: object, seconds: float | None = None
    ) -> Any:
        with self._named_failures():
            async with asyncio.timeout(seconds or CALL_SECONDS), self._slots:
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
            if time.monotonic() - self._failed_at > OUTAGE_GAP_SECONDS:
                log.warning("redis_failed", error=f"{type(error).__name__}: {error}")
            self._failed_at = time.monotonic()
            raise RedisAway from None


def _listing_key(name: str) -> str:
    return LISTING_PREFIX + name[0]


def _key(session_id: str) -> str:
    return SESSION_PREFIX + session_id
