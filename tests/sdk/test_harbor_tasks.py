"""Folders of Harbor tasks, which are read without Harbor."""

import json
from pathlib import Path

import pytest

from client_sdk.errors import FormatError
from client_sdk.formats.harbor_tasks import read_harbor_tasks


def write_task(folder, config=""):
    folder.mkdir(parents=True)
    (folder / "task.toml").write_text(config)
    (folder / "instruction.md").write_text("Do it.")
    return folder


def test_tasks_are_found_at_any_depth_in_the_order_of_their_paths(tmp_path):
    last = write_task(tmp_path / "set" / "b")
    cached = write_task(tmp_path / "org" / "sum" / "0f3a", '[task]\nname = "org/sum"')
    middle = write_task(tmp_path / "set" / "a")
    write_task(middle / "environment" / "a-fixture")
    write_task(tmp_path / ".trash" / "old")
    (tmp_path / "set" / "dataset.toml").write_text("")
    (tmp_path / "set" / "loop").symlink_to(tmp_path)

    found = [(Path(task["task"]), task["name"]) for task in read_harbor_tasks(tmp_path)]

    assert found == [(cached, "org/sum"), (middle, "a"), (last, "b")]


def test_a_task_is_the_same_sample_from_any_directory_and_once_saved(tmp_path, monkeypatch):
    folder = write_task(tmp_path / "a", '[metadata]\ntags = ["git"]\nmade = 2025-01-02\nscore = nan')
    (sample,) = read_harbor_tasks(tmp_path)
    monkeypatch.chdir(folder)

    assert read_harbor_tasks(Path()) == [json.loads(json.dumps(sample))]
    assert sample["metadata"]["tags"] == ["git"]


def test_a_task_of_several_steps_needs_no_instruction_of_its_own(tmp_path):
    (tmp_path / "task.toml").write_text('[[steps]]\nname = "first"')

    assert [task["task"] for task in read_harbor_tasks(tmp_path)] == [str(tmp_path)]


@pytest.mark.parametrize(
    ("files", "message"),
    [
        ({"notes.txt": b""}, "has no Harbor task"),
        ({"instruction.md": b""}, "broken has instruction.md and no task.toml"),
        ({"task.toml": b""}, "broken has task.toml and no instruction.md"),
        ({"task.toml": b"\n[agent"}, "broken/task.toml is not TOML"),
        ({"task.toml": "a = 1".encode("utf-16")}, "broken/task.toml is not UTF-8"),
        ({"task.toml": "a = 1".encode("utf-8-sig")}, "broken/task.toml starts with a byte order mark"),
    ],
)
def test_a_broken_task_is_named(tmp_path, files, message):
    (tmp_path / "broken").mkdir()
    for name, content in files.items():
        (tmp_path / "broken" / name).write_bytes(content)

    with pytest.raises(FormatError, match=message):
        read_harbor_tasks(tmp_path)
