"""Redis stays up, and takes no writes. `tests/full/redis` has real failovers."""

from tools.support.link import Link
from tools.support.processes import free_port
from tools.support.redis_server import RedisServer


async def test_a_store_that_takes_no_writes_is_not_ready(start_gateway, own_redis):
    nobody = f"127.0.0.1 {free_port()}"
    async with start_gateway(redis=own_redis.url) as gateway:
        with own_redis.client() as client:
            for fault, cure in [
                (f"REPLICAOF {nobody}", "REPLICAOF NO ONE"),
                ("CONFIG SET min-replicas-to-write 1", "CONFIG SET min-replicas-to-write 0"),
                ("CONFIG SET maxmemory 1", "CONFIG SET maxmemory 0"),
            ]:
                client.execute_command(*fault.split())
                assert (await gateway.request("GET", "/readyz")).status == 503, fault
                client.execute_command(*cure.split())
                assert (await gateway.request("GET", "/readyz")).status == 200, cure


async def test_a_primary_that_was_replaced_is_not_believed(start_gateway, own_redis):
    """It would tell of a session as it was, and without its later incidents."""
    with RedisServer() as successor, own_redis.client() as old:
        async with (
            Link(own_redis.port) as address,
            start_gateway(redis=f"redis://127.0.0.1:{address.port}") as gateway,
        ):
            session = await gateway.session()
            assert (await session.summary())["turns"] == 0
            old.replicaof("127.0.0.1", free_port())
            address.target_port = successor.port
            assert (await gateway.request("GET", session.path)).status == 404
