import json
import subprocess
import sys

import pytest

from gateway_service.local_engine.process import embedded_engine
from tests.full.install.environment import HERE, build_wheel
from tests.full.install.vocabularies import write_all


@pytest.fixture(scope="session")
def wheel(tmp_path_factory):
    return build_wheel(tmp_path_factory.mktemp("dist"))


@pytest.fixture(scope="session")
def engine_url():
    """The real model, for the installs that have no engine of their own."""
    with embedded_engine(threads=1) as url:
        yield url


@pytest.fixture(scope="session")
def assert_same_codec(tmp_path_factory):
    """Compares an environment's codec with the one that all the other tests check."""
    folders = write_all(tmp_path_factory.mktemp("vocabularies"))
    command = [HERE / "read_codec.py", *folders.values()]
    ours = subprocess.check_output([sys.executable, *command]).splitlines()

    def compare(environment):
        theirs = environment.python(*command).splitlines()
        for name, expected, got in zip(folders, map(json.loads, ours), map(json.loads, theirs), strict=True):
            different = {key: (value, got[key]) for key, value in expected.items() if got[key] != value}
            assert not different, name

    return compare
