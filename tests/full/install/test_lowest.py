"""Each extra, with the oldest libraries that pyproject.toml allows."""

import tomllib

import pytest
from packaging.requirements import Requirement
from packaging.version import Version

from tests.full.install.environment import ROOT, Environment
from tools.support.models import SMOLLM2

PROJECT = tomllib.loads((ROOT / "pyproject.toml").read_text())["project"]


@pytest.fixture(scope="module")
def lowest(wheel, tmp_path_factory):
    def install(extra=None):
        environment = Environment(tmp_path_factory.mktemp("lowest"))
        if extra == "local":
            environment.install_cpu_torch()
        # Were the wheel given, it would be the only direct dependency.
        extras = [f"--extra={extra}"] if extra else []
        environment.install("--resolution=lowest-direct", "-r", ROOT / "pyproject.toml", *extras)
        environment.install("--no-deps", wheel)
        assert_at_lower_bounds(
            environment, PROJECT["optional-dependencies"].get(extra, PROJECT["dependencies"])
        )
        return environment

    return install


def assert_at_lower_bounds(environment, requirements):
    """A bound that another library overrules, or that names no release, would go untested."""
    versions = environment.versions()
    for requirement in map(Requirement, requirements):
        for bound in requirement.specifier:
            if bound.operator == ">=":
                installed = Version(versions[requirement.name])
                assert Version(installed.public) == Version(bound.version), requirement


@pytest.fixture(scope="module")
def server(lowest):
    return lowest("server")


def test_the_plain_install_records_an_episode(lowest, server, engine_url):
    with server.serving("--engine", engine_url) as url:
        lowest().assert_records_an_episode(url)


def test_the_server_extra_records_an_episode(server, engine_url, redis_url):
    assert "Safe to train." in server.command("check", "--model", SMOLLM2, "--engine", engine_url)
    with server.serving("--engine", engine_url, "--redis", redis_url, "--workers", "2") as url:
        server.assert_records_an_episode(url)


def test_the_parquet_extra_writes_and_reads(lowest):
    lowest("parquet").assert_writes_and_reads_parquet()


def test_the_codec_is_the_same(server, assert_same_codec):
    assert_same_codec(server)


def test_the_local_extra_runs_the_readme(lowest):
    local = lowest("local")
    with local.serving() as url:
        local.assert_runs_the_readme(url)
