"""The labels under which engines report their weights."""

import re

FIRST_LABEL = "default"
"""What SGLang and vLLM report until weights with a label are pushed."""

_NUMBER = re.compile(r"([0-9]{1,64})")


def steps_ahead(label: str, other: str) -> int | None:
    """Of two labels that differ in just one number, such as `step-9` and `step-10`. None for any others."""
    parts, other_parts = _NUMBER.split(label), _NUMBER.split(other)
    if len(parts) != len(other_parts) or parts[::2] != other_parts[::2]:
        return None
    gaps = [
        int(own) - int(its) for own, its in zip(parts[1::2], other_parts[1::2], strict=True) if own != its
    ]
    return gaps[0] if len(gaps) == 1 else None


def counts_lower(label: str, other: str) -> bool:
    return (steps_ahead(label, other) or 0) < 0
