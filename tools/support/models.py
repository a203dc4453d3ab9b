"""Folders with a tokenizer and a chat template, made from what the test dependencies hold.

Only SmolLM2's and Qwen's vocabularies are at hand. Every other stock template of the `trl` wheel gets
SmolLM2's, with the control tokens that the template writes.
"""

import base64
import hashlib
import json
import re
import shutil
import tempfile
from functools import cache
from importlib.metadata import distribution
from pathlib import Path

from filelock import FileLock
from huggingface_hub import constants
from tokenizers import AddedToken, Regex, Tokenizer, decoders, models, normalizers, pre_tokenizers

from gateway_service.codec.files import CONFIGS
from gateway_service.hub import open_model

SMOLLM2 = "HuggingFaceTB/SmolLM2-135M-Instruct"
TEMPLATES = Path(distribution("trl").locate_file("trl/chat_templates"))
STOCK = sorted(path.stem for path in TEMPLATES.glob("*.jinja") if not path.stem.endswith("_training"))

QWEN_SPLIT = (
    r"(?i:'s|'t|'re|'ve|'m|'ll|'d)|[^\r\n\p{L}\p{N}]?\p{L}+|\p{N}| ?[^\s\p{L}\p{N}]+[\r\n]*"
    r"|\s*[\r\n]+|\s+(?!\S)|\s+"
)
QWEN_SPECIAL = (
    "<|endoftext|> <|im_start|> <|im_end|> <|object_ref_start|> <|object_ref_end|> <|box_start|> <|box_end|> "
    "<|quad_start|> <|quad_end|> <|vision_start|> <|vision_end|> <|vision_pad|> <|image_pad|> <|video_pad|>"
)
QWEN_PLAIN = (
    "<tool_call> </tool_call> <|fim_prefix|> <|fim_middle|> <|fim_suffix|> <|fim_pad|> <|repo_name|> "
    "<|file_sep|>"
)
QWEN3_PLAIN = f"{QWEN_PLAIN} <tool_response> </tool_response> <think> </think>"

SPECIAL = re.compile(
    r"<\|[\w/\"]+\|?>|<\w+\|>|<\uff5c[\w\u2581]+\uff5c>|\uff5cDSML\uff5c|\[/?[A-Z_]{4,}\]|\[gMASK\]|<sop>"
    r"|<(?:start|end)_of_\w+>"
)
PLAIN = re.compile(r"</?(?:think|tool_call|tool_response|arg_key|arg_value|function_calls|assistant)>")

# By the start of a template's name, first match: its BOS, then each token that ends a reply.
FAMILIES = {
    "cohere": "<BOS_TOKEN> <|END_OF_TURN_TOKEN|>",
    "deepseek": "<\uff5cbegin\u2581of\u2581sentence\uff5c> <\uff5cend\u2581of\u2581sentence\uff5c>",
    "diffusion_gemma": "<bos> <eos> <turn|> <|tool_response>",
    "gemma4": "<bos> <eos> <turn|> <|tool_response>",
    "gemma": "<bos> <eos> <end_of_turn>",
    "glm": "[gMASK] <|endoftext|> <|user|> <|observation|>",
    "gptoss": "<|startoftext|> <|return|> <|endoftext|> <|call|>",
    "idefics": "<s> <end_of_utterance>",
    "inkling": "<|startoftext|> <|content_model_end_sampling|>",
    "laguna": "\u3008|EOS|\u3009 \u3008|EOS|\u3009 </assistant>",
    "lfm": "<|startoftext|> <|im_end|>",
    "llama": "<|begin_of_text|> <|eot_id|> <|end_of_text|> <|eom_id|>",
    "llava": "<s> </s>",
    "mistral": "<s> </s>",
    "muse": "<|begin_of_text|> <|end_of_text|> <|eot|>",
    "olmo": "<|endoftext|> <|endoftext|> <|im_end|>",
    "phi3": "<s> <|endoftext|> <|end|>",
    "phi4_mini": "<|endoftext|> <|endoftext|> <|end|>",
    "smolvlm": "<|im_start|> <end_of_utterance>",
    "": "<|endoftext|> <|im_end|> <|endoftext|>",
}


@cache
def model_folder(name):
    """`smollm2`, or any name in `STOCK`. `qwen2_5` and `qwen3` have Qwen's real vocabulary."""
    if name == "smollm2":
        return _smollm2()
    recipe = hashlib.sha256(Path(__file__).read_bytes() + distribution("trl").version.encode()).hexdigest()
    root = Path(constants.HF_HOME) / "rollout-gateway-tests" / recipe[:12]
    root.mkdir(parents=True, exist_ok=True)
    with FileLock(root / f"{name}.lock"):
        if not (root / name).exists():
            draft = Path(tempfile.mkdtemp(dir=root))
            _build(name, draft)
            draft.rename(root / name)
    return root / name


@cache
def _smollm2():
    folder = open_model(SMOLLM2, "tokenizer.json")
    for name in CONFIGS:
        folder.find(name)
    return folder.path


def _build(name, folder):
    template = Path(shutil.copy(TEMPLATES / f"{name}.jinja", folder / "chat_template.jinja")).read_text()
    bos, *ends = next(tokens for start, tokens in FAMILIES.items() if name.startswith(start)).split()
    if name in ("qwen2_5", "qwen3"):
        tokenizer, bos = _qwen(), None
        special, plain = QWEN_SPECIAL.split(), (QWEN3_PLAIN if name == "qwen3" else QWEN_PLAIN).split()
    else:
        tokenizer = Tokenizer.from_file(str(_smollm2() / "tokenizer.json"))
        plain = sorted(set(PLAIN.findall(template)))
        special = sorted({bos, *ends, *SPECIAL.findall(template)} - set(plain))
    tokenizer.add_special_tokens(special)
    tokenizer.add_tokens([AddedToken(token, normalized=False) for token in plain])
    tokenizer.save(str(folder / "tokenizer.json"), pretty=False)
    files = {
        "tokenizer_config": {"tokenizer_class": "TokenizersBackend", "bos_token": bos, "eos_token": ends[0]},
        "generation_config": {"eos_token_id": [tokenizer.token_to_id(end) for end in ends]},
        "config": {"max_position_embeddings": 131072},
    }
    for stem, content in files.items():
        (folder / f"{stem}.json").write_text(json.dumps(content))


def _qwen():
    """A tiktoken file lists tokens by rank; each is the merge of any two others that spell it."""
    printable = [*range(33, 127), *range(161, 173), *range(174, 256)]
    letters = {byte: 256 + n for n, byte in enumerate(sorted(set(range(256)) - set(printable)))}
    lines = (
        distribution("dashscope").locate_file("dashscope/resources/qwen.tiktoken").read_text().splitlines()
    )
    vocab = {
        base64.b64decode(token).decode("latin-1").translate(letters): int(rank)
        for token, rank in map(str.split, lines)
    }
    merges = []
    for token in vocab:
        halves = [(token[:at], token[at:]) for at in range(1, len(token))]
        known = [(left, right) for left, right in halves if left in vocab and right in vocab]
        merges += sorted(known, key=lambda pair: (vocab[pair[0]], vocab[pair[1]]))
    tokenizer = Tokenizer(models.BPE(vocab, merges))
    tokenizer.normalizer = normalizers.NFC()
    tokenizer.pre_tokenizer = pre_tokenizers.Sequence(
        [
            pre_tokenizers.Split(Regex(QWEN_SPLIT), "isolated"),
            pre_tokenizers.ByteLevel(add_prefix_space=False, use_regex=False),
        ]
    )
    tokenizer.decoder = decoders.ByteLevel()
    return tokenizer
