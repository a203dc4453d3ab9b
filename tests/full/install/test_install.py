"""Each extra, from a wheel and from a git URL, with the newest libraries that it allows."""

import re
import subprocess
import sys
from functools import cache
from importlib.metadata import version
from urllib.request import urlopen

import pytest

from client_sdk import Batch
from gateway_service.local_engine.scoring import largest_logprob_gap
from tests.engines.support import real_model
from tests.full.install import tutorial
from tests.full.install.environment import ROOT, SAVED_BATCH, Environment
from tools.support.models import SMOLLM2

SERVER_LIBRARIES = {"starlette", "hypercorn", "redis", "tokenizers"}
MODEL_LIBRARIES = {"torch", "transformers"}
DATA_LIBRARIES = {"pyarrow", "pandas", "datasets", "harbor"}

from_each_source = pytest.mark.parametrize("source", ["wheel", "git"])


@pytest.fixture(scope="module")
def installed(wheel, tmp_path_factory):
    urls = {"wheel": wheel.as_uri(), "git": f"git+{ROOT.as_uri()}"}

    @cache
    def install(source, extra=""):
        environment = Environment(tmp_path_factory.mktemp(source))
        if extra == "local":
            environment.install_cpu_torch()
        environment.install(f"rollout-gateway[{extra}] @ {urls[source]}")
        return environment

    return install


@from_each_source
def test_the_plain_install_is_the_sdk_alone(installed, source):
    plain = installed(source)
    assert not plain.versions().keys() & (SERVER_LIBRARIES | MODEL_LIBRARIES | DATA_LIBRARIES)
    assert "version" in plain.command("--version")
    for name in ("demo", "serve", "engine", "check", "run", "session", "show", "export"):
        assert "Options" in plain.command(name, "--help")
    assert "pip install '.[server]'" in plain.command("serve", status=1)
    assert "pip install '.[local]'" in plain.command("demo", status=1)
    plain.python("-c", "import client_sdk, client_sdk.export")
    assert len(list(plain.folder.glob("venv/lib/*/site-packages/*/py.typed"))) >= 2
    plain.command("show", SAVED_BATCH, "--html", "page.html")
    assert "<script" in (plain.folder / "page.html").read_text()


def test_the_plain_install_exports_and_knows_the_harnesses(installed):
    plain = installed("wheel")
    plain.command("export", SAVED_BATCH, "--to", "arrays", "-o", "rows.jsonl")
    assert "input_ids" in (plain.folder / "rows.jsonl").read_text()
    assert "codex" in plain.command("session", "--harness", "nope", status=1)


def test_a_missing_extra_is_one_line(installed):
    plain = installed("wheel")
    (plain.folder / "tasks.parquet").write_bytes(b"PAR1")
    for extra, words in [
        ("parquet", ["run", "tasks.parquet", "--", "true"]),
        ("parquet", ["export", SAVED_BATCH, "--to", "arrays", "-o", "rows.parquet"]),
        ("harbor", ["run", ".", "--harbor-agent", "terminus-2"]),
    ]:
        (line,) = plain.command(*words, status=1).splitlines()
        assert line.endswith(f"pip install '.[{extra}]'")


def test_the_parquet_extra_writes_and_reads(installed):
    installed("wheel", "parquet").assert_writes_and_reads_parquet()


@from_each_source
def test_the_plain_install_records_an_episode(installed, source, engine_url):
    with installed(source, "server").serving("--engine", engine_url) as url:
        installed(source).assert_records_an_episode(url)


@from_each_source
def test_the_server_extra_records_an_episode_without_torch(installed, source, engine_url, redis_url):
    server = installed(source, "server")
    assert not server.versions().keys() & MODEL_LIBRARIES
    assert "pip install '.[local]'" in server.command("serve", "--port", "0", status=1)
    with server.serving("--engine", engine_url, "--redis", redis_url) as url:
        server.assert_records_an_episode(url)
        with urlopen(f"{url}/ui") as page:
            assert b"<script" in page.read()


def test_pip_installs_the_server_extra_from_a_clone(engine_url, tmp_path):
    subprocess.run(["git", "clone", "--quiet", ROOT, tmp_path / "clone"], check=True)
    server = Environment(tmp_path)
    server.run(sys.executable, "-m", "pip", "--python", "venv", "install", "--no-compile", "./clone[server]")
    assert "Safe to train." in server.command("check", "--model", SMOLLM2, "--engine", engine_url)


def test_both_lines_of_tokenizers_give_the_same_ids_and_fingerprint(installed, assert_same_codec):
    server = installed("wheel", "server")
    assert version("tokenizers").startswith("0.") and server.versions()["tokenizers"].startswith("1.")
    assert_same_codec(server)


@from_each_source
def test_the_local_extra_runs_the_readme(installed, source):
    local = installed(source, "local")
    with local.serving() as url:
        local.assert_runs_the_readme(url)


def test_the_local_extra_runs_the_demo(installed):
    local = installed("wheel", "local")
    shown = local.command("demo")
    assert "trained ┃ " in shown
    assert float(re.search(r"Logprobs +within (\S+)", shown)[1]) < 1e-3
    batch = Batch.load(local.folder / "out" / "demo.jsonl")
    assert [[row.num_turns for row in episode.trajectories] for episode in batch.episodes] == [[2]] * 16
    assert batch.summary()["groups/mixed"] > 0


def test_the_tutorial_explains_its_fork_and_trains_the_model(wheel, tmp_path):
    local = Environment(tmp_path)
    local.install_cpu_torch()
    local.install(f"rollout-gateway[local] @ {wheel.as_uri()}")
    printed = tutorial.follow(local)

    forked, mended, after = (Batch.load(tmp_path / f"{name}.jsonl") for name in ("forked", "batch", "after"))
    assert [one.main.turns[0].fork.cause for one in forked.episodes] == ["system_prompt"] * 16
    assert [[row.num_turns for row in one.trajectories] for one in mended.episodes] == [[2]] * 16
    gap, better, worse = map(float, re.findall(r"(?:gap|better episodes|worse episodes): (\S+)", printed))
    assert gap < 1e-3 and better > worse
    assert "weights step-1" in printed
    trained, rows = str(tmp_path / "step-1"), after.episodes[0].trajectories
    assert largest_logprob_gap(trained, rows) < 1e-3 < largest_logprob_gap(real_model(), rows)
