"""The environment variables of an agent's or a grader's command."""

import os
from collections.abc import Mapping
from contextvars import ContextVar

from client_sdk.records import Session

# Set for the length of an episode, so that the key is withheld under whatever name it was exported.
admin_key: ContextVar[str | None] = ContextVar("admin_key", default=None)

SHORTEST_EMBEDDED_KEY = 8


def command_environment(
    session: Session | None, extra: Mapping[str, str], *, inherit: bool
) -> dict[str, str]:
    """`GATEWAY_*` variables are not inherited: they hold the admin key and the password of Redis."""
    inherited = {
        name: value
        for name, value in os.environ.items()
        if (inherit or name == "PATH") and not name.startswith("GATEWAY_")
    }
    if session is not None:
        # Claude Code would send this one in place of the session's key.
        inherited.pop("ANTHROPIC_AUTH_TOKEN", None)
    keys = [key for key in (admin_key.get(), os.environ.get("GATEWAY_ADMIN_KEY")) if key]
    given = {**inherited, **extra}
    safe = {name: value for name, value in given.items() if not any(_holds(value, key) for key in keys)}
    return safe if session is None else safe | _variables_of(session)


def _variables_of(session: Session) -> dict[str, str]:
    return {
        "ROLLOUT_SESSION_ID": session.session_id,
        "OPENAI_BASE_URL": session.base_url,
        "OPENAI_API_BASE": session.base_url,
        "OPENAI_API_KEY": session.api_key,
        "ANTHROPIC_BASE_URL": session.anthropic_base_url,
        "ANTHROPIC_API_KEY": session.api_key,
    }


def _holds(value: str, key: str) -> bool:
    # A very short key is inside PATH by chance.
    return key in value if len(key) >= SHORTEST_EMBEDDED_KEY else key == value
