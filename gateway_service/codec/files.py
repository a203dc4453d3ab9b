"""What a model's folder says about its tokens. `transformers` is not asked: it is slow to import."""

import json
from pathlib import Path
from typing import Any

import msgspec
from msgspec import Struct

from gateway_service.codec.tokens.added import with_added_tokens
from gateway_service.errors import StartupError
from gateway_service.hub import ModelFolder, open_model

CONFIGS = ["config.json", "generation_config.json", "tokenizer_config.json", "special_tokens_map.json"]
MEDIA = ["image", "video"]
LENGTH_KEYS = ["max_position_embeddings", "n_positions", "max_sequence_length", "seq_length"]


class ModelFiles(Struct, frozen=True, kw_only=True):
    tokenizer: str
    """The text of `tokenizer.json`, with any tokens that `tokenizer_config.json` adds."""
    template: str
    tool_template: str | None
    """Some models have a second template, for conversations with tools."""
    named_tokens: dict[str, str]
    """`bos_token` and its kin."""
    eos_ids: list[int]
    vocab_size: int | None
    context_length: int | None
    response_template: dict[str, Any] | None
    placeholder_ids: tuple[int, ...] = ()
    """Of a vision model: an image's, then perhaps a video's."""


def read_model(model: str, chat_template: Path | None = None) -> ModelFiles:
    if chat_template and chat_template.suffix == ".json":
        # It would run as Jinja, and put its braces and quotes into every prompt.
        raise StartupError(f"{chat_template} is JSON. Give --chat-template a file with the Jinja text alone.")
    folder = open_model(model, "tokenizer.json")
    if (tokenizer := folder.find("tokenizer.json")) is None:
        raise StartupError(
            f"{model} has no tokenizer.json. Give a folder with one: `save_pretrained` writes it."
        )
    config, generation, settings, tokens = (_json(folder.find(name)) for name in CONFIGS)
    placeholder_ids = _placeholder_ids(config.get("thinker_config") or config)
    config |= config.get("text_config") or {}
    eos_ids = _eos_ids(generation) + _eos_ids(config)
    templates = {"default": read_text(chat_template)} if chat_template else _templates(folder, settings)
    if "default" not in templates:
        raise StartupError(
            f"{model} has no chat template. Use an instruct model, or pass --chat-template FILE."
        )
    definition, named_tokens = read_text(tokenizer), _named_tokens(tokens) | _named_tokens(settings)
    if listed := settings.get("added_tokens_decoder"):
        definition = with_added_tokens(definition, listed, named_tokens.values())
    return ModelFiles(
        tokenizer=definition,
        template=templates["default"],
        tool_template=templates.get("tool_use"),
        named_tokens=named_tokens,
        eos_ids=eos_ids,
        vocab_size=config.get("vocab_size"),
        context_length=next((config[key] for key in LENGTH_KEYS if config.get(key)), None),
        response_template=settings.get("response_template"),
        placeholder_ids=placeholder_ids,
    )


def read_text(path: Path) -> str:
    try:
        return path.read_text(encoding="utf-8-sig")
    except OSError as error:
        raise StartupError(f"Cannot read {path}: {error.strerror}.") from None
    except UnicodeDecodeError:
        raise StartupError(f"{path} is not UTF-8 text. Save it as UTF-8.") from None


def _json(path: Path | None) -> dict[str, Any]:
    try:
        # Python's own writer leaves `Infinity` in some configs, which only its own reader takes.
        return msgspec.convert(json.loads(read_text(path)), dict[str, Any]) if path else {}
    except (ValueError, msgspec.ValidationError) as error:
        raise StartupError(f"{path} is not a JSON object: {error}.") from None


def _templates(folder: ModelFolder, settings: dict[str, Any]) -> dict[str, str]:
    if default := folder.find("chat_template.jinja"):
        paths = {"default": default, "tool_use": folder.find("additional_chat_templates/tool_use.jinja")}
        return {name: read_text(path) for name, path in paths.items() if path}
    if "chat_template" not in settings:
        settings = _json(folder.find("chat_template.json"))
    inline = settings.get("chat_template") or []
    if isinstance(inline, str):
        return {"default": inline}
    return {one["name"]: one["template"] for one in inline}


def _named_tokens(settings: dict[str, Any]) -> dict[str, str]:
    texts = {name: one.get("content") if isinstance(one, dict) else one for name, one in settings.items()}
    return {name: text for name, text in texts.items() if name.endswith("_token") and isinstance(text, str)}


def _placeholder_ids(config: dict[str, Any]) -> tuple[int, ...]:
    image, video = (config.get(f"{kind}_token_id", config.get(f"{kind}_token_index")) for kind in MEDIA)
    if not (config.get("vision_config") and isinstance(image, int)):
        return ()
    return (image, video) if isinstance(video, int) else (image,)


def _eos_ids(config: dict[str, Any]) -> list[int]:
    ids = config.get("eos_token_id")
    try:
        return msgspec.convert([ids] if isinstance(ids, int) else ids or [], list[int])
    except msgspec.ValidationError:
        raise StartupError(
            f"The model's `eos_token_id` must be a token id or a list of them, not {ids!r}."
        ) from None
