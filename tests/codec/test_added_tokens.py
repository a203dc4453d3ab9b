"""Tokens that only tokenizer_config.json lists, against `transformers`."""

import json

import pytest
from tokenizers import Tokenizer, decoders, models, pre_tokenizers
from transformers import PreTrainedTokenizerFast

from gateway_service.codec import Codec
from gateway_service.errors import StartupError

END = {"content": "<end>", "special": True}


def load(folder, listed):
    folder.mkdir(exist_ok=True)
    alphabet = sorted(pre_tokenizers.ByteLevel.alphabet())
    plain = Tokenizer(models.BPE({piece: index for index, piece in enumerate([*alphabet, "<old>"])}, []))
    plain.pre_tokenizer = pre_tokenizers.ByteLevel(add_prefix_space=False)
    plain.decoder = decoders.ByteLevel()
    plain.add_special_tokens(["<end>"])
    plain.save(str(folder / "tokenizer.json"))
    settings = {
        "chat_template": "{% for m in messages %}{{ m.role }}: {{ m.content }}<end>{% endfor %}assistant: ",
        "eos_token": "<end>",
        "added_tokens_decoder": listed,
    }
    (folder / "tokenizer_config.json").write_text(json.dumps(settings))
    return Codec.load(str(folder))


@pytest.mark.parametrize(
    "listed",
    [
        {257: END, 258: {"content": "<think>"}, 259: {"content": "<tool>", "special": True}},
        {1000: {"content": "<think>", "lstrip": True}, 300: {"content": "<tool>"}},
        {256: {"content": "<old>"}, 258: {"content": "<think>"}},
        {257: END | {"rstrip": True}},
    ],
    ids=["in order", "with gaps", "in the vocabulary", "with other flags"],
)
def test_listed_tokens_get_the_ids_that_transformers_gives_them(tmp_path, listed):
    codec, theirs = load(tmp_path, listed), PreTrainedTokenizerFast.from_pretrained(tmp_path)
    text = "a <think> b<tool><old> <end> c"
    ids = theirs.encode(text, add_special_tokens=False)
    assert ids != Tokenizer.from_file(str(tmp_path / "tokenizer.json")).encode(text).ids
    assert codec.encode(text) == codec.tokenizer.encode_slowly(text) == ids
    assert codec.decode(ids) == theirs.decode(ids)


def test_only_a_token_that_was_lacking_changes_the_fingerprint(tmp_path):
    plain = load(tmp_path, {}).fingerprint
    assert load(tmp_path / "same", {257: END}).fingerprint == plain
    assert load(tmp_path / "plain", {257: END | {"special": False}}).fingerprint == plain
    assert load(tmp_path / "more", {258: {"content": "<think>"}}).fingerprint != plain


def test_a_malformed_list_is_named(tmp_path):
    with pytest.raises(StartupError, match="added_tokens_decoder"):
        load(tmp_path, {"first": END})
