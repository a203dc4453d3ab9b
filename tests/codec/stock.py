"""A codec for each stock template. They share one tokenizer, since loading 108 would take a minute."""

from functools import cache

from tokenizers import AddedToken
from tokenizers import Tokenizer as Reference

from gateway_service.codec import Codec
from gateway_service.codec.files import ModelFiles
from gateway_service.codec.tokens.tokenizer import Tokenizer
from tools.support.models import FAMILIES, PLAIN, SPECIAL, STOCK, TEMPLATES, model_folder

# These write no calls, and the shared tokenizer has every family's opener, so it cannot tell theirs.
TOLD = {"lfm2": "pythonic", "lfm2_v3": "pythonic"}


@cache
def source(name):
    return (TEMPLATES / f"{name}.jinja").read_text()


def named_tokens(name):
    bos, *ends = next(tokens for start, tokens in FAMILIES.items() if name.startswith(start)).split()
    return {"bos_token": bos, "eos_token": ends[0]}, ends


@cache
def reference():
    """SmolLM2's tokenizer, with the control tokens of all the families."""
    tokenizer = Reference.from_file(str(model_folder("smollm2") / "tokenizer.json"))
    sources = "".join(map(source, STOCK))
    special = {*SPECIAL.findall(sources), *" ".join(FAMILIES.values()).split(), "<|constrain|>"}
    tokenizer.add_special_tokens(sorted(special))
    tokenizer.add_tokens(
        [AddedToken(one, normalized=False) for one in sorted(set(PLAIN.findall(sources)) - special)]
    )
    return tokenizer


@cache
def _tokenizer():
    return Tokenizer(reference().to_str())


def codec_for(template, family="", *, response_template=None, **options):
    tokens, ends = named_tokens(family)
    files = ModelFiles(
        tokenizer="",
        template=template,
        tool_template=None,
        named_tokens=tokens,
        eos_ids=[reference().token_to_id(end) for end in ends],
        vocab_size=None,
        context_length=None,
        response_template=response_template,
    )
    return Codec(files, _tokenizer(), **options)


@cache
def stock(name):
    return codec_for(source(name), name, reply_format=TOLD.get(name))


@cache
def real(name):
    """With the model's own vocabulary: `smollm2`, `qwen2_5` or `qwen3`."""
    return Codec.load(str(model_folder(name)))
