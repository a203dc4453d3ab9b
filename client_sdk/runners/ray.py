"""Agents spread over a Ray cluster."""

import asyncio
import signal
import threading
from concurrent.futures import ThreadPoolExecutor, wait
from typing import Any

from client_sdk.calling import OutOfTime, call, describe, supervised
from client_sdk.errors import InfrastructureError, SetupError, excusing, is_excused
from client_sdk.optional import needing
from client_sdk.records import Session
from client_sdk.result import TaskResult, require_result
from client_sdk.runners.base import AgentRunner
from client_sdk.runners.faults import is_infrastructure

POLL_SECONDS = 0.1


class RayRunner:
    """Runs `runner` as one Ray task an episode. `ray_options` are a task's: `num_cpus`, `resources`..."""

    def __init__(self, runner: AgentRunner, **ray_options: Any) -> None:
        with needing("RayRunner", "Run: pip install ray"):
            import ray
        self.runner = runner
        self.reward_adapter = getattr(runner, "reward_adapter", None)
        # A retry by Ray would go on in the used session. The option `retries` starts a new one.
        self._task = ray.remote(_run_episode).options(**ray_options, max_retries=0)

    async def __call__(self, /, **arguments: Any) -> TaskResult:
        import ray
        from ray import exceptions

        if not ray.is_initialized():
            raise RuntimeError("Call ray.init() before running episodes on Ray")
        reference = self._task.remote(self.runner, arguments)
        try:
            return require_result(await reference, "The runner")
        except asyncio.CancelledError:
            ray.cancel(reference)
            raise
        except exceptions.RayTaskError as error:
            raise error.cause from None
        except exceptions.RayError as error:
            raise InfrastructureError(f"Ray lost the task: {error}") from None


def _run_episode(runner: AgentRunner, arguments: dict[str, Any]) -> Any:
    """Ray cancels by interrupting the main thread at any point, so the episode runs in another."""
    if signal.getsignal(signal.SIGINT) == signal.SIG_IGN:
        # A shell hands that down to its background jobs, and Ray's cancellation would then do nothing.
        signal.signal(signal.SIGINT, signal.default_int_handler)
    interrupted = threading.Event()
    with ThreadPoolExecutor(1) as thread:
        try:
            episode = thread.submit(asyncio.run, _until(interrupted, runner, arguments))
            while not wait([episode], POLL_SECONDS).done:
                pass
        finally:
            interrupted.set()
    return episode.result()


async def _until(interrupted: threading.Event, runner: AgentRunner, arguments: dict[str, Any]) -> Any:
    task = asyncio.create_task(supervised(call(runner, **arguments), None))
    while not task.done() and not interrupted.is_set():
        await asyncio.wait([task], timeout=POLL_SECONDS)
    task.cancel()
    try:
        return await task
    except Exception as error:
        with excusing(is_excused(error)):
            raise _portable(error, arguments.get("session")) from None


def _portable(error: Exception, session: Session | None) -> Exception:
    """The errors of API clients cannot be unpickled, so only their meaning and their text travel."""
    for kind in (SetupError, OutOfTime):
        if isinstance(error, kind):
            return kind(str(error))
    if is_infrastructure(error, session):
        return InfrastructureError(describe(error))
    return RuntimeError(describe(error))
