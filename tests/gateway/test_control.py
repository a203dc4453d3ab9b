"""The control routes and the keys."""

import asyncio

import msgspec
import pytest

from client_sdk.records import SessionRows
from tests.gateway.agents import talk
from tools.support.gateway import user
from tools.support.models import model_folder


@pytest.fixture(params=["memory", "redis"])
async def gateway(request, start_gateway, redis_url):
    async with start_gateway(redis=redis_url if request.param == "redis" else None) as gateway:
        yield gateway


@pytest.fixture
async def guarded(start_gateway):
    async with start_gateway(admin_key="admin-secret", public_url="https://rollouts.example/a") as gateway:
        yield gateway


async def test_a_sessions_life(gateway):
    session = await gateway.session(metadata={"task": 10**30})
    assert session.base_url == f"{gateway.url}{session.path}/v1" == f"{session.anthropic_base_url}/v1"
    await talk(session, [user("Hi.")], "One.", "Two.")
    last = gateway.engine.log[-1]
    summary = await session.summary()
    assert (summary["status"], summary["turns"], summary["metadata"]) == ("active", 2, {"task": 10**30})
    assert summary["context_tokens"] + summary["sampled_tokens"] == len(last.prompt + last.ids)

    live = (await gateway.request("GET", f"{session.path}/rows")).json
    result = await session.finalize()
    assert result == live == await session.finalize()
    assert result.keys() == {
        "schema_version",
        "session_id",
        "model",
        "trajectories",
        "dropped",
        "incidents",
        "limit",
        "main_guessed",
    }
    closed = await session.ask([user("Hi.")])
    assert (closed.status, closed.headers["x-should-retry"]) == (410, "false")

    for _ in range(2):
        assert (await gateway.request("DELETE", session.path)).status == 204
    gone = await session.ask([user("Hi.")])
    assert (gone.status, gone.headers["x-should-retry"]) == (404, "false")
    assert (await gateway.request("POST", f"{session.path}/finalize")).status == 404


async def test_msgpack_gives_the_rows_of_json(gateway, session):
    await talk(session, [user("Hi.")], "One.", "Two.")
    packed = await gateway.request(
        "POST", f"{session.path}/finalize", headers={"Accept": "application/msgpack"}
    )
    rows = msgspec.msgpack.decode(packed.body, type=SessionRows).trajectories
    assert [row.unpack() for row in rows] == await session.rows()


async def test_an_aborted_session_gives_no_trajectories(gateway, session):
    for _ in range(2):
        assert (await gateway.request("POST", f"{session.path}/abort")).status == 204
    assert (await session.summary())["status"] == "aborted"
    assert (await gateway.request("POST", f"{session.path}/finalize")).status == 410


async def test_a_create_is_repeatable_while_it_is_the_same_and_unused(gateway):
    body = {"session_id": "again.1", "sampling": {"temperature": 0.5, "stop": ["x"]}}
    session = await gateway.session(**body)
    assert await gateway.session(**body) == session
    assert (await gateway.request("POST", "/sessions", body | {"ttl_seconds": 9})).status == 409
    await talk(session, [user("Hi.")], "One.")
    assert (await gateway.request("POST", "/sessions", body)).status == 409


async def test_a_reply_is_not_stored_in_a_later_session_with_the_same_id(gateway):
    old = await gateway.session(session_id="reused")
    gateway.say("Late.", hold=(hold := asyncio.Event()))
    asking = asyncio.create_task(old.ask([user("Hi.")]))
    await gateway.engine.asked()
    await gateway.request("DELETE", old.path)
    new = await gateway.session(session_id="reused")
    hold.set()
    assert (await asking).status == 404
    assert await new.rows() == []


async def test_pages_hold_each_session_once(gateway):
    made = [(await gateway.session(session_id=f"zz-page-{n}")).session_id for n in range(5)]
    pages, cursor = [], "zz-page"
    while cursor:
        page = (await gateway.request("GET", f"/sessions?limit=2&cursor={cursor}")).json
        pages.append([summary["session_id"] for summary in page["sessions"]])
        cursor = page["next_cursor"]
    assert pages == [made[:2], made[2:4], made[4:]]
    assert (await gateway.request("GET", "/sessions?limit=0")).error["param"] == "limit"


async def test_a_cursor_holds_on_any_replica_on_a_full_redis_and_after_its_listing_is_gone(
    start_gateway, own_redis
):
    async def page(replica, cursor):
        answer = (await replica.request("GET", f"/sessions?limit=2&cursor={cursor}")).json
        return "".join(summary["session_id"] for summary in answer["sessions"]), answer["next_cursor"]

    async with (
        start_gateway(redis=own_redis.url) as first,
        start_gateway(redis=own_redis.url, engine=first.engine) as second,
    ):
        for name in "ihgfedcba":
            await first.session(session_id=name)
        with own_redis.client() as client:
            client.config_set("maxmemory", 1)
            pages = [("", "")]
            for replica in (first, second, first, second, first):
                pages.append(await page(replica, pages[-1][1]))
            assert [ids for ids, _ in pages[1:]] == ["ab", "cd", "ef", "gh", "i"]
            assert pages[-1][1] is None
            assert client.info("commandstats")["cmdstat_scan"]["calls"] == 2
            assert client.dbsize() == 9

            ids, cursor = await page(second, pages[2][1])
            assert ids == "ef"
            [listing] = client.keys("rollout-gateway:listing:*")
            assert client.ttl(listing) > 0
        await first.request("DELETE", "/sessions/g")
        for asked in (cursor, cursor, cursor + "1"):
            assert (await page(first, asked))[0].startswith("h")


@pytest.mark.parametrize(
    ("body", "named"),
    [
        (b"{", "JSON"),
        (b"[]", "object"),
        ({"temperature": 1}, "temperature"),
        ({"sampling": {"max_new_tokens": 1}}, "sampling.max_new_tokens"),
        ({"sampling": {"top_p": 0}}, "sampling.top_p"),
        ({"session_id": "a/b"}, "session_id"),
        ({"session_id": "a\n"}, "session_id"),
        ({"history": "both"}, "history"),
        ({"ttl_seconds": 0}, "ttl_seconds"),
        ({"template_kwargs": {"messages": []}}, "messages"),
        (b'{"metadata": {"a": "\\ud83d"}}', "surrogate"),
        (b'{"metadata": {"a": %b%b}}' % (b"[" * 100, b"]" * 100), "nested"),
        (b'{"metadata": {"a": %b%b}}' % (b"[" * 100_000, b"]" * 100_000), "nested"),
    ],
    ids=lambda value: value if isinstance(value, str) else "",
)
async def test_a_bad_create_names_its_fault(guarded, body, named):
    response = await guarded.request("POST", "/sessions", body)
    assert response.status == 400
    assert named in response.error["message"]
    assert (await guarded.request("GET", "/sessions")).json["sessions"] == []


async def test_an_agents_key_opens_its_own_agent_routes_and_nothing_else(guarded):
    mine, other = await guarded.session(), await guarded.session()
    assert mine.base_url == f"https://rollouts.example/a{mine.path}/v1"
    control = [("POST", "/sessions"), ("GET", "/sessions"), ("GET", "/vocabulary"), ("GET", "/engines")]
    control += [("POST", "/engines"), ("DELETE", "/engines"), ("GET", mine.path), ("DELETE", mine.path)]
    control += [
        ("POST", f"{mine.path}/finalize"),
        ("POST", f"{mine.path}/abort"),
        ("GET", f"{mine.path}/rows"),
    ]
    for method, path in [*control, ("GET", f"{other.path}/v1/models")]:
        for key in (mine.api_key, "", "é"):
            assert (await guarded.request(method, path, key=key)).status == 401, (method, path)
    for path in (f"{mine.path}/v1/models", "/v1/models"):
        assert (await guarded.request("GET", path, key=mine.api_key)).status == 200
        assert (
            await guarded.request("GET", path, key="other", headers={"x-api-key": mine.api_key})
        ).status == 200
        assert (await guarded.request("GET", path, key=mine.api_key + "0")).status == 401
    for path in ("/healthz", "/readyz", "/metrics"):
        assert (await guarded.request("GET", path, key="")).status == 200


async def test_with_no_admin_key_any_key_works_but_the_fixed_url_needs_the_sessions(gateway, session):
    body = {"model": "policy", "messages": [user("Hi.")]}
    gateway.say("One.")
    gateway.say("Two.")
    assert (
        await gateway.request("POST", f"{session.path}/v1/chat/completions", body, key="any")
    ).status == 200
    assert (await gateway.request("POST", "/v1/chat/completions", body, key="any")).status == 401
    assert (await gateway.request("POST", "/v1/chat/completions", body, key=session.api_key)).status == 200
    assert (await session.summary())["turns"] == 2


async def test_with_no_admin_key_another_sites_page_cannot_drive_the_gateway(gateway):
    assert (
        await gateway.request("POST", "/sessions", headers={"Sec-Fetch-Site": "cross-site"})
    ).status == 401


async def test_a_wrong_url_is_explained_in_the_callers_protocol(gateway, session):
    response = await session.post("v1/messages", {}, headers={"anthropic-version": "2023-06-01"})
    assert (response.status, response.json["type"]) == (404, "error")
    assert "anthropic_base_url" in response.error["message"]


async def test_a_replica_with_another_template_refuses_the_session(start_gateway, redis_url):
    template = model_folder("qwen2_5") / "chat_template.jinja"
    async with (
        start_gateway(redis=redis_url) as first,
        start_gateway(redis=redis_url, chat_template=template) as second,
    ):
        response = await (await first.session()).on(second).ask([user("Hi.")])
        assert response.status == 409
        assert "chat template" in response.error["message"]


async def test_a_sessions_vocabulary_is_given_only_by_replicas_with_its_tokenizer(start_gateway, redis_url):
    async with (
        start_gateway("smollm2", redis=redis_url) as first,
        start_gateway("smollm2", redis=redis_url, escape_special_tokens=False) as alike,
        start_gateway("qwen3", redis=redis_url) as other,
    ):
        summary = await (await first.session()).on(other).summary()
        path = f"/vocabulary/{summary['vocabulary_id']}"
        assert (await alike.request("GET", path)).json["pieces"][str(first.encode("Hi")[0])] == "Hi"
        assert (await other.request("GET", path)).status == 404
