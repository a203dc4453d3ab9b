"""Comparisons that let later releases add fields, and make the one correction that is named here."""

from msgspec import Struct, structs

CORRECTED_IN_NEW_CONVERSATION = ("message_index", "before", "after")
"""In these fields of its fork, the release compared it with an unrelated conversation."""


def as_json(value):
    """With every field of a record, also those that its encoder would leave out."""
    if isinstance(value, Struct):
        value = structs.asdict(value)
    if isinstance(value, dict):
        return {str(key): as_json(item) for key, item in value.items()}
    if isinstance(value, list | tuple):
        return [as_json(item) for item in value]
    return value


def less_additions(new, old):
    """`new` without the keys that `old` lacks, at any depth."""
    if isinstance(new, dict) and isinstance(old, dict):
        if new.get("change") == "new":
            new = new | {key: old[key] for key in CORRECTED_IN_NEW_CONVERSATION}
        return {key: less_additions(item, old[key]) for key, item in new.items() if key in old}
    if isinstance(new, list) and isinstance(old, list) and len(new) == len(old):
        return list(map(less_additions, new, old))
    return new
