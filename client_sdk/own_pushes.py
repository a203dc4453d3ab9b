"""The labels that this process has given to workers. One that dies at once has shown its to no gateway."""

import time

_last: dict[str, tuple[float, str]] = {}


def note(url: str, label: str) -> None:
    _last[url] = (time.monotonic(), label)


def since(moment: float) -> dict[str, str]:
    """Each worker's last, by its URL."""
    return {url: label for url, (at, label) in _last.copy().items() if at >= moment}
