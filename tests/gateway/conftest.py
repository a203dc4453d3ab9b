import pytest

from tools.support.redis_server import RedisServer


@pytest.fixture
def own_redis():
    """A Redis that a test may kill, and that keeps every write."""
    with RedisServer(appendonly="yes", appendfsync="always") as server:
        yield server
