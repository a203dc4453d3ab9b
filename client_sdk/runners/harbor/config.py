"""What all trials of a runner share, checked before any work starts."""

import sys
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
    "verifier.disable",
}


def shared_config(agent: object, environment: object, given: Mapping[str, Any]) -> TrialConfig:
    """Its task is a placeholder."""
    _require_fields(given, TrialConfig, "")
    sections = {name: _fields_of(given.get(name, {})) for name in SECTIONS}
    for name, model in SECTIONS.items():
        _require_fields(sections[name], model, f"{name}.")
    ours = {
        "task": {"path": "task"},
        "agent": {**sections["agent"], "name": _name_of(agent)},
        "environment": _environment(environment, sections["environment"]),
    }
    config = TrialConfig.model_validate({**given, **ours})
    try:
        EnvironmentFactory.validate_options(config.environment)
    except ImportError as error:
        raise ValueError(" ".join(str(error).split())) from None
    return config


def _environment(choice: object, configured: Mapping[str, Any]) -> dict[str, Any]:
    chosen = _chosen_environment(choice)
    if _kind_of(chosen) and _kind_of(configured) not in (None, _kind_of(chosen)):
        raise ValueError("The sandbox is named both as the environment and in Harbor's config. Choose one.")
    return {**configured, **chosen}


def _chosen_environment(choice: object) -> Mapping[str, Any]:
    if choice is None:
        return {}
    if isinstance(choice, EnvironmentConfig):
        return dict(_fields_of(choice))
    name = _name_of(choice)
    if ":" in name:
        return {"import_path": name}
    known = EnvironmentFactory.registered_names()
    if name not in known:
        raise ValueError(f"Harbor has no environment {name!r}. It has {', '.join(known)}.")
    return {"type": name}


def _kind_of(environment: Mapping[str, Any]) -> object:
    return environment.get("import_path") or environment.get("type")


def _fields_of(section: Any) -> Any:
    """`model_dump` would mask the secrets in `env`."""
    if isinstance(section, EnvironmentConfig | VerifierConfig):
        return {name: getattr(section, name) for name in section.model_fields_set}
    return section


def _name_of(choice: object) -> str:
    if isinstance(choice, str):
        return choice
    if not isinstance(choice, type):
        raise TypeError(f"Harbor's agents and environments are given by name or class, not {choice!r:.80}")
    module, name = choice.__module__, choice.__name__
    if getattr(sys.modules.get(module), name, None) is not choice:
        raise ValueError(f"Harbor imports a class by its name, so define {name} at the top of a module.")
    return f"{module}:{name}"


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
