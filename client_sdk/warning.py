"""Warnings that every episode of a call could give."""

from logging import Logger

from client_sdk.formats.values import printable


class WarnOnce:
    """Logs each template the first time, whatever its values."""

    def __init__(self, logger: Logger) -> None:
        self._logger = logger
        self._warned: set[str] = set()

    def __call__(self, template: str, *values: object) -> None:
        if template not in self._warned:
            self._warned.add(template)
            self._logger.warning("%s This is said only once.", printable(template % values))
