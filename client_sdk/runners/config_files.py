"""Settings as the text of a JSON, YAML or TOML file."""

import json
import re
from collections.abc import Mapping
from typing import Any

# JSON allows these bare in a string, where YAML or TOML refuse them or take them for the end of a line.
UNSAFE = re.compile("[\x7f-\x9f\u2028\u2029\ufeff\ufffe\uffff]")


def config_text(name: str, settings: Any) -> str:
    """TOML if the file's name says so, and else JSON that is YAML too."""
    if name.endswith(".toml"):
        return "".join(f"{line}\n" for line in _assignments(settings))
    return _json(settings)


def _json(value: Any) -> str:
    return UNSAFE.sub(lambda found: f"\\u{ord(found[0]):04x}", json.dumps(value, ensure_ascii=False))


def _assignments(table: Mapping[str, Any]) -> list[str]:
    return [f"{_json(key)} = {_toml(value)}" for key, value in table.items()]


def _toml(value: Any) -> str:
    if isinstance(value, Mapping):
        return f"{{{', '.join(_assignments(value))}}}"
    if isinstance(value, list):
        return f"[{', '.join(map(_toml, value))}]"
    return _json(value)
