"""From a task's folder and a session to a result."""

import asyncio
import logging
import re
import threading
from functools import partial
from os import PathLike
from pathlib import Path
from uuid import uuid4

from harbor.environments.factory import EnvironmentFactory
from harbor.models.trial.config import TaskConfig, TrialConfig
from harbor.trial.trial import Trial

from client_sdk.errors import InfrastructureError, RolloutError, SetupError
from client_sdk.formats.values import printable
from client_sdk.records import Session
from client_sdk.result import TaskResult
from client_sdk.runners.command import crash_of
from client_sdk.runners.harbor import route, variables
from client_sdk.runners.harbor.agents import Agent
from client_sdk.runners.harbor.outcomes import GRADING, VerifierFailed, result_of
from client_sdk.runners.harbor.running import RunningTrial
from client_sdk.runners.process import outage_of
from client_sdk.warning import WarnOnce

# Not a runner's own, since Ray pickles those.
_preflight = threading.Lock()

logger = logging.getLogger(__name__)


class Trials:
    """Those of one runner."""

    def __init__(self, config: TrialConfig, folder: Path) -> None:
        self._config = config
        self._agent = Agent(config.agent)
        self._folder = folder
        self._is_ready = False
        self._failed_preflights: list[str] = []
        self._reached: set[str] = set()
        self._announced_variables: set[str] = set()
        self._warn_once = WarnOnce(logger)

    async def run(self, task: str | PathLike[str], session: Session) -> TaskResult:
        await self._require_setup(session)
        trial = await self._create(Path(task).expanduser().resolve(), session)
        self._check_variables(trial)
        # An address such as host.docker.internal works only in the sandbox, and shows no outage from here.
        is_visible = not self._agent.calls_from_sandbox or await outage_of(session) is None
        running = RunningTrial(
            trial,
            before_agent=partial(self._route_before_agent, trial, session),
            after_error=partial(self._route_after_error, trial, session, is_visible),
        )
        await running.finish()
        try:
            result = result_of(trial, running.agent_errors, session)
        except VerifierFailed:
            self._warn_once(
                "The verifier failed in %s. That counts as the infrastructure's, so the episode has no "
                "reward. If the policy can cause it, as with a solution that hangs, it is never penalized "
                "for that: have test.sh write 0 first, and run the solution under `timeout`.",
                trial.paths.trial_dir,
            )
            raise
        self._warn_of(trial, result)
        return result

    async def _require_setup(self, session: Session) -> None:
        config = self._config
        is_at_risk = self._agent.calls_from_sandbox and route.is_loopback(session)
        if is_at_risk and not route.may_share_network(config.environment):
            raise route.out_of_reach(self._agent.name, session)
        if leak := variables.admin_key_leak(config.agent.env, config.environment.env, config.verifier.env):
            raise SetupError(f"In Harbor's config, {leak}")
        if not self._is_ready:
            await asyncio.to_thread(self._get_ready, len(self._failed_preflights))
        if not self._is_ready:
            raise SetupError(f"Harbor cannot start trials. {self._failed_preflights[-1]}")

    def _get_ready(self, earlier_failures: int) -> None:
        """Episodes that come at once share one attempt. A later call makes another."""
        sandbox = self._config.environment
        with _preflight:
            if self._is_ready or len(self._failed_preflights) > earlier_failures:
                return
            try:
                EnvironmentFactory.run_preflight(sandbox.type, sandbox.import_path, sandbox.kwargs)
                self._folder.mkdir(parents=True, exist_ok=True)
                self._is_ready = True
            except (SystemExit, Exception) as error:
                self._failed_preflights.append(str(error))

    async def _create(self, task: Path, session: Session) -> Trial:
        if not (task / "task.toml").is_file():
            raise InfrastructureError(f"{task} is not a Harbor task: it has no task.toml.")
        own = {
            "task": TaskConfig(path=task),
            "agent": self._agent.config_for(session),
            "trials_dir": self._folder,
            "trial_name": _trial_name(task, session),
            "override_error_policy": GRADING,
        }
        try:
            return await Trial.create(self._config.model_copy(update=own, deep=True))
        except Exception as error:
            raise InfrastructureError(f"Harbor cannot run {task}. {type(error).__name__}: {error}") from None

    def _check_variables(self, trial: Trial) -> None:
        folder, task = trial.config.task.path, trial.task.config
        if leak := variables.admin_key_leak(*variables.tables_of(task)):
            raise InfrastructureError(f"In the task {folder}, {leak}")
        if names := variables.read_from_host(task) - self._announced_variables:
            self._announced_variables |= names
            logger.warning(
                "The task %s takes %s from this machine's variables into its sandbox. "
                "This is said only once for each.",
                printable(str(folder)),
                ", ".join(sorted(names)),
            )

    async def _route_before_agent(self, trial: Trial, session: Session) -> RolloutError | None:
        address = route.address_of(session)
        if not self._agent.calls_from_sandbox or address in self._reached:
            return None
        is_open = await route.is_open(trial, session)
        if is_open:
            self._reached.add(address)
        if is_open is not False:
            return None
        if route.is_loopback(session) and await outage_of(session) is None and address not in self._reached:
            return route.out_of_reach(self._agent.name, session)
        return route.closed(session)

    async def _route_after_error(
        self, trial: Trial, session: Session, is_visible: bool
    ) -> RolloutError | None:
        if is_visible and (outage := await outage_of(session)):
            return InfrastructureError(f"The agent failed, and {outage}")
        if self._agent.calls_from_sandbox and await route.is_open(trial, session) is False:
            return route.closed(session)
        return None

    def _warn_of(self, trial: Trial, result: TaskResult) -> None:
        failure = trial.result.exception_info
        if failure and crash_of(result) is None:
            cause = printable(failure.exception_message[:200])
            logger.warning("The sandbox of %s may not have stopped: %s", trial.paths.trial_dir, cause)
        if result.reward is None:
            self._warn_once(
                'The verifier gave %s and no "reward", so these are only metrics. A scorer or a reward '
                "adapter can make a reward of them.",
                list(result.metrics),
            )


def _trial_name(task: Path, session: Session) -> str:
    """Sandboxes are named after it. With the session's id, any episode leads to its logs."""
    name = f"{task.name[:24]}__{session.session_id[:12]}-{uuid4().hex[:6]}"
    return re.sub(r"[^\w-]", "-", name, flags=re.ASCII)
