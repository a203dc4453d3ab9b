"""What all trials of a runner share, checked before any work starts."""

from collections.abc import Mapping
from difflib import get_close_matches
from typing import Any

from harbor.environments.factory import EnvironmentFactory
from harbor.models.trial.config import AgentConfig, EnvironmentConfig, TrialConfig, VerifierConfig

SECTIONS = {"agent": AgentConfig, "environment": EnvironmentConfig, "verifier": VerifierConfig}

# The runner sets these, or they make a trial with no reward, or with a second agent that is not the policy.
RESERVED = {
    *("task", "trial_name", "install_only", "source_trial", "user_agent", "override_error_policy"),
    *("agent.name", "agent.import_path", "agent.base_url", "agent.model_api_key_name"),
    *("environment.type", "environment.import_path", "verifier.disable"),
}


def shared_config(agent: str, environment: str, given: Mapping[str, Any]) -> TrialConfig:
    """Its task is a placeholder."""
    _require_fields(given, TrialConfig, "")
    for name, model in SECTIONS.items():
        _require_fields(given.get(name, {}), model, f"{name}.")
    ours = {
        "task": {"path": "task"},
        "agent": {**given.get("agent", {}), "name": agent},
        "environment": {**given.get("environment", {}), **_environment(environment)},
    }
    config = TrialConfig.model_validate({**given, **ours})
    try:
        EnvironmentFactory.validate_options(config.environment)
    except ImportError as error:
        raise ValueError(" ".join(str(error).split())) from None
    return config


def _environment(name: str) -> dict[str, str]:
    if ":" in name:
        return {"import_path": name}
    known = EnvironmentFactory.registered_names()
    if name not in known:
        raise ValueError(f"Harbor has no environment {name!r}. It has {', '.join(known)}.")
    return {"type": name}


def _require_fields(given: object, model: Any, prefix: str) -> None:
    """Harbor passes over a field that it does not know."""
    if not isinstance(given, Mapping):
        raise TypeError(f"{prefix.rstrip('.')} in Harbor's config must be a mapping, not {given!r:.80}")
    for name in given:
        if f"{prefix}{name}" in RESERVED:
            raise ValueError(f"{prefix}{name} cannot be set in Harbor's config: the runner decides it.")
        if name not in model.model_fields:
            close = get_close_matches(name, model.model_fields)
            hint = f" Did you mean {prefix}{close[0]}?" if close else ""
            raise ValueError(f"Harbor's config has no field {prefix}{name}.{hint}")
