"""Loading a model by its hub id: from a mirror, while the branch moves, through faults, and offline."""

import json
import os
import subprocess
import time

import pytest
from huggingface_hub import constants, snapshot_download
from structlog.testing import capture_logs

from gateway_service.codec.files import read_model
from gateway_service.errors import StartupError
from gateway_service.local_engine.engine import Engine
from tests.engines.test_local_engine import tiny
from tests.hub.mock_hub import MODEL, MockHub
from tools.support.models import model_folder
from tools.support.processes import COMMAND

TEMPLATE, TOOL_TEMPLATE = "chat_template.jinja", "additional_chat_templates/tool_use.jinja"


def files(version):
    """Were the template's file taken for absent, the stale one in the settings would do in its place."""
    return {
        "tokenizer.json": b"tokenizer %d" % version,
        "tokenizer_config.json": b'{"chat_template": "stale"}',
        "generation_config.json": b'{"eos_token_id": %d}' % version,
        TEMPLATE: b"template %d" % version,
        TOOL_TEMPLATE: b"tools %d" % version,
    }


def assert_loads(version):
    model = read_model(MODEL)
    texts = [f"{part} {version}" for part in ("tokenizer", "template", "tools")]
    assert [model.tokenizer, model.template, model.tool_template] == texts
    assert model.eos_ids == [version]


def spoil(hub, spoiled, fault, methods=("HEAD", "GET")):
    hub.fault = lambda method, name: fault if name == spoiled and method in methods else None


@pytest.fixture
def hub(tmp_path, monkeypatch):
    with MockHub() as hub:
        # The client reads its variables once, on import.
        settings = {
            "ENDPOINT": hub.url,
            "HUGGINGFACE_CO_URL_TEMPLATE": hub.url + "/{repo_id}/resolve/{revision}/{filename}",
            "HF_HUB_CACHE": str(tmp_path / "cache"),
            "HF_HUB_OFFLINE": False,
            "HF_HUB_DISABLE_IMPLICIT_TOKEN": True,
            "HF_HUB_ETAG_TIMEOUT": 2,
        }
        for name, value in settings.items():
            monkeypatch.setattr(constants, name, value)
        # It would wait 23 seconds between its retries.
        monkeypatch.setattr(time, "sleep", lambda _: None)
        hub.push(files(1))
        yield hub


@pytest.fixture
def go_offline(monkeypatch):
    return lambda: monkeypatch.setattr(constants, "HF_HUB_OFFLINE", True)


@pytest.mark.parametrize("is_mirror", [True, False])
def test_a_model_loads_with_no_listing_and_then_offline(hub, go_offline, is_mirror):
    hub.is_mirror = is_mirror
    assert_loads(1)
    hub.push(files(2))
    assert_loads(2)
    go_offline()
    assert_loads(2)


@pytest.mark.parametrize("requests", range(1, 8))
def test_all_files_are_of_one_revision_though_the_branch_moves(hub, requests):
    seen = []

    def move(*request):
        if len(seen) == requests:
            hub.push(files(2))
        seen.append(request)

    hub.fault = move
    assert_loads(1)
    assert len(hub.commits) == 2


def test_a_commit_that_a_mirror_drops_midway_has_no_absent_files(hub):
    hub.fault = lambda _, name: hub.commits.clear() if name == TEMPLATE else None
    with pytest.raises(StartupError, match=f"{TEMPLATE}.*404"):
        read_model(MODEL)


@pytest.mark.parametrize("name", ["tokenizer.json", "generation_config.json", TEMPLATE, TOOL_TEMPLATE])
@pytest.mark.parametrize("status", [401, 403, 429, 500, 503])
def test_a_refused_file_is_not_absent(hub, name, status):
    spoil(hub, name, status)
    with pytest.raises(StartupError, match=rf"^.*{name}.* {status} .*Come back later.*$"):
        read_model(MODEL)
    hub.fault = lambda *_: None
    assert_loads(1)


@pytest.mark.parametrize(
    ("method", "fault", "cause"),
    [
        ("HEAD", (404, "RepoNotFound"), "404"),
        ("HEAD", (404, "RevisionNotFound"), "404"),
        ("HEAD", "cut", "disconnected"),
        ("GET", 404, "404"),
        ("GET", "cut", "disconnected"),
        ("GET", "short", "complete message body"),
    ],
)
def test_a_file_that_fails_in_another_way_is_not_absent(hub, method, fault, cause):
    spoil(hub, TEMPLATE, fault, [method])
    with pytest.raises(StartupError, match=f"{TEMPLATE}.*{cause}"):
        read_model(MODEL)


def test_a_file_that_times_out_is_asked_for_again(hub):
    faults = ["silence"]
    hub.fault = lambda _, name: faults.pop() if name == TEMPLATE and faults else None
    assert_loads(1)
    assert not faults


def test_a_silent_hub_is_named(hub):
    hub.fault = lambda *_: "silence"
    with pytest.raises(StartupError, match="Timeout"):
        read_model(MODEL)


@pytest.mark.parametrize("fault", [401, 503, "cut"])
def test_a_cached_model_loads_through_an_outage_with_a_warning(hub, fault):
    assert_loads(1)
    hub.fault = lambda *_: fault
    with capture_logs() as logs:
        assert_loads(1)
    assert [(log["log_level"], log["commit"]) for log in logs] == [("warning", hub.main)]


def test_a_file_that_left_the_branch_is_not_taken_from_the_cache(hub):
    assert_loads(1)
    hub.push({})
    with pytest.raises(StartupError, match=r"tokenizer\.json.*404 Not Found"):
        read_model(MODEL)


def test_a_cold_cache_is_refused_offline(hub, go_offline):
    go_offline()
    with pytest.raises(StartupError, match="HF_HUB_OFFLINE"):
        read_model(MODEL)


def test_a_partly_filled_cache_is_refused_without_the_hub(hub, go_offline):
    spoil(hub, TEMPLATE, 503)
    with pytest.raises(StartupError):
        read_model(MODEL)
    hub.fault = lambda *_: 502
    with pytest.raises(StartupError, match=f"{TEMPLATE}.*not in the cache.*502"):
        read_model(MODEL)
    go_offline()
    with pytest.raises(StartupError, match=f"{TEMPLATE}.*not in the cache.*HF_HUB_OFFLINE"):
        read_model(MODEL)


class TestCacheOfSnapshotDownload:
    def test_it_loads_offline(self, hub, go_offline):
        hub.is_mirror = False
        snapshot_download(MODEL, allow_patterns=["*.json", "*.jinja"])
        go_offline()
        assert_loads(1)

    def test_a_listed_file_is_never_absent(self, hub, go_offline):
        hub.is_mirror = False
        snapshot_download(MODEL, allow_patterns=["*.json"])
        spoil(hub, TEMPLATE, 404)
        with pytest.raises(StartupError, match=f"{TEMPLATE}.*404"):
            read_model(MODEL)
        go_offline()
        with pytest.raises(StartupError, match=f"{TEMPLATE}.*not in the cache"):
            read_model(MODEL)


class TestEmbeddedEngine:
    @pytest.fixture
    def network(self, hub, tmp_path):
        folder = tmp_path / "model"
        network = tiny(folder)
        (folder / "model.safetensors").unlink()
        network.save_pretrained(folder, max_shard_size="10KB")
        (folder / "generation_config.json").write_text(json.dumps({"eos_token_id": 7}))
        hub.push({path.name: path.read_bytes() for path in folder.iterdir()})
        assert len(list(folder.glob("*.safetensors"))) > 1
        return network

    def test_shards_load_with_no_listing_and_then_offline(self, network, go_offline):
        assert 7 in Engine(MODEL, None).scheduler.model.eos_ids
        go_offline()
        assert 7 in Engine(MODEL, None).scheduler.model.eos_ids

    @pytest.mark.parametrize("name", ["generation_config.json", "tokenizer_config.json", "model.safetensors"])
    def test_a_refused_file_is_not_absent(self, hub, network, name):
        spoil(hub, name, 403)
        with pytest.raises(StartupError, match=f"{name}.*403"):
            Engine(MODEL, None)

    def test_a_missing_shard_is_named(self, hub, network):
        shard = min(name for name in hub.commits[hub.main] if name.endswith(".safetensors"))
        del hub.commits[hub.main][shard]
        with pytest.raises(StartupError, match=f"has no {shard}"):
            Engine(MODEL, None)


@pytest.fixture(scope="module")
def smollm2():
    return {path.name: path.read_bytes() for path in model_folder("smollm2").glob("*.json")}


def test_check_works_with_a_mirror_and_shows_its_answer(smollm2, hub, tmp_path):
    def check(model):
        variables = {"HF_ENDPOINT": hub.url, "HF_HUB_CACHE": str(tmp_path), "HF_HUB_OFFLINE": "0"}
        command = [*COMMAND, "check", "--model", model]
        return subprocess.run(command, env=os.environ | variables, capture_output=True, text=True)

    hub.push(smollm2)
    assert "The model is safe to train" in check(MODEL).stdout
    [line] = check("lab/other").stderr.splitlines()
    assert "the Hub answered 404 Not Found" in line
