"""Libraries that the plain install leaves out."""

from collections.abc import Iterator
from contextlib import contextmanager

from client_sdk.errors import RolloutError


class NotInstalled(RolloutError, ModuleNotFoundError):
    """Its message is one line, which says how to install what is missing."""


@contextmanager
def needing(feature: str, remedy: str) -> Iterator[None]:
    """For the imports that `feature` needs."""
    try:
        yield
    except NotInstalled:
        raise
    except ModuleNotFoundError as error:
        message = f"{feature} needs {error.name}, which is not installed. {remedy}"
        raise NotInstalled(message, name=error.name) from None


def extra(name: str) -> str:
    """By path, since the project is not on PyPI, where its name could be a stranger's package."""
    return f"In the checkout of rollout-gateway, run: pip install '.[{name}]'"
