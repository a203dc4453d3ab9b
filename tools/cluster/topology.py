"""The services of docker-compose.yml as processes, started from the same files in deploy/.

As in Docker, the replicas share one port, each has an address of its own (127.0.0.2 and up, which Linux
has), and the balancer finds them by name.
"""

import asyncio
import os
import resource
import subprocess

import redis.asyncio as redis

from tools.cluster.names import NameServer
from tools.cluster.service import ROOT, Service, answers, tool
from tools.support.processes import free_port

START = ["sh", ROOT / "deploy/start.sh"]


class Cluster:
    """Keys, sessions and logs go in `folder`. Leaving the block kills all that still runs."""

    def __init__(self, folder, port=None):
        self.folder = folder
        self.port = port or free_port()
        self.url = f"http://127.0.0.1:{self.port}"
        self.replicas = []
        self._services = []
        self._names = NameServer("gateway")
        self._redis_port, self._replica_port = free_port(), free_port()
        self._env = {"KEYS_FOLDER": str(folder / "keys"), "REDIS_ADDRESS": f"127.0.0.1:{self._redis_port}"}

    async def __aenter__(self):
        _, most_files = resource.getrlimit(resource.RLIMIT_NOFILE)
        resource.setrlimit(resource.RLIMIT_NOFILE, (most_files, most_files))
        for name in ("keys", "redis"):
            (self.folder / name).mkdir(mode=0o700, parents=True, exist_ok=True)
        made = subprocess.run([*START, "keys"], env=os.environ | self._env, stderr=subprocess.PIPE, text=True)
        if made.returncode:
            raise ChildProcessError(made.stderr.strip())
        self._dns, _ = await asyncio.get_running_loop().create_datagram_endpoint(
            lambda: self._names, local_addr=("127.0.0.1", 0)
        )
        return self

    async def __aexit__(self, *_):
        for service in reversed(self._services):
            service.kill()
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
        await self.service("engine", command, answers(f"{url}/health")).start()
        return url

    async def start(self, engine_urls, *gateway_flags, replicas=3):
        self._gateway_flags = ["--engine", ",".join(engine_urls), *gateway_flags]
        self.redis, self.balancer = self._redis(), self._balancer()
        await self.redis.start()
        await asyncio.gather(*(self.add_replica() for _ in range(replicas)))
        await self.balancer.start()

    async def add_replica(self):
        number = len(self.replicas) + 1
        address = f"127.0.0.{number + 1}"
        url = f"http://{address}:{self._replica_port}"
        command = [*START, "gateway", "--host", address, "--port", self._replica_port, *self._gateway_flags]
        replica = self.service(f"gateway-{number}", command, answers(f"{url}/readyz"), url=url)
        self.replicas.append(replica)
        self._names.addresses.append(address)
        await replica.start()
        return replica

    def _redis(self):
        async def is_healthy():
            client = redis.from_url(f"redis://:{self.key('REDIS_PASSWORD')}@{self._env['REDIS_ADDRESS']}")
            try:
                return await client.ping()
            except redis.ConnectionError:
                return False
            finally:
                await client.aclose()

        flags = ["--bind", "127.0.0.1", "--port", self._redis_port, "--dir", self.folder / "redis"]
        return self.service("redis", [*START, "redis", *flags], is_healthy)

    def _balancer(self):
        env = {
            "BALANCER_BIND": f"127.0.0.1:{self.port}",
            "BALANCER_DNS": f"127.0.0.1:{self._dns.get_extra_info('sockname')[1]}",
            "GATEWAY_PORT": str(self._replica_port),
        }
        command = [tool("haproxy"), "-db", "-f", ROOT / "deploy/haproxy.cfg"]
        return self.service("balancer", command, answers(f"{self.url}/healthz"), env=env)
