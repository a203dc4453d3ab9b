"""Exported files, as `datasets` loads them and TRL's `SFTTrainer` trains on them."""

import json
import math

import numpy as np
import pytest
import torch
from click.testing import CliRunner
from datasets import Dataset, load_dataset
from transformers import AutoProcessor, AutoTokenizer, LlamaConfig, LlamaForCausalLM
from trl import SFTConfig, SFTTrainer

from client_sdk import GatewayClient, TaskResult
from client_sdk.blobs import RowImage, blob_digest
from client_sdk.export import to_arrays, to_messages
from examples.train_grpo.services import services
from gateway_service.cli.export import command
from tests.engines.tiny_vision import picture
from tests.export.conversations import READ, ZOOM, calling, chatting, saying
from tests.export.support import ask, batch_of, episode
from tests.full.trainers.models import TOLERANCE, random_model
from tests.protocols.clients import call_text, thinking
from tools.support.gateway import assistant, tool_result, user
from tools.support.models import model_folder

both_formats = pytest.mark.parametrize("suffix", ["jsonl", "parquet"])


@pytest.fixture
def exported(tmp_path):
    def exported(batch, to, suffix):
        saved, out = str(tmp_path / "batch.jsonl"), str(tmp_path / f"{to}.{suffix}")
        batch.save(saved)
        result = CliRunner().invoke(command, [saved, "--to", to, "-o", out], catch_exceptions=False)
        assert result.exit_code == 0, result.output
        kind = "json" if suffix == "jsonl" else suffix
        return load_dataset(kind, data_files=out, split="train", cache_dir=str(tmp_path / "cache"))

    return exported


@pytest.fixture
def trained(tmp_path):
    def trained(network, processor, data, **settings):
        """The trainer, after a step that has changed the weights."""
        before = network.get_input_embeddings().weight.clone()
        plain = {"use_cpu": True, "bf16": False, "report_to": "none", "save_strategy": "no"}
        config = SFTConfig(str(tmp_path), max_steps=1, max_length=None, **plain | settings)
        trainer = SFTTrainer(network, config, train_dataset=data, processing_class=processor)
        assert 0 < trainer.train().training_loss < math.inf
        assert not torch.equal(network.get_input_embeddings().weight, before)
        return trainer

    return trained


def tiny_network(tokenizer):
    sizes = {"hidden_size": 8, "intermediate_size": 8, "num_hidden_layers": 1, "num_attention_heads": 2}
    return LlamaForCausalLM(LlamaConfig(vocab_size=len(tokenizer), **sizes))


def as_text(value):
    """In which 1 is not 1.0, and the order of keys counts."""
    return json.dumps(value)


def differing_calls():
    return [
        calling(READ, {"path": "é/世界\u2028\0😀", "limit": 1}),
        calling(ZOOM, {"limit": 2.5, "path": None}),
        calling(READ, {"limit": "42", "path": "2024-01-01", "deep": {"list": [1, "a", {}], "big": 2**63}}),
        calling(READ, {}),
        chatting("42", "true"),
    ]


@both_formats
@pytest.mark.parametrize(("plain_rows", "length"), [(0, 0), (1, 2), (1, 999_000), (12, 999_000)])
def test_datasets_keeps_every_value(exported, suffix, plain_rows, length):
    """Twelve such rows fill the first block of a JSON Lines file."""
    rows = [*[chatting("x" * length)] * plain_rows, *differing_calls()]
    batch = batch_of(*(episode(index / 4, row) for index, row in enumerate(rows)))
    data, expected = exported(batch, "messages", suffix), to_messages(batch)
    if suffix == "jsonl" and length > 2:
        expected[0]["messages"][-1]["weight"] = 1
    assert as_text(list(data["messages"])) == as_text([record["messages"] for record in expected])
    assert as_text(list(map(json.loads, data["tools"]))) == as_text([row.tools for row in rows])
    assert list(data["reward"]) == [one.reward_score for one in batch.episodes]


def test_the_manuals_way_from_python_keeps_every_call():
    rows = to_messages([episode(1.0, *differing_calls())])
    rows = [row | {"tools": json.dumps(row["tools"])} for row in rows]
    assert as_text(list(Dataset.from_list(rows, on_mixed_types="use_json"))) == as_text(rows)


@both_formats
def test_datasets_changes_the_last_digits_of_a_decimal_as_the_command_warns(exported, suffix):
    [record] = exported(batch_of(episode(1.0, calling(ZOOM, {"limit": 0.7}))), "messages", suffix)
    assert record["messages"][1]["tool_calls"][0]["function"]["arguments"] == {"limit": 0.7000000000000001}


async def tool_batch(gateway):
    episodes = []
    for schema, arguments in [(READ, {"path": "a.txt", "limit": 3}), (ZOOM, {"limit": 2.5})]:
        session = await gateway.session()
        gateway.say(thinking("I should look.") + call_text(schema["function"]["name"], **arguments))
        gateway.say(thinking("Now I know.") + "It is 42.")
        messages = [user("Look."), await session.chat([user("Look.")], tools=[schema])]
        await session.chat([*messages, tool_result(messages[1]["tool_calls"][0], "42")], tools=[schema])
        episodes.append(episode(1.0, *await session.rows()))
    return batch_of(*episodes)


@both_formats
async def test_sft_on_messages_sees_the_text_that_was_recorded(gateway, exported, trained, suffix):
    batch, tokenizer = await tool_batch(gateway), AutoTokenizer.from_pretrained(model_folder("qwen3"))
    data = exported(batch, "messages", suffix)
    trainer = trained(tiny_network(tokenizer), tokenizer, data, assistant_only_loss=True)
    for seen, one in zip(trainer.train_dataset, batch.episodes, strict=True):
        text, row = tokenizer.decode(seen["input_ids"]), one.main
        assert text == gateway.decode(row.prompt_ids + row.response_ids) + "\n"
        assert json.dumps(row.tools[0]) in text
        learned = tokenizer.decode([label for label in seen["labels"] if label != -100])
        assert ("<tool_call>\n{" in learned, "<tool_response>" in learned) == (True, False)


@both_formats
async def test_sft_on_arrays_trains_just_the_sampled_tokens(gateway, exported, trained, suffix):
    batch, tokenizer = await tool_batch(gateway), AutoTokenizer.from_pretrained(model_folder("qwen3"))
    trainer = trained(tiny_network(tokenizer), tokenizer, exported(batch, "arrays", suffix))
    given, arrays = trainer.data_collator(list(trainer.train_dataset)), to_arrays(batch, pad_token_id=0)
    assert given["labels"].tolist() == np.where(arrays["loss_mask"], arrays["input_ids"], -100).tolist()


@pytest.mark.parametrize("template", ["qwen2_5", "qwen3", "qwen3_6", "llama3_1", "gptoss", "glm4moe"])
def test_other_templates_write_the_calls_and_the_reasoning(template):
    row = calling(READ, {"path": "a.txt"})
    row.messages[-1]["reasoning_content"] = "Now I know."
    [record] = to_messages([episode(1.0, row)])
    tokenizer = AutoTokenizer.from_pretrained(model_folder(template))
    text = tokenizer.apply_chat_template(record["messages"], tools=record["tools"], tokenize=False)
    assert ("a.txt" in text, '\\"' in text, "limit" in text) == (True, False, True)
    assert ("Now I know." in text) == (template not in ("qwen2_5", "llama3_1"))


@both_formats
def test_sft_on_a_vision_model_gets_each_image(vision_model, exported, trained, suffix, tmp_path):
    from transformers import AutoModelForImageTextToText

    files = picture(0, 96, 64), picture(1, 64, 128)
    first, second = ([{"type": "image", "digest": blob_digest(file)}] for file in files)
    row = saying(user(first), assistant("A"), {"role": "tool", "content": second}, assistant("B"))
    row.images = [RowImage(blob_digest(file), "image/png", at, at + 1, file) for at, file in enumerate(files)]
    data = exported(batch_of(episode(1.0, chatting("42")), episode(1.0, row)), "messages", suffix)
    network = AutoModelForImageTextToText.from_pretrained(vision_model)
    trainer = trained(network, AutoProcessor.from_pretrained(vision_model), data)
    assert data[0]["messages"][0] == user("42")
    assert trainer.data_collator(list(data))["image_grid_thw"].tolist() == [[1, 4, 6], [1, 8, 4]]


async def at_several_temperatures(*, session):
    messages = [user("Go.")]
    for temperature in (0.5, 0, 1.5):
        messages += [await ask(session, messages, temperature=temperature, max_tokens=5), user("More.")]
    await ask(session, [*messages[:2], user("Else.")], temperature=0.7, max_tokens=5)
    return TaskResult(reward=1.0)


@torch.no_grad()
def largest_gap(record, temperatures):
    ids, trained = torch.tensor(record["input_ids"]), torch.tensor(record["loss_mask"][1:]).bool()
    logits = random_model(seed=0)(ids[None]).logits[0, :-1] / torch.tensor(temperatures)[1:, None]
    logprobs = logits.log_softmax(-1).gather(1, ids[1:, None])[:, 0]
    return (logprobs - torch.tensor(record["logprobs"][1:]))[trained].abs().max().item()


async def test_a_forward_pass_at_the_exported_temperatures_gives_the_logprobs(model, exported):
    with services(model, threads=1) as (url, _):
        async with GatewayClient(url) as client:
            batch = await client.run_batch([{}], at_several_temperatures, n=2, sampling={"temperature": None})
    records = [record for suffix in ("jsonl", "parquet") for record in exported(batch, "arrays", suffix)]
    assert {round(value, 3) for record in records for value in record["temperatures"]} == {0.5, 0.7, 1, 1.5}
    gap = max(largest_gap(record, record["temperatures"]) for record in records)
    at_one = min(largest_gap(record, [1.0] * len(record["input_ids"])) for record in records)
    print(f"{len(records)} rows: {gap:.1e} at their temperatures, {at_one:.1e} at 1")
    assert gap < TOLERANCE
    assert at_one > 10 * TOLERANCE
