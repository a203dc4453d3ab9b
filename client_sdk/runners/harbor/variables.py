"""What a trial takes from this process's variables, with which Harbor fills in each `${NAME}`."""

from collections.abc import Iterator, Mapping
from typing import Any

from harbor.utils.env import embedded_env_var_templates, is_env_template, resolve_env_vars

from client_sdk.runners.process import command_environment

Table = Mapping[str, str]


def tables_of(task: Any) -> Iterator[Table]:
    """Those in a `task.toml` that set variables in a sandbox."""
    yield task.environment.env
    for part in (task, *(task.steps or [])):
        yield part.verifier.env
        if part.verifier.environment is not None:
            yield part.verifier.environment.env


def read_from_host(task: Any) -> set[str]:
    tables = [*tables_of(task), *(server.headers for server in task.environment.mcp_servers)]
    values = [value for table in tables for value in table.values()]
    return {name for value in values for name, _ in embedded_env_var_templates(value)}


def admin_key_leak(*tables: Table) -> str | None:
    """In words."""
    for table in tables:
        for name, value in table.items():
            if is_env_template(value) and ":-" not in value:
                value = value.removesuffix("}") + ":-}"
            if name not in command_environment(None, resolve_env_vars({name: value}), inherit=False):
                return f"{name} would take the gateway's admin key into the sandbox. Remove it."
    return None
