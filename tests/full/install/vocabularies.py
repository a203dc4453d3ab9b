"""Small model folders with the kinds of tokenizer that are not at hand as real ones."""

import json
import re
from pathlib import Path

from tokenizers import AddedToken, Regex, Tokenizer, decoders, models, normalizers, pre_tokenizers, trainers

from tools.support.models import model_folder

CORPUS = (Path(__file__).parents[3] / "LICENSE").read_text()
SPACE = "\u2581"
BYTES = [f"<0x{byte:02X}>" for byte in range(256)]
TEMPLATE = (
    "{% for m in messages %}<turn>{{ m.role }}\n{{ m.content }} <end>\n{% endfor %}"
    "{{ '<turn>assistant\n' * add_generation_prompt }}"
)
LLAMA3_SPLIT = (
    r"(?i:'s|'t|'re|'ve|'m|'ll|'d)|[^\r\n\p{L}\p{N}]?\p{L}+|\p{N}{1,3}| ?[^\s\p{L}\p{N}]+[\r\n]*"
    r"|\s*[\r\n]+|\s+(?!\S)|\s+"
)


def write_all(root):
    """The folders, by name."""
    llama2 = normalizers.Sequence([normalizers.Prepend(SPACE), normalizers.Replace(" ", SPACE)])
    tokenizers = {
        "first space": _sentencepiece(_bpe(), pre_tokenizers.Metaspace(prepend_scheme="first", split=False)),
        "every space": _sentencepiece(_bpe(), pre_tokenizers.Metaspace(prepend_scheme="always")),
        "llama2": _sentencepiece(_bpe(), normalizer=llama2),
        "gemma": _sentencepiece(
            _bpe(), pre_tokenizers.Split(" ", "merged_with_previous"), normalizers.Replace(" ", SPACE)
        ),
        "unigram": _sentencepiece(_unigram(), pre_tokenizers.Metaspace(prepend_scheme="first")),
        "llama3": _llama3(),
        "truncating": _truncating(),
    }
    folders = {name: _write(root / name, tokenizer) for name, tokenizer in tokenizers.items()}
    return folders | {name: model_folder(name) for name in ("smollm2", "qwen3")}


def _write(folder, tokenizer):
    tokenizer.add_special_tokens([AddedToken("<end>", rstrip=True), AddedToken("<mask>", lstrip=True)])
    tokenizer.add_tokens([AddedToken("<turn>", normalized=False), AddedToken("<think>", normalized=False)])
    tokenizer.add_tokens([AddedToken("word", single_word=True), "two words"])
    tokenizer.add_tokens([AddedToken("<late>", normalized=False)])
    folder.mkdir()
    tokenizer.save(str(folder / "tokenizer.json"))
    (folder / "chat_template.jinja").write_text(TEMPLATE)
    (folder / "config.json").write_text(json.dumps({"vocab_size": tokenizer.token_to_id("<late>")}))
    return folder


def _bpe():
    learner = Tokenizer(models.BPE())
    learner.pre_tokenizer = pre_tokenizers.Metaspace()
    trainer = trainers.BpeTrainer(vocab_size=900, special_tokens=["<unk>", *BYTES], show_progress=False)
    learner.train_from_iterator(CORPUS.split(), trainer)
    learned = json.loads(learner.to_str())["model"]
    merges = list(map(tuple, learned["merges"]))
    return models.BPE(learned["vocab"], merges, unk_token="<unk>", fuse_unk=True, byte_fallback=True)


def _unigram():
    words = {SPACE + word for word in re.findall(r"\w+", CORPUS)}
    pieces = ["<unk>", *BYTES, SPACE, *sorted(words | set("".join(CORPUS.split())))]
    scores = [(piece, -5 - index / 100) for index, piece in enumerate(pieces)]
    return models.Unigram(scores, unk_id=0, byte_fallback=True)


def _sentencepiece(model, pre_tokenizer=None, normalizer=None):
    tokenizer = Tokenizer(model)
    tokenizer.pre_tokenizer, tokenizer.normalizer = pre_tokenizer, normalizer
    tokenizer.decoder = decoders.Sequence(
        [decoders.Replace(SPACE, " "), decoders.ByteFallback(), decoders.Fuse(), decoders.Strip(" ", 1)]
    )
    return tokenizer


def _smollm2():
    return Tokenizer.from_file(str(model_folder("smollm2") / "tokenizer.json"))


def _llama3():
    tokenizer = _smollm2()
    tokenizer.model.ignore_merges = True
    tokenizer.pre_tokenizer = pre_tokenizers.Sequence(
        [
            pre_tokenizers.Split(Regex(LLAMA3_SPLIT), "isolated"),
            pre_tokenizers.ByteLevel(add_prefix_space=False, use_regex=False),
        ]
    )
    return tokenizer


def _truncating():
    tokenizer = _smollm2()
    tokenizer.enable_truncation(8, stride=2)
    tokenizer.enable_padding(length=16)
    return tokenizer
