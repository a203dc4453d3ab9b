"""What the SDK raises, by name."""

from asyncio import CancelledError
from collections.abc import Iterator
from contextlib import contextmanager
from typing import TYPE_CHECKING

if TYPE_CHECKING:
    from client_sdk.batch import Batch


class RolloutError(Exception):
    """The base of the SDK's own errors."""


class GatewayRefusal(RolloutError):
    """The gateway refused a control request, and would refuse it again."""

    def __init__(self, message: str, status: int = 0, code: str | None = None) -> None:
        super().__init__(message)
        self.status = status
        self.code = code


class InfrastructureError(RolloutError):
    """Not the agent's doing, so `retries` runs the episode again. A runner may raise it too."""


class SetupError(RolloutError):
    """Every episode would meet it, so it ends the whole call. A runner may raise it too."""


class BatchFailed(RolloutError):
    """There is nothing to train on. `batch` holds the episodes, each with its error."""

    def __init__(self, message: str, batch: "Batch | None" = None) -> None:
        super().__init__(message)
        self.batch = batch


class SamplesExhausted(RolloutError):
    """A buffer's source has ended, and its last group has been taken."""


class FormatError(RolloutError, ValueError):
    """A file is not what it should be. The message names the line."""


@contextmanager
def excusing(excused: bool = True) -> Iterator[None]:
    """Marks what is raised inside as no failure of the policy, so that no option scores it.

    A mark, since the errors are users' own and keep their types. The outermost block has the last word.
    """
    try:
        yield
    except (Exception, SystemExit, CancelledError) as error:
        excuse(error, excused)
        raise


def excuse(error: BaseException, excused: bool = True) -> None:
    vars(error)["excuses_the_policy"] = excused


def is_excused(error: BaseException | None) -> bool:
    if error is not None and isinstance(error.__cause__, SystemExit):
        error = error.__cause__
    return getattr(error, "excuses_the_policy", False) is True
