"""The last push that this process began to each worker, which a worker's label does not always show.

A keeper must not undo such a push, and a buffer takes its label for the trainer's.
"""

import time
from collections.abc import Iterable

_last: dict[str, tuple[float, str]] = {}


def note(urls: Iterable[str], label: str) -> None:
    _last.update(dict.fromkeys(urls, (time.monotonic(), label)))


def since(moment: float) -> dict[str, str]:
    """The labels, by the workers' URLs."""
    return {url: label for url, (at, label) in _last.copy().items() if at > moment}
