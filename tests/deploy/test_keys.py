"""deploy/start.sh makes keys, keeps them, and hands them to the services."""

import os
import re
import subprocess
from pathlib import Path

import pytest

START = Path(__file__).parents[2] / "deploy/start.sh"
NAMES = {"GATEWAY_ADMIN_KEY", "ENGINE_API_KEY", "ENGINE_ADMIN_API_KEY", "REDIS_PASSWORD"}


def start(folder, *arguments, **env):
    env = {"PATH": os.defpath, "KEYS_FOLDER": str(folder)} | env
    return subprocess.run(["sh", START, *arguments], env=env, capture_output=True, text=True)


def make_keys(folder, **env):
    folder.mkdir(exist_ok=True)
    result = start(folder, "keys", **env)
    assert (result.returncode, result.stdout, result.stderr) == (0, "", "")
    return {path.name: path.read_text().strip() for path in folder.iterdir()}


def test_no_two_keys_are_the_same(tmp_path):
    here, there = make_keys(tmp_path / "here"), make_keys(tmp_path / "there")
    assert here.keys() == NAMES
    assert all(re.fullmatch("[0-9a-f]{48}", key) for key in here.values())
    assert len({*here.values(), *there.values()}) == 8


def test_keys_stay_over_restarts_until_one_is_given(tmp_path):
    made = make_keys(tmp_path)
    assert make_keys(tmp_path, GATEWAY_ADMIN_KEY="") == made
    assert make_keys(tmp_path, GATEWAY_ADMIN_KEY="my-Key_1") == made | {"GATEWAY_ADMIN_KEY": "my-Key_1"}


@pytest.mark.parametrize("key", ["-n", "-e", "~a.b"])
def test_a_key_is_stored_as_it_is_given(tmp_path, key):
    assert make_keys(tmp_path, ENGINE_API_KEY=key)["ENGINE_API_KEY"] == key


@pytest.mark.parametrize("key", ["two words", "p@ss/word", "line\nport 1", "secret\r", "$(id)", "naïve"])
def test_a_key_that_would_break_a_url_or_a_configuration_is_refused(tmp_path, key):
    result = start(tmp_path, "keys", REDIS_PASSWORD=key)
    assert result.returncode == 1
    assert result.stderr.startswith("REDIS_PASSWORD may hold only")
    assert key not in result.stderr


@pytest.mark.parametrize("service", ["redis", "gateway", "sglang", "cpu-engine"])
def test_no_service_starts_without_its_keys(tmp_path, service):
    result = start(tmp_path, service)
    assert result.returncode == 1
    assert str(tmp_path) in result.stderr


def test_sglang_gets_both_keys_and_incremental_streams(tmp_path):
    keys, python = make_keys(tmp_path / "keys"), tmp_path / "python3"
    python.write_text('#!/bin/sh\nprintf "%s\\n" "$@"\n')
    python.chmod(0o755)
    result = start(tmp_path / "keys", "sglang", "--model-path", "a b", PATH=f"{tmp_path}:{os.defpath}")
    assert result.stdout.splitlines() == [
        *("-m", "sglang.launch_server", "--incremental-streaming-output"),
        f"--api-key={keys['ENGINE_API_KEY']}",
        f"--admin-api-key={keys['ENGINE_ADMIN_API_KEY']}",
        *("--model-path", "a b"),
    ]


def test_sglang_may_open_as_many_files_as_the_hard_limit_allows(tmp_path):
    make_keys(tmp_path / "keys")
    python = tmp_path / "python3"
    python.write_text("#!/bin/sh\nulimit -Sn\n")
    python.chmod(0o755)
    command = ["sh", "-c", 'ulimit -Sn 1024 && ulimit -Hn 2048 && exec sh "$0" sglang', START]
    env = {"PATH": f"{tmp_path}:{os.defpath}", "KEYS_FOLDER": str(tmp_path / "keys")}
    assert subprocess.check_output(command, env=env, text=True) == "2048\n"
