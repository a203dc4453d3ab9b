"""From a task's folder and a session to a result."""

import asyncio
import logging
import re
from collections.abc import Mapping
from os import PathLike
from pathlib import Path
from typing import Any
from uuid import uuid4

from harbor.environments.factory import EnvironmentFactory
from harbor.models.trial.config import TaskConfig
from harbor.trial.hooks import TrialEvent
from harbor.trial.trial import Trial
from harbor.utils.env import is_env_template, resolve_env_vars

from client_sdk.errors import InfrastructureError, SetupError
from client_sdk.formats.values import printable
from client_sdk.records import Session
from client_sdk.result import TaskResult
from client_sdk.runners.harbor import loopback
from client_sdk.runners.harbor.agents import Agent
from client_sdk.runners.harbor.config import shared_config
from client_sdk.runners.harbor.outcomes import GRADING, result_of
from client_sdk.runners.harbor.running import RunningTrial
from client_sdk.runners.process import _outage_of as outage_of
from client_sdk.runners.process import command_environment

logger = logging.getLogger(__name__)


class Trials:
    """Those of one runner."""

    def __init__(self, agent: str, environment: str, config: Mapping[str, Any], folder: Path) -> None:
        self._config = shared_config(agent, environment, config)
        self._agent = Agent(self._config.agent)
        self._folder = folder
        self._is_ready = False
        self._has_warned = False

    async def run(self, task: str | PathLike[str], session: Session) -> TaskResult:
        may_be_out_of_reach = self._agent.calls_from_sandbox and loopback.is_loopback(session)
        if may_be_out_of_reach and not loopback.may_share_network(self._config.environment):
            raise loopback.out_of_reach(self._agent.name, session)
        if not self._is_ready:
            await asyncio.to_thread(self._get_ready)
        trial = await self._create(Path(task).expanduser().resolve(), session)
        # An address such as host.docker.internal works only in the sandbox, and shows no outage from here.
        is_visible = await outage_of(session) is None
        refusals = self._probe_before_agent(trial, session) if may_be_out_of_reach and is_visible else []
        running = RunningTrial(trial)
        await running.finish()
        if (running.agent_errors or refusals) and is_visible and (outage := await outage_of(session)):
            raise InfrastructureError(f"The agent failed, and {outage}")
        if refusals:
            raise refusals[0]
        result = result_of(trial, running.agent_errors, session)
        self._warn_of(trial, result)
        return result

    def _get_ready(self) -> None:
        sandbox = self._config.environment
        try:
            EnvironmentFactory.run_preflight(sandbox.type, sandbox.import_path, sandbox.kwargs)
            self._folder.mkdir(parents=True, exist_ok=True)
        except (SystemExit, Exception) as error:
            raise SetupError(f"Harbor cannot start trials. {error}") from None
        self._is_ready = True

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
            trial = await Trial.create(self._config.model_copy(update=own, deep=True))
        except Exception as error:
            raise InfrastructureError(f"Harbor cannot run {task}. {type(error).__name__}: {error}") from None
        _refuse_admin_key(trial)
        return trial

    def _probe_before_agent(self, trial: Trial, session: Session) -> list[SetupError]:
        """Harbor keeps no error of a hook, so the list gets it."""
        refusals = []

        async def probe(event: object) -> None:
            if await loopback.is_refused_in(trial.agent_environment, session):
                refusals.append(loopback.out_of_reach(self._agent.name, session))
                raise refusals[0]

        trial.add_hook(TrialEvent.AGENT_START, probe)
        return refusals

    def _warn_of(self, trial: Trial, result: TaskResult) -> None:
        failure = trial.result.exception_info
        if failure and "agent_exit_status" not in result.extra_info:
            cause = printable(failure.exception_message[:200])
            logger.warning("The sandbox of %s may not have stopped: %s", trial.paths.trial_dir, cause)
        if result.reward is None and not self._has_warned:
            self._has_warned = True
            logger.warning(
                'The verifier gave %s and no "reward", so these are only metrics. A scorer or a reward '
                "adapter can make a reward of them. This is said only once.",
                list(result.metrics),
            )


def _trial_name(task: Path, session: Session) -> str:
    """Sandboxes are named after it. With the session's id, any episode leads to its logs."""
    name = f"{task.name[:24]}__{session.session_id[:12]}-{uuid4().hex[:6]}"
    return re.sub(r"[^\w-]", "-", name, flags=re.ASCII)


def _refuse_admin_key(trial: Trial) -> None:
    """Harbor fills in `${NAME}` from this process's variables."""
    task, config = trial.task.config, trial.config
    steps = [step.verifier for step in task.steps or []]
    for part in (config.agent, config.environment, config.verifier, task.environment, task.verifier, *steps):
        for name, value in part.env.items():
            if is_env_template(value) and ":-" not in value:
                value = value.removesuffix("}") + ":-}"
            if name not in command_environment(None, resolve_env_vars({name: value}), inherit=False):
                raise SetupError(f"{name} would take the gateway's admin key into the sandbox. Remove it.")
