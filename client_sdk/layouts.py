"""The rows of verl's and slime's data sets, under the names that a runner gets in those trainers."""

import re
from base64 import b64encode
from collections.abc import Iterable, Mapping
from functools import reduce
from typing import Any

SOURCES = {
    "raw_prompt": ["prompt"],
    "ground_truth": ["reward_model.ground_truth", "reward_spec.ground_truth", "label"],
    "extra_info": ["metadata"],
    "data_source": ["metadata.data_source"],
    **{name: [f"extra_info.{name}"] for name in ("index", "tools_kwargs", "interaction_kwargs")},
}
PLACEHOLDERS = {"<image>": "images", "<video>": "videos", "<audio>": "audios"}
MEDIA_TYPES = {"iVBOR": "image/png", "/9j/": "image/jpeg", "R0lGO": "image/gif", "UklGR": "image/webp"}
"""By how a file's base64 begins."""


def with_names(sample: Mapping[str, Any], required: Iterable[str]) -> Mapping[str, Any]:
    """Adds those of the `required` names that the sample lacks and has a source for."""
    found = {}
    for name in required:
        values = (reduce(_item, source.split("."), sample) for source in SOURCES.get(name, ()))
        value = next((value for value in values if value is not None), None)
        if name not in sample and value is not None and (name != "extra_info" or isinstance(value, Mapping)):
            found[name] = _prompt_with_media(sample) if name == "raw_prompt" else value
    return {**sample, **found}


def for_scorer(sample: Mapping[str, Any]) -> Mapping[str, Any]:
    """A scorer is given None for what a sample lacks, so its signature does not say what it needs.

    Beside another place for the answer, a `label` may be anything, such as "easy".
    """
    if "ground_truth" not in sample and isinstance(sample.get("reward_model"), Mapping):
        return {**sample, "ground_truth": sample["reward_model"].get("ground_truth")}
    others = {"raw_prompt", "ground_truth", "reward_model", "extra_info"}
    if {"prompt", "label"} <= sample.keys() and others.isdisjoint(sample):
        return with_names(sample, ["ground_truth", "extra_info", "data_source"])
    return sample


def prompt_text(prompt: object) -> str:
    """For an agent that takes one text: its own conversation has no place for the data set's roles."""
    if isinstance(prompt, str):
        return prompt
    if not is_messages(prompt):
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


def _item(value: Any, key: str) -> Any:
    return _mapping(value).get(key)


def is_messages(prompt: object) -> bool:
    if not isinstance(prompt, list) or not prompt:
        return False
    return all({"role", "content"} <= _mapping(message).keys() for message in prompt)


def _prompt_with_media(sample: Mapping[str, Any]) -> Any:
    """Both trainers put the items of `images` where the text says `<image>`."""
    prompt = sample["prompt"]
    messages = [{"role": "user", "content": prompt}] if isinstance(prompt, str) else prompt
    contents = [message["content"] for message in messages] if is_messages(messages) else []
    media = {}
    for mark, column in PLACEHOLDERS.items():
        items = sample.get(column) or []
        items = items if isinstance(items, list | tuple) else [items]
        marks = sum(content.count(mark) for content in contents if isinstance(content, str))
        if column in sample and marks != len(items):
            raise ValueError(
                f"The prompt has {marks} of {mark}, and {column!r} has {len(items)}. Give each item one mark."
            )
        if items:
            media[mark] = iter(items)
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
