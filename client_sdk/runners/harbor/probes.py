"""Tells a failure of the sandbox from one of the agent. Docker reports its own as a command's status."""

import asyncio
import errno
import traceback
from types import FrameType
from typing import Any

from harbor.agents.terminus_2.tmux_session import TmuxSession
from harbor.environments.base import BaseEnvironment, ExecResult

ANSWER_SECONDS = 60.0

# The last two come from a sandbox that lives, but whose shell the agent has broken.
SIGNS_OF_LIFE = (0, 126, 127)


async def answer_to(sandbox: BaseEnvironment, command: str, **options: Any) -> ExecResult | None:
    try:
        return await asyncio.wait_for(sandbox.exec(command, **options), ANSWER_SECONDS)
    except Exception:
        return None


async def is_alive(sandbox: BaseEnvironment) -> bool:
    """The agent may have removed any program, the working directory, or the usual user."""
    for options in ({}, {"cwd": "/", "user": 0}):
        answer = await answer_to(sandbox, "exit 0", **options)
        if answer is not None and answer.return_code in SIGNS_OF_LIFE:
            return True
    return False


async def has_caused(sandbox: BaseEnvironment, error: Exception) -> bool:
    """Sandboxes raise their providers' own errors, so only the frames tell."""
    if _is_bad_command(error) or is_slow_command(sandbox, error):
        return False
    owners = [frame.f_locals.get("self") for frame in _frames_of(error)]
    if any(owner is sandbox for owner in owners):
        return True
    terminal = next((owner for owner in owners if isinstance(owner, TmuxSession)), None)
    if terminal is None or not isinstance(error, RuntimeError):
        return False
    # Terminus could not type. If the policy did not close the terminal, the keys were lost on the way.
    try:
        return bool(await asyncio.wait_for(terminal.is_session_alive(), ANSWER_SECONDS))
    except Exception:
        return True


def is_slow_command(sandbox: BaseEnvironment, error: Exception) -> bool:
    """One that ran out of the time that the agent gave it."""
    has_limit = any(
        frame.f_locals.get("self") is sandbox and frame.f_locals.get("timeout_sec")
        for frame in _frames_of(error)
    )
    return has_limit and any(isinstance(one, TimeoutError) for one in (error, error.__context__))


def _is_bad_command(error: Exception) -> bool:
    """Text that no process can be given: with a NUL or half a surrogate pair, or too long."""
    return (
        isinstance(error, UnicodeEncodeError)
        or (isinstance(error, ValueError) and str(error).startswith("embedded null"))
        or (isinstance(error, OSError) and error.errno == errno.E2BIG)
    )


def _frames_of(error: BaseException | None) -> list[FrameType]:
    """With those of its causes, but for a cancellation's: the agent's timeout cancels any frame."""
    if error is None or isinstance(error, asyncio.CancelledError):
        return []
    return [frame for frame, _ in traceback.walk_tb(error.__traceback__)] + _frames_of(error.__cause__)
