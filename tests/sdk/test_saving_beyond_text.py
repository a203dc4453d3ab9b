import json
import random
from base64 import b64encode

import pytest
from msgspec import structs

from client_sdk import Batch, FormatError
from client_sdk.commands.journal import open_journal, saved_episodes
from client_sdk.records import Vocabulary
from tests.export.rich_rows import seeing, with_experts, with_masks, with_stray, with_teacher
from tests.export.support import batch_of, episode, row
from tests.released.tree import released_python

SHARED, OWN, OTHER = (random.Random(seed).randbytes(600) for seed in range(3))
KINDS = {
    "images": seeing(),
    "experts": with_experts(row()),
    "wide experts": with_experts(row(), "<u2"),
    "masks": with_masks(row(mask=[1, 0, 1])),
    "teacher": with_teacher(row()),
    "stray": with_stray(row()),
}


@pytest.fixture
def path(tmp_path):
    return tmp_path / "batch.jsonl"


def full_batch():
    rich = with_teacher(with_masks(with_experts(seeing(SHARED, OWN))))
    return batch_of(
        episode(1.0, rich, seeing(SHARED, SHARED, kind="branch")),
        episode(0.0),
        episode(0.5, seeing(OTHER, SHARED)),
    )


def copies_in(path):
    return [path.read_bytes().count(b64encode(image)) for image in (SHARED, OWN, OTHER)]


@pytest.mark.parametrize("kind", KINDS)
def test_each_kind_comes_back_and_only_its_line_has_version_2(path, kind):
    batch = batch_of(episode(1.0, KINDS[kind]), episode(0.0))
    batch.save(path)
    assert Batch.load(path) == batch
    assert [json.loads(line)["format_version"] for line in path.read_bytes().splitlines()] == [2, 1]


async def test_the_release_refuses_each_kind(tmp_path):
    for number, rich in enumerate(KINDS.values()):
        batch_of(episode(0.0), episode(1.0, rich)).save(tmp_path / f"{number}.jsonl")
    script = (
        "import sys, client_sdk\nfor path in sys.argv[1:]:\n"
        "  try: client_sdk.Batch.load(path)\n  except client_sdk.FormatError as error: print(error)"
    )
    output = await released_python("-c", script, *tmp_path.iterdir())
    assert output.count("has format version 2. Upgrade") == len(KINDS)


def test_an_image_is_held_once_in_the_file_and_in_memory(path):
    full_batch().save(path)
    loaded = Batch.load(path)
    assert (loaded, copies_in(path)) == (full_batch(), [1, 1, 1])
    assert loaded.episodes[0].main.images[0].data is loaded.episodes[2].main.images[1].data


def test_an_image_that_was_edited_is_saved_as_it_is_now(path):
    batch = full_batch()
    images = batch.episodes[2].main.images
    images[1] = structs.replace(images[1], data=b"smaller")
    batch.save(path)
    assert Batch.load(path).episodes[2].main.images[1].data == b"smaller"


def test_rows_share_the_experts_before_their_fork(path):
    def forked(last, kind):
        plain = row(range(3000), [3, 4, last, 6], kind=kind)
        (turn,) = plain.turns
        plain.turns = [structs.replace(turn, end=1), structs.replace(turn, id=kind, start=2)]
        return with_experts(plain)

    batch = batch_of(episode(1.0, forked(5, "main"), forked(7, "branch")))
    batch.save(path)
    line = json.loads(path.read_bytes())
    assert Batch.load(path) == batch
    assert "routed_experts" in line["trajectories"][0]
    assert sum(map(len, line["blobs"].values())) < 1.4 * batch.episodes[0].main.routed_experts.nbytes


def test_heads_and_joined_files_load_and_a_lost_image_is_named(path):
    full_batch().save(path)
    lines = path.read_bytes().splitlines(keepends=True)
    path.write_bytes(b"".join(lines[:1] + lines))
    assert Batch.load(path).episodes == full_batch().episodes[:1] + full_batch().episodes
    path.write_bytes(lines[2])
    with pytest.raises(FormatError, match=r"Line 1 .* first line that uses it"):
        Batch.load(path)


def test_a_cut_in_a_blob_loses_only_that_line(path, caplog):
    full_batch().save(path)
    path.write_bytes(path.read_bytes()[:-100])
    assert Batch.load(path).episodes == full_batch().episodes[:2]
    assert "Line 3" in caplog.text


@pytest.mark.parametrize(
    ("old", "new", "message"),
    [
        (b64encode(OWN), b64encode(OWN)[:-4], "is damaged: its bytes have another SHA-256"),
        (b64encode(OWN), b"*", "base64"),
        (b'"layers":3', b'"layers":4', "routed_experts differ in length"),
        (b'"dtype":"u1"', b'"dtype":"O"', "dtype"),
        (b'"start":6,"end":9', b'"start":6,"end":11', "image at 6:11"),
        (b'"start":6,"end":9', b'"start":2,"end":9', "image at 2:9"),
        (b"[[3,103],", b"[3,", "sampling_mask is damaged"),
        (b'"teacher_logprobs":[-0.09375', b'"teacher_logprobs":[null', "teacher_logprobs is damaged"),
    ],
    ids=range(8),
)
def test_damage_is_named(path, old, new, message):
    full_batch().save(path)
    path.write_bytes(path.read_bytes().replace(old, new))
    with pytest.raises(FormatError, match=f"Line 1 .*{message}"):
        Batch.load(path)


def test_a_run_keeps_an_image_whose_first_holder_is_run_again(path):
    first, second, third = full_batch().episodes
    failed = structs.replace(third, status="failed", reward_score=None, advantage=None)
    with open_journal(path, [{}]) as journal:
        journal.append(failed, Vocabulary())
        journal.append(first, Vocabulary())
        killed = path.read_bytes()
    path.write_bytes(b"\xef\xbb\xbf" + killed + killed[:200])
    with open_journal(path, [{}]) as journal:
        assert [job.repeat_index for job in journal.remaining_jobs(3)] == [1, 2]
        journal.append(third, Vocabulary())
        journal.append(second, Vocabulary())
        assert copies_in(path) == [1, 1, 1]
    assert Batch.load(path).episodes == list(saved_episodes(path)) == full_batch().episodes
    assert copies_in(path) == [1, 1, 1]
