"""Calls users' functions, blocking or not, so that none can stall or end the others."""

import asyncio
import contextvars
import inspect
import logging
import threading
import traceback
from collections.abc import Callable, Coroutine
from concurrent.futures import Future
from pathlib import Path
from typing import Any, TypeVar

from client_sdk.errors import InfrastructureError, excusing, is_excused

T = TypeVar("T")

GRACE_SECONDS = 10.0

_cleanups: contextvars.ContextVar[list[asyncio.Task[Any]]] = contextvars.ContextVar("cleanups")

logger = logging.getLogger(__name__)


class OutOfTime(Exception):
    """Unlike `TimeoutError`, never raised by the function that is being timed."""


async def call(function: Callable[..., Any], /, **arguments: Any) -> Any:
    """Passes the arguments that `function` takes. One that blocks gets a thread of its own."""
    arguments = _accepted(function, arguments)
    if inspect.iscoroutinefunction(function) or inspect.iscoroutinefunction(type(function).__call__):
        return await function(**arguments)
    value = await _in_thread(lambda: function(**arguments))
    if inspect.isawaitable(value):
        return await value
    return value


def _accepted(function: Callable[..., Any], arguments: dict[str, Any]) -> dict[str, Any]:
    parameters = inspect.signature(function).parameters
    if any(parameter.kind is parameter.VAR_KEYWORD for parameter in parameters.values()):
        return arguments
    return {name: value for name, value in arguments.items() if name in parameters}


async def _in_thread(function: Callable[[], T]) -> T:
    """A pool would cap the concurrency, and at exit would wait for a function that hangs."""
    future: Future[T] = Future()
    future.set_running_or_notify_cancel()

    def work() -> None:
        try:
            future.set_result(function())
        except StopIteration as error:
            # An asyncio future refuses this exception, and would never be done.
            future.set_exception(RuntimeError(repr(error)))
        except BaseException as error:
            future.set_exception(error)

    threading.Thread(target=contextvars.copy_context().run, args=(work,), daemon=True).start()
    return await asyncio.wrap_future(future)


async def supervised(work: Coroutine[Any, Any, T], timeout: float | None) -> T:
    """Runs `work` in a task of its own, which is cancelled on timeout and when the caller is."""
    cleanups: list[asyncio.Task[Any]] = []
    context = contextvars.copy_context()
    context.run(_cleanups.set, cleanups)
    task = asyncio.create_task(_without_exit(work), context=context)
    # A task that is cancelled before its first step never starts `work`, and Python would warn of that.
    task.add_done_callback(lambda _: work.close())
    try:
        done, _ = await asyncio.wait([task], timeout=timeout)
    finally:
        if not task.done():
            await uninterrupted(_cancel(task, cleanups))
        elif not task.cancelled():
            task.exception()  # Or asyncio would log it, if the caller was cancelled just as the task raised.
    if not done:
        error, message = _error_of(task), f"Not done after {timeout:g} seconds"
        if isinstance(error, asyncio.CancelledError) and isinstance(error.__cause__, InfrastructureError):
            # So a runner says that it was waiting for the infrastructure, and is to be run again.
            raise InfrastructureError(f"{message}. {error.__cause__}")
        with excusing(is_excused(error)):
            raise OutOfTime(message)
    if task.cancelled():
        raise RuntimeError("It raised CancelledError, though nothing cancelled the episode")
    return task.result()


def _error_of(task: asyncio.Task[Any]) -> BaseException | None:
    """Its cancellation too, which bears the mark of the block that it interrupted."""
    try:
        return task.exception() if task.done() else None
    except asyncio.CancelledError as error:
        return error


async def _without_exit(work: Coroutine[Any, Any, T]) -> T:
    try:
        return await work
    except SystemExit as error:
        raise RuntimeError(f"It called sys.exit({error.code!r})") from error


async def _cancel(task: asyncio.Task[Any], cleanups: list[asyncio.Task[Any]]) -> None:
    task.cancel()
    await asyncio.wait([task], timeout=GRACE_SECONDS)
    if cleanups:
        await asyncio.wait(cleanups)
        await asyncio.wait([task], timeout=GRACE_SECONDS)
    if not task.done():
        logger.warning("A runner or scorer went on for %g s after it was cancelled.", GRACE_SECONDS)
    elif not task.cancelled() and (error := task.exception()):
        logger.debug("A cancelled runner or scorer raised", exc_info=error)


async def uninterrupted(work: Coroutine[Any, Any, T], *, past_grace: bool = False) -> T:
    """For cleaning up: a cancellation takes effect only once `work` is done.

    With `past_grace`, `supervised` waits for it too, so `work` needs a limit of its own.
    """
    task = asyncio.create_task(work)
    if past_grace:
        _cleanups.get([]).append(task)
    cancelled = None
    while not task.done():
        try:
            await asyncio.wait([task])
        except asyncio.CancelledError as error:
            cancelled = error
    if cancelled:
        raise cancelled
    return task.result()


def describe(error: Exception) -> str:
    """The cause on the first line, then the frames that are not the SDK's own."""
    frames = traceback.extract_tb(error.__traceback__)
    theirs = [frame for frame in frames if not Path(frame.filename).is_relative_to(Path(__file__).parent)]
    cause = "".join(traceback.format_exception_only(error))[:4000].rstrip()
    return "\n".join([cause, "".join(traceback.format_list(theirs[:8]))]).rstrip()
