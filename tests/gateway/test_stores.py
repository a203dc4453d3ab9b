"""One contract for every store. `tests/full/redis` runs it on the other topologies."""

import asyncio
import secrets
import time
from contextlib import suppress

import pytest

from gateway_service.errors import SessionClosed, Unauthorized, UnknownSession
from gateway_service.runtime.listing import page_of_ids
from gateway_service.stores.base import KEPT_PUSHES, Counts, Entry
from gateway_service.stores.memory import MemoryStore
from gateway_service.stores.redis import open_redis


def entry(name, parent=None):
    return Entry(id=name, parent_id=parent, data=f"\0{name}".encode(), context_tokens=10, sampled_tokens=3)


class StoreContract:
    @pytest.fixture
    async def name(self, store):
        name = secrets.token_hex(8)
        assert await store.create(name, "secret", b"header", 600)
        return name

    @pytest.fixture
    async def start(self, store, name):
        return (await store.read(name, b"")).log_head

    async def test_an_id_is_taken_once(self, store, name):
        assert not await store.create(name, "another", b"other", 600)
        assert (await store.read(name, b"")).header == b"header"
        assert name in await store.session_ids()

    async def test_a_read_gives_what_lies_past_the_mark(self, store, name, start):
        after_a, _ = await store.append(name, "secret", start, entry("a"))
        after_b, missed = await store.append(name, "secret", start, entry("b", "a"))
        assert list(missed) == [b"\0a"]
        for log_head, header, entries in [
            (b"", b"header", [b"\0a", b"\0b"]),
            (start, None, [b"\0a", b"\0b"]),
            (after_a, None, [b"\0b"]),
            (after_b, None, []),
        ]:
            tail = await store.read(name, log_head)
            assert (tail.status, tail.log_head, tail.header, list(tail.entries)) == (
                "active",
                after_b,
                header,
                entries,
            )

    async def test_pages_give_each_entry_once_while_the_log_grows(self, store, name, start):
        for turn in "abcde":
            await store.append(name, "secret", start, entry(turn))
        first = await store.read(name, b"", page_bytes=3)
        assert (first.header, list(first.entries), first.has_more) == (b"header", [b"\0a", b"\0b"], True)
        second = await store.read(name, first.log_head, page_bytes=1)
        assert (second.header, list(second.entries), second.has_more) == (None, [b"\0c"], True)
        end, between = await store.append(name, "secret", second.log_head, entry("f"))
        assert list(between) == [b"\0d", b"\0e"]
        last = await store.read(name, second.log_head, page_bytes=6)
        assert (list(last.entries), last.log_head, last.has_more) == ([b"\0d", b"\0e", b"\0f"], end, False)

    async def test_a_commit_far_past_the_head_brings_nothing_back(self, store, name, start):
        answers = [await store.append(name, "secret", start, entry(turn)) for turn in "abcd"]
        assert answers[-1] == ((await store.read(name, b"")).log_head, None)

    async def test_the_status_alone_is_checked_like_a_read(self, store, name):
        with pytest.raises(Unauthorized):
            await store.status(name, ["wrong"])
        assert await store.status(name, ["wrong", "secret"]) == "active"
        await store.close(name, "aborted")
        assert await store.status(name) == "aborted"

    async def test_a_repeated_commit_is_stored_once_even_after_closing(self, store, name, start):
        first, _ = await store.append(name, "secret", start, entry("a"))
        await store.append(name, "secret", start, entry("b"))
        assert (await store.append(name, "secret", start, entry("a")))[0] == first
        await store.close(name, "finalized")
        assert (await store.append(name, "secret", start, entry("a")))[0] == first
        assert await store.counts(name) == Counts("finalized", b"header", 2, 20, 6, 1)

    async def test_incidents_are_kept_by_key_beside_the_log_also_once_it_is_closed(self, store, name, start):
        assert list(await store.incidents(name)) == []
        await store.set_incidents(name, "secret", {"a": b"first", "b": b"\0b"}, 9)
        await store.close(name, "finalized")
        await store.set_incidents(name, "secret", {"a": b"later"}, 9)
        await store.set_incidents(name, "another", {"c": b"of another session"}, 9)
        assert sorted(await store.incidents(name)) == [b"\0b", b"later"]
        assert (await store.read(name, start)).log_head == start
        assert await store.identity() == await store.identity() != ""

    async def test_incidents_are_bounded_and_can_be_withdrawn(self, store, name):
        await store.set_incidents(name, "secret", {"a": b"a", "b": b"b", "c": b"past the limit"}, 2)
        await store.set_incidents(name, "secret", {"a": b"replaced", "b": b"", "d": b"d", "e": b"past"}, 2)
        assert sorted(await store.incidents(name)) == [b"d", b"replaced"]

    async def test_commits_side_by_side_are_all_kept(self, store, name, start):
        await asyncio.gather(*(store.append(name, "secret", start, entry(str(n))) for n in range(200)))
        assert len(set((await store.read(name, start)).entries)) == 200
        page = await store.read(name, start, page_bytes=2**20)
        assert (len(page.entries), page.has_more) == (64, True)

    async def test_a_closed_session_keeps_its_first_status_and_takes_nothing(self, store, name, start):
        assert [await store.close(name, status) for status in ("aborted", "finalized")] == [
            "active",
            "aborted",
        ]
        with pytest.raises(SessionClosed, match="aborted"):
            await store.append(name, "secret", start, entry("a"))

    async def test_a_later_session_with_the_same_id_is_another(self, store, name, start):
        await store.delete(name)
        assert name not in await store.session_ids()
        await store.create(name, "later", b"new header", 600)
        assert (await store.read(name, start)).header == b"new header"
        with pytest.raises(UnknownSession):
            await store.append(name, "secret", start, entry("a"))

    async def test_a_wrong_key_reads_nothing(self, store, name, start):
        for log_head in (b"", start):
            for keys in ([], ["wrong"], ["secre", "é"]):
                with pytest.raises(Unauthorized):
                    await store.read(name, log_head, keys)
            assert (await store.read(name, log_head, ["wrong", "secret"])).log_head == start

    async def test_a_read_tells_whether_there_are_incidents(self, store, name, start):
        for incident in (b"a", b""):
            await store.set_incidents(name, "secret", {"a": incident}, 9)
            assert (await store.read(name, start)).has_incidents == bool(incident)

    async def test_an_unknown_session_is_named_so(self, store):
        for call in (
            store.read("no", b""),
            store.status("no"),
            store.counts("no"),
            store.close("no", "aborted"),
        ):
            with pytest.raises(UnknownSession):
                await call

    async def test_the_time_to_live_runs_from_the_last_activity(self, store):
        idle, busy = secrets.token_hex(8), secrets.token_hex(8)
        await store.create(busy, "secret", b"header", 2)
        await store.create(idle, "secret", b"header", 2)
        async with asyncio.timeout(30):
            while idle in await store.session_ids():
                await store.read(busy, b"")
                with suppress(Unauthorized, UnknownSession):
                    await store.read(idle, b"", ["wrong"])
                await asyncio.sleep(0.05)
        assert (await store.counts(busy)).status == "active"

    @pytest.mark.parametrize("limit", [1, 3, 7, 20])
    async def test_a_listing_scans_twice_at_most(self, store, limit, monkeypatch):
        prefix, scans, scan = secrets.token_hex(4), [], store.session_ids
        made = {f"{prefix}{'-' * number}".ljust(128 * (number % 3 > 0), "0") for number in range(14)}
        for name in made:
            await store.create(name, "secret", b"header", 600)
        everyone = sorted(await scan())
        monkeypatch.setattr(store, "session_ids", lambda: scans.append(1) or scan())
        pages = [await page_of_ids(store, "", limit)]
        while cursor := pages[-1].next_cursor:
            pages.append(await page_of_ids(store, cursor, limit))
        assert made <= set(everyone)
        assert [page.ids for page in pages] == [
            everyone[at : at + limit] for at in range(0, len(everyone), limit)
        ]
        assert len(scans) == min(2, len(pages))

    async def test_a_listing_that_another_has_replaced_is_empty(self, store):
        for name in ("a1", "b1", "a2"):
            await store.save_listing(name, f"ids of {name}".encode(), 600)
        assert [await store.read_listing(name, 4, 4, 600) for name in ("a1", "b1", "a2")] == [
            b"",
            b"of b",
            b"of a",
        ]

    async def test_a_sound_store_answers_a_ping(self, store):
        assert await store.ping() is None

    async def test_workers(self, store):
        for url in ("http://a", "http://b", "http://a"):
            await store.add_worker(url)
        await store.remove_worker("http://b")
        assert await store.workers() == {"http://a"}

    async def test_pushes_keep_their_latest_time_and_only_the_last_are_kept(self, store):
        now = time.time() + 1
        await store.share_pushes({"a": now, "b": now + 0.5})
        shared = await store.share_pushes({"a": now + 0.25, "b": now})
        assert (shared["a"], shared["b"]) == (now + 0.25, now + 0.5)
        many = {f"step-{number}": now + 0.75 for number in range(KEPT_PUSHES)}
        assert await store.share_pushes(many) == await store.share_pushes({}) == many


class TestMemory(StoreContract):
    @pytest.fixture
    def store(self):
        return MemoryStore()


class TestRedis(StoreContract):
    @pytest.fixture
    async def store(self, own_redis):
        async with open_redis(own_redis.url) as store:
            yield store
