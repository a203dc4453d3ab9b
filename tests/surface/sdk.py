"""What the SDK hands out: the exports' keys, a command's variables, and its log."""

import logging
import sys
from logging.handlers import BufferingHandler
from pathlib import Path
from tempfile import TemporaryDirectory
from types import SimpleNamespace
from unittest.mock import patch

import msgspec
import pytest

from client_sdk import Batch, CommandRunner, Session, export
from tests.export.pictured import pictured, tiny_processor
from tests.export.rich_rows import with_experts, with_masks, with_teacher
from tests.export.support import batch_of, episode, mixed_batch


async def facts():
    with TemporaryDirectory() as folder:
        return [*_exports(), *_exports_beyond_text(), *await _variables(Path(folder)), *_logger(Path(folder))]


def _exports():
    batch = mixed_batch()
    outputs = {
        "Batch.summary": batch.summary(),
        "to_arrays": export.to_arrays(batch, pad_token_id=0),
        "to_messages": export.to_messages(batch)[0],
        "to_skyrl": export.to_skyrl(batch),
        "to_slime": export.to_slime(batch),
        "to_trl": export.to_trl(batch),
        "to_trl_rollout": _given_to_trl(batch.episodes[0]),
        "to_verl": _given_to_verl(batch),
        "to_verl_queue": msgspec.structs.asdict(export.to_verl_queue(batch, global_steps=1)),
    }
    return _facts_of(outputs)


def _exports_beyond_text():
    batch = batch_of(episode(1.0, with_teacher(with_masks(with_experts(pictured())))))
    processor = tiny_processor()
    processor.get_rope_index = lambda input_ids, **_: (input_ids.expand(3, 1, -1), None)
    no_masks = {"processor": processor, "omit": ["sampling_mask"]}
    outputs = {
        "to_arrays": export.to_arrays(batch, pad_token_id=0, processor=processor),
        "to_skyrl": export.to_skyrl(batch, processor=processor, omit=["sampling_mask", "teacher_logprobs"]),
        "to_slime": export.to_slime(batch, processor=processor),
        "to_verl": _given_to_verl(batch, **no_masks),
        "to_verl_queue": msgspec.structs.asdict(export.to_verl_queue(batch, global_steps=1, **no_masks)),
    }
    return _facts_of(outputs)


def _facts_of(outputs):
    return [f"export {name} gives {key}" for name, output in outputs.items() for key in _keys(output)]


def _given_to_trl(episode):
    """TRL's own class would add the fields that the export leaves unset."""
    with patch("trl.trainer.async_grpo_trainer.Rollout", dict):
        return export.to_trl_rollout(episode)


def _given_to_verl(batch, **options):
    """verl needs an environment of its own; tests/full/trainers gives these to its real `DataProto`."""

    def from_dict(tensors, non_tensors, meta_info):
        return {"batch": tensors, "non_tensor_batch": non_tensors, "meta_info": meta_info}

    with pytest.MonkeyPatch.context() as modules:
        modules.setitem(sys.modules, "verl", SimpleNamespace(DataProto=SimpleNamespace(from_dict=from_dict)))
        return export.to_verl(batch, pad_token_id=0, **options)


def _keys(value, path=""):
    if isinstance(value, dict):
        for key, item in value.items():
            yield f"{path}[{key}]"
            yield from _keys(item, f"{path}[{key}]")
    elif isinstance(value, list):
        for item in value:
            yield from _keys(item, f"{path}[]")


async def _variables(folder):
    def listing_in(name):
        return ["sh", "-c", """env > "$0"; echo {} > "${ROLLOUT_RESULT_FILE:-/dev/null}" """, name]

    session = Session("the-id", "the-base-url", "the-anthropic-base-url", "the-key")
    for agent, grader in [("agent", None), ("graded-agent", listing_in("grader"))]:
        runner = CommandRunner(listing_in(agent), grader=grader, cwd=folder, inherit_env=False)
        await runner(session=session, raw_prompt="Hi.", sample_index=0, repeat_index=0)
    found = []
    for program in ("agent", "graded-agent", "grader"):
        for line in (folder / program).read_text().splitlines():
            if line.startswith(("ROLLOUT_", "OPENAI_", "ANTHROPIC_")):
                name, _, value = line.partition("=")
                found.append(f"variable of the {program}: {line if value.startswith('the-') else name}")
    return found


def _logger(folder):
    torn = folder / "torn.jsonl"
    torn.write_text('{"format_version":')
    logger, handler = logging.getLogger("client_sdk"), BufferingHandler(capacity=100)
    logger.addHandler(handler)
    try:
        Batch.load(torn)
    finally:
        logger.removeHandler(handler)
    return [f"logger client_sdk gets a {record.levelname} of a torn file" for record in handler.buffer]
