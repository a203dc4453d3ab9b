"""An episode that is a trial of Harbor's. Only this module can be imported without Harbor."""

import os
import sys
from collections.abc import Mapping
from os import PathLike
from pathlib import Path
from typing import TYPE_CHECKING, Any

from client_sdk.adapters import RewardAdapter
from client_sdk.optional import NotInstalled, extra, needing
from client_sdk.records import Session
from client_sdk.result import TaskResult

if TYPE_CHECKING:
    from harbor.models.trial.config import EnvironmentConfig


class HarborRunner:
    """Runs the Harbor task in the folder that a sample's `task` names, and gives its verifier's reward.

    `agent` and `environment` are Harbor's names for them, classes, or `module:Class`.
    The environment is Docker, unless `config` names another.
    `config` holds further fields of Harbor's `TrialConfig`, such as `{"agent": {"kwargs": {...}}}`.
    """

    def __init__(
        self,
        agent: str | type,
        environment: "str | type | EnvironmentConfig | None" = None,
        *,
        config: Mapping[str, Any] | None = None,
        trials_dir: str | PathLike[str] | None = None,
        reward_adapter: RewardAdapter | None = None,
    ) -> None:
        _require_python()
        with needing("Running Harbor tasks", extra("harbor")):
            from client_sdk.runners.harbor.config import shared_config
            from client_sdk.runners.harbor.trials import Trials

        config = dict(config or {})
        configured_dir = config.pop("trials_dir", None)
        self.trials_dir = Path(trials_dir or configured_dir or _default_trials_dir()).expanduser().resolve()
        self.reward_adapter = reward_adapter
        self._trials = Trials(shared_config(agent, environment, config), self.trials_dir)

    async def __call__(self, *, session: Session, task: str | PathLike[str]) -> TaskResult:
        return await self._trials.run(task, session)


def _require_python() -> None:
    if sys.version_info < (3, 12):
        raise NotInstalled(
            f"Harbor needs Python 3.12 or later, and this is 3.{sys.version_info.minor}. "
            f"Make an environment with a later one. {extra('harbor')}",
            name="harbor",
        )


def _default_trials_dir() -> Path:
    return Path(os.environ.get("XDG_CACHE_HOME") or "~/.cache", "rollout-gateway", "harbor-trials")
