"""A batch that the release saved loads whole."""

import json

from client_sdk import Batch
from tests.released.comparing import as_json, less_additions
from tests.released.files import BATCH


def lines_of(path):
    return [json.loads(line) for line in path.read_bytes().splitlines()]


def test_every_field_is_loaded():
    batch, lines = Batch.load(BATCH), lines_of(BATCH)
    assert [episode.status for episode in batch.episodes] == ["ok", "ok", "failed", "timeout"]
    pieces, special_ids = {}, set()
    for episode, line in zip(batch.episodes, lines, strict=True):
        del line["format_version"]
        vocabulary = line.pop("vocabulary")
        pieces |= vocabulary["pieces"]
        special_ids.update(vocabulary["special_ids"])
        assert less_additions(as_json(episode), line) == line
    assert as_json(batch.vocabulary.pieces) == pieces
    assert batch.vocabulary.special_ids == sorted(special_ids)


def test_saving_it_again_gives_the_same_lines(tmp_path):
    Batch.load(BATCH).save(tmp_path / "again.jsonl")
    assert less_additions(lines_of(tmp_path / "again.jsonl"), lines_of(BATCH)) == lines_of(BATCH)
