"""The store's contract, and a session over two replicas, on each kind of Redis that the docs name."""

import subprocess
import time
from contextlib import ExitStack

import pytest

from gateway_service.errors import StartupError
from gateway_service.stores.redis import open_redis
from tests.gateway.agents import talk
from tests.gateway.test_stores import StoreContract
from tests.support.ledger import assert_exact_and_once
from tools.support.gateway import user
from tools.support.processes import free_port
from tools.support.redis_server import RedisServer


def cluster_nodes(stack):
    options = {
        "cluster_enabled": "yes",
        "requirepass": "p@ss word",
        "appendonly": "yes",
        "appendfsync": "always",
    }
    nodes = [stack.enter_context(RedisServer(cluster_port=free_port(), **options)) for _ in range(3)]
    addresses = [f"127.0.0.1:{node.port}" for node in nodes]
    create = ["redis-cli", "-a", "p@ss word", "--cluster", "create", *addresses, "--cluster-yes"]
    subprocess.run(create, check=True, capture_output=True)
    wait_for_cluster(nodes)
    return nodes, f"redis://:p%40ss%20word@{addresses[0]}"


def wait_for_cluster(nodes):
    for node in nodes:
        with node.client() as client:
            while client.cluster("info")["cluster_state"] != "ok":
                time.sleep(0.05)


def tls_url(stack, folder):
    key, certificate, port = folder / "key.pem", folder / "certificate.pem", free_port()
    request = ["openssl", "req", "-x509", "-newkey", "rsa:2048", "-nodes", "-days", "1", "-subj", "/CN=test"]
    names = ["-addext", "subjectAltName=IP:127.0.0.1", "-keyout", key, "-out", certificate]
    subprocess.run([*request, *names], check=True, capture_output=True)
    options = {"tls_port": port, "tls_cert_file": certificate, "tls_key_file": key, "tls_auth_clients": "no"}
    with stack.enter_context(RedisServer(**options)).client() as client:
        client.execute_command("ACL", "SETUSER", "gateway", "on", ">secret", "~rollout-gateway:*", "+@all")
    return f"rediss://gateway:secret@127.0.0.1:{port}?ssl_ca_certs={certificate}"


@pytest.fixture(scope="module", params=["cluster", "tls", "valkey"])
def url(request, tmp_path_factory):
    with ExitStack() as stack:
        match request.param:
            case "cluster":
                yield cluster_nodes(stack)[1]
            case "tls":
                yield tls_url(stack, tmp_path_factory.mktemp("tls"))
            case "valkey":
                yield stack.enter_context(RedisServer("valkey-server")).url


class TestStore(StoreContract):
    @pytest.fixture
    async def store(self, url):
        async with open_redis(url) as store:
            yield store


async def test_sessions_alternate_over_two_replicas(start_gateway, url):
    async with (
        start_gateway("smollm2", redis=url) as first,
        start_gateway("smollm2", redis=url, engine=first.engine) as second,
    ):
        rows = []
        for _ in range(12):
            session, history = await first.session(), []
            for replica in (second, first, second):
                history = await talk(session.on(replica), [*history, user("More?")], "Yes.")
            rows += await session.rows()
        assert [row.num_turns for row in rows] == [3] * 12
        assert_exact_and_once(rows, first.engine.log)


async def test_sessions_spread_over_a_cluster_and_outlive_a_restart_of_its_nodes(start_gateway):
    with ExitStack() as stack:
        nodes, url = cluster_nodes(stack)
        async with start_gateway("smollm2", redis=url) as gateway:
            sessions = [await gateway.session(session_id=f"s{number}") for number in range(12)]
            histories = [await talk(session, [user("Hi.")], "One.") for session in sessions]
            for node in nodes:
                with node.client() as client:
                    assert client.dbsize() > 0
                node.kill()
                node.start()
            wait_for_cluster(nodes)
            for session, history in zip(sessions, histories, strict=True):
                await talk(session, [*history, user("More.")], "Two.")
                assert [row.num_turns for row in await session.rows()] == [2]


async def test_an_unfit_redis_is_refused_at_start_up(tmp_path):
    with ExitStack() as stack:
        guarded = stack.enter_context(RedisServer(requirepass="right"))
        evicting = stack.enter_context(RedisServer(maxmemory="100mb", maxmemory_policy="allkeys-lru"))
        for url, cause in [
            (guarded.url.replace("//", "//:wrong@"), "password"),
            (evicting.url, "noeviction"),
            (tls_url(stack, tmp_path).partition("?")[0], "certificate"),
            ("localhost:6379", "redis://"),
        ]:
            with pytest.raises(StartupError, match=cause):
                await open_redis(url).__aenter__()
