"""A second Redis that follows the cluster's, and takes over from it."""

import asyncio

from tools.support.processes import free_port

MOVE_SECONDS = 2


class Follower:
    def __init__(self, cluster, address):
        """`address` is the link by which the replicas reach Redis."""
        self._cluster, self._address = cluster, address
        self._port = free_port()

    async def start(self):
        await self._cluster.redis_service("redis-follower", self._port).start()
        async with self._cluster.redis_client(self._port) as follower:
            await follower.config_set("masterauth", self._cluster.key("REDIS_PASSWORD"))
            await follower.replicaof("127.0.0.1", self._cluster.redis_port)

    async def caught_up(self):
        async with self._cluster.redis_client(self._port) as follower:
            await _until(follower, master_link_status="up")

    async def take_over(self):
        """The address moves a little later, and no connection to the old primary is closed."""
        async with self._cluster.redis_client(self._cluster.redis_port) as primary:
            await primary.config_set("masterauth", self._cluster.key("REDIS_PASSWORD"))
            await primary.execute_command("FAILOVER")
            await _until(primary, role="slave", master_failover_state="no-failover")
        await asyncio.sleep(MOVE_SECONDS)
        self._address.target_port = self._port


async def _until(client, **wanted):
    while not wanted.items() <= (await client.info("replication")).items():
        await asyncio.sleep(0.05)
