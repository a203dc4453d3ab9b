"""A real Redis (or Valkey) of a test's own."""

import shutil
import subprocess
import tempfile
import time
from pathlib import Path

import redis

from tools.support.processes import free_port


class RedisServer:
    """Keeps its port and its folder over restarts. `options` are those of redis.conf, with `_` for `-`."""

    def __init__(self, program="redis-server", **options):
        assert shutil.which(program), f"{program} is not on the PATH. Run: make setup"
        self.port = free_port()
        self.url = f"redis://127.0.0.1:{self.port}"
        self._folder = tempfile.TemporaryDirectory()
        self.folder = Path(self._folder.name)
        self.program = program
        self.options = {"port": self.port, "bind": "127.0.0.1", "dir": self.folder, "save": ""} | options
        self.process = None

    def start(self):
        flags = [
            part
            for name, value in self.options.items()
            for part in (f"--{name.replace('_', '-')}", str(value))
        ]
        self.process = subprocess.Popen([self.program, *flags], stdout=subprocess.DEVNULL)
        while self.process.poll() is None:
            try:
                with self.client() as client:
                    client.ping()
                return self
            except redis.ConnectionError:
                time.sleep(0.01)
        raise RuntimeError(f"{self.program} did not start with {flags}")

    def client(self):
        return redis.Redis.from_url(self.url, password=self.options.get("requirepass"))

    def kill(self):
        self.process.kill()
        self.process.wait()

    def __enter__(self):
        return self.start()

    def __exit__(self, *_):
        self.kill()
        self._folder.cleanup()
