"""The rows of verl's and slime's data sets, under the names that a runner gets in those trainers."""

import re
from base64 import b64encode
from collections.abc import Mapping
from typing import Any

TRAINER_COLUMNS = ("data_source", "reward_model", "extra_info", "label", "metadata")
PLACEHOLDERS = {"<image>": "images", "<video>": "videos", "<audio>": "audios"}
MEDIA_TYPES = {"iVBOR": "image/png", "/9j/": "image/jpeg", "R0lGO": "image/gif", "UklGR": "image/webp"}
"""By how a file's base64 begins."""


def with_trainer_names(sample: Mapping[str, Any]) -> Mapping[str, Any]:
    """Only adds keys, and only to a sample in a trainer's layout."""
    if "raw_prompt" in sample or "prompt" not in sample or not any(key in sample for key in TRAINER_COLUMNS):
        return sample
    about = _mapping(sample.get("extra_info")) or _mapping(sample.get("metadata"))
    names = {
        "raw_prompt": _prompt_with_media(sample),
        "ground_truth": _mapping(sample.get("reward_model")).get("ground_truth", sample.get("label")),
        "extra_info": about,
    }
    if about.get("data_source") is not None:
        names["data_source"] = about["data_source"]
    if "reward_model" in sample:
        names["index"] = about.get("index", 0)
        names |= {name: about.get(name, {}) for name in ("tools_kwargs", "interaction_kwargs")}
    return {**sample, **{name: value for name, value in names.items() if sample.get(name) is None}}


def prompt_text(prompt: object) -> str:
    """For an agent that takes one text: its own conversation has no place for the data set's roles."""
    if isinstance(prompt, str):
        return prompt
    if not _is_messages(prompt):
        raise ValueError(f"The prompt must be text or a list of messages, not {prompt!r:.80}")
    assert isinstance(prompt, list)
    texts = []
    for message in prompt:
        if message["role"] not in ("system", "developer", "user"):
            raise ValueError(
                f"The prompt has a message of {message['role']!r:.40}, and the agent takes one text."
            )
        content = message["content"]
        for part in content if isinstance(content, list) else [{"text": content}]:
            text = _mapping(part).get("text")
            if not isinstance(text, str):
                raise ValueError(f"The prompt has {part!r:.80}, and the agent takes only text.")
            texts.append(text)
    return "\n\n".join(texts)


def _mapping(value: object) -> Mapping[str, Any]:
    return value if isinstance(value, Mapping) else {}


def _is_messages(prompt: object) -> bool:
    if not isinstance(prompt, list) or not prompt:
        return False
    return all({"role", "content"} <= _mapping(message).keys() for message in prompt)


def _prompt_with_media(sample: Mapping[str, Any]) -> Any:
    """Both trainers put the items of `images` where the text says `<image>`."""
    prompt = sample["prompt"]
    messages = [{"role": "user", "content": prompt}] if isinstance(prompt, str) else prompt
    if not _is_messages(messages):
        return prompt
    texts = [message["content"] for message in messages if isinstance(message["content"], str)]
    media = {
        mark: iter(items)
        for mark, column in PLACEHOLDERS.items()
        if isinstance(items := sample.get(column), list)
        and 0 < len(items) == sum(text.count(mark) for text in texts)
    }
    if not media:
        return prompt

    def parts(content: Any) -> Any:
        if not isinstance(content, str) or not any(mark in content for mark in media):
            return content
        pieces = filter(None, re.split(f"({'|'.join(media)})", content))
        return [
            _media_part(piece.strip("<>"), next(media[piece]))
            if piece in media
            else {"type": "text", "text": piece}
            for piece in pieces
        ]

    return [{**message, "content": parts(message["content"])} for message in messages]


def _media_part(kind: str, item: Any) -> dict[str, Any]:
    if kind == "image" and (url := _data_url(item)):
        return {"type": "image_url", "image_url": {"url": url}}
    if isinstance(item, Mapping):
        return {"type": kind, **item}
    return {"type": kind, kind: item}


def _data_url(image: Any) -> str | None:
    """`datasets` stores an image as a struct with its `bytes`."""
    data = _mapping(image).get("bytes", image)
    if isinstance(data, bytes):
        data = b64encode(data).decode()
    if not isinstance(data, str):
        return None
    if data.startswith("data:"):
        return data
    return next(
        (f"data:{kind};base64,{data}" for start, kind in MEDIA_TYPES.items() if data.startswith(start)), None
    )
