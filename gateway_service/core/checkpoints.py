"""Work that may take long calls `checkpoint` often. Whoever runs it can then pause it there, or end it."""

from collections.abc import Callable
from contextvars import ContextVar
from typing import TypeVar

T = TypeVar("T")

_check: ContextVar[Callable[[], None] | None] = ContextVar("check", default=None)


class Halted(BaseException):
    """It is no failure of the work's, so no handler for those may catch it."""


def checkpoint() -> None:
    if check := _check.get():
        check()


def run_checked(work: Callable[[], T], check: Callable[[], None]) -> T:
    """`check` is called at each checkpoint, and may raise `Halted`."""
    token = _check.set(check)
    try:
        return work()
    finally:
        _check.reset(token)
