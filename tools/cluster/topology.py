"""The services of docker-compose.yml as processes, started from the same files in deploy/.

As in Docker, the replicas share one port, each has an address of its own (127.0.0.2 and up, which Linux
has), and the balancer finds them by name.
"""

import asyncio
import os
import resource
import subprocess
from contextlib import suppress

import redis.asyncio as redis

from tools.cluster.names import NameServer
from tools.cluster.network import Network
from tools.cluster.replica import Replica
from tools.cluster.service import ROOT, Service, answers, tool
from tools.support.processes import free_port

START = ["sh", ROOT / "deploy/start.sh"]


class Cluster:
    """Keys, sessions and logs go in `folder`. Leaving the block kills all that still runs.

    With `own_networks`, which needs tools/cluster/isolate, each replica can be cut off.
    """

    def __init__(self, folder, port=None, *, own_networks=False):
        self.folder = folder
        self._own_networks, self._networks = own_networks, []
        self.port = port or free_port()
        self.url = f"http://127.0.0.1:{self.port}"
        self.replicas = []
        self._services = []
        self.names = NameServer("gateway")
        self.redis_port, self._replica_port = free_port(), free_port()
        self._env = {
            "KEYS_FOLDER": str(folder / "keys"),
            "GATEWAY_ENGINE_RESTART_SECONDS": os.environ.get("GATEWAY_ENGINE_RESTART_SECONDS", "540"),
        }

    async def __aenter__(self):
        _, most_files = resource.getrlimit(resource.RLIMIT_NOFILE)
        resource.setrlimit(resource.RLIMIT_NOFILE, (most_files, most_files))
        (self.folder / "keys").mkdir(mode=0o700, parents=True, exist_ok=True)
        made = subprocess.run([*START, "keys"], env=os.environ | self._env, stderr=subprocess.PIPE, text=True)
        if made.returncode:
            raise ChildProcessError(made.stderr.strip())
        self._dns, _ = await asyncio.get_running_loop().create_datagram_endpoint(
            lambda: self.names, local_addr=("127.0.0.1", 0)
        )
        return self

    async def __aexit__(self, *_):
        for service in reversed(self._services):
            service.kill()
        for network in self._networks:
            network.close()
        self._dns.close()

    def key(self, name):
        return (self.folder / "keys" / name).read_text().strip()

    def service(self, name, command, is_healthy, *, url=None, env=None):
        log, env = self.folder / f"{name}.log", self._env | (env or {})
        self._services.append(Service(log, command, is_healthy, url=url, env=env))
        return self._services[-1]

    async def start_cpu_engine(self, *flags):
        port = free_port()
        url, command = f"http://127.0.0.1:{port}", [*START, "cpu-engine", "--port", port, *flags]
        self.engine = self.service("engine", command, answers(f"{url}/health"))
        await self.engine.start()
        return url

    async def start(self, engine_urls, *gateway_flags, replicas=3, redis_via=None):
        """`redis_via` is a port that leads to `redis_port`, for the replicas to use."""
        self._env["REDIS_ADDRESS"] = f"127.0.0.1:{redis_via or self.redis_port}"
        self._gateway_flags = ["--engine", ",".join(engine_urls), *gateway_flags]
        self.redis, self.balancer = self.redis_service("redis", self.redis_port), self._balancer()
        await self.redis.start()
        await asyncio.gather(*(self.add_replica() for _ in range(replicas)))
        await self.balancer.start()

    async def add_replica(self):
        number = len(self.replicas) + 1
        if self._own_networks:
            network = Network()
            self._networks.append(network)
            address, start = network.address, [*network.enter, *START]
        else:
            network, address, start = None, f"127.0.0.{number + 1}", START
        url = f"http://{address}:{self._replica_port}"
        command = [*start, "gateway", "--host", address, "--port", self._replica_port, *self._gateway_flags]
        log = self.folder / f"gateway-{number}.log"
        replica = Replica(log, command, answers(f"{url}/readyz"), url=url, env=self._env, network=network)
        self._services.append(replica)
        self.replicas.append(replica)
        self.names.addresses.append(address)
        await replica.start()
        return replica

    def redis_client(self, port):
        return redis.from_url(f"redis://:{self.key('REDIS_PASSWORD')}@127.0.0.1:{port}")

    def redis_service(self, name, port):
        async def is_healthy():
            with suppress(redis.ConnectionError):
                async with self.redis_client(port) as client:
                    return await client.ping()
            return False

        (self.folder / name).mkdir(mode=0o700, exist_ok=True)
        flags = ["--bind", "127.0.0.1", "--port", port, "--dir", self.folder / name]
        return self.service(name, [*START, "redis", *flags], is_healthy)

    def _balancer(self):
        env = {
            "BALANCER_BIND": f"127.0.0.1:{self.port}",
            "BALANCER_DNS": f"127.0.0.1:{self._dns.get_extra_info('sockname')[1]}",
            "GATEWAY_PORT": str(self._replica_port),
        }
        command = [tool("haproxy"), "-db", "-f", ROOT / "deploy/haproxy.cfg"]
        return self.service("balancer", command, answers(f"{self.url}/healthz"), env=env)
