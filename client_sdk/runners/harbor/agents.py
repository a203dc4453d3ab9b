"""Points one of Harbor's agents at a session, and away from the vendors that this machine has keys for."""

import os
from difflib import get_close_matches
from typing import Any
from urllib.parse import urlsplit

from harbor.agents.agent_auth_resolution import PROVIDERS, resolve_agent_model_connection
from harbor.agents.base import BaseAgent
from harbor.agents.factory import AgentFactory
from harbor.agents.installed.base import BaseInstalledAgent
from harbor.models.trial.config import AgentConfig

from client_sdk.records import Session
from client_sdk.runners.launch import NEUTRAL_MODEL
from client_sdk.runners.process import command_environment

KEY_NAME = "ROLLOUT_SESSION_KEY"

# Harbor's name for each protocol, the preferred first, and the provider that starts its model names.
PROTOCOLS = {
    "openai_chat_completions": "openai",
    "openai_responses": "openai",
    "anthropic_messages": "anthropic",
    "google_generate_content": "gemini",
}

# Harbor's agents read these from the host, and would log in with them in place of the session's key.
LOGINS = (
    *("ANTHROPIC_AUTH_TOKEN", "CLAUDE_CODE_OAUTH_TOKEN", "AWS_BEARER_TOKEN_BEDROCK", "CODEX_AUTH_JSON_PATH"),
    *("GEMINI_OAUTH_CREDS_PATH", "GOOGLE_APPLICATION_CREDENTIALS", "AGY_LLM_GATEWAY_URL"),
    *("COPILOT_GITHUB_TOKEN", "GITHUB_TOKEN", "GH_TOKEN"),
)
LOGIN_SWITCHES = (
    *("CLAUDE_FORCE_OAUTH", "CLAUDE_CODE_USE_BEDROCK", "CODEX_FORCE_AUTH_JSON"),
    *("GEMINI_FORCE_OAUTH", "GOOGLE_GENAI_USE_VERTEXAI", "AGY_ADC_AUTH"),
)
VENDOR_KEYS = [
    name for vendor in PROVIDERS.values() for name in vendor.api_key_candidate_names if "API_KEY" in name
]

# Harbor's check of the model's URL and key does not see these in an agent's `kwargs`.
DETOURS = {
    "sub_model_name",
    *(
        f"{table}.{name}"
        for table in ("llm_kwargs", "llm_call_kwargs")
        for name in ("api_base", "base_url", "api_key", "model")
    ),
}

EXAMPLE = Session("example", "http://gateway/sessions/example/v1", "http://gateway/sessions/example", "key")


class Agent:
    """Making one refuses an agent that cannot be pointed at a session."""

    def __init__(self, config: AgentConfig) -> None:
        self.name: str = config.name
        self._config = config
        self._kind = _kind_of(config)
        _refuse_detours(config.kwargs)
        self._protocol = config.model_api_format or _protocol_of(self._kind)
        if self._protocol not in PROTOCOLS:
            raise ValueError(
                f"The gateway does not speak {self._protocol}. It speaks {', '.join(PROTOCOLS)}."
            )
        try:
            # The agent's own choice first: OpenCode breaks when its provider `openai` is told the protocol.
            AgentFactory.run_preflight(self.config_for(EXAMPLE))
        except ValueError:
            if not self._kind.MODEL_CONNECTION.supported_api_formats:
                raise
            self._config = AgentConfig(**dict(config) | {"model_api_format": self._protocol})
            AgentFactory.run_preflight(self.config_for(EXAMPLE))

    @property
    def calls_from_sandbox(self) -> bool:
        return issubclass(self._kind, BaseInstalledAgent)

    def config_for(self, session: Session) -> AgentConfig:
        provider = PROTOCOLS[self._protocol]
        urls = {
            "openai": session.base_url,
            "anthropic": session.anthropic_base_url,
            "gemini": session.gemini_base_url,
        }
        model = self._config.model_name or NEUTRAL_MODEL
        fields = dict(self._config) | {
            "model_name": model if model.startswith(f"{provider}/") else f"{provider}/{model}",
            "base_url": urls[provider],
            "model_api_key_name": KEY_NAME,
            "env": self._variables(provider, session) | self._config.env | {KEY_NAME: session.api_key},
        }
        if hosts := self._config.extra_allowed_hosts:
            # Harbor lets the model's host through a task's network policy only while this list is empty.
            fields["extra_allowed_hosts"] = [*hosts, urlsplit(session.base_url).hostname]
        config = AgentConfig(**fields)
        connection = resolve_agent_model_connection(config)
        if (connection.inference_base_url, connection.api_key) != (urls[provider], session.api_key):
            raise ValueError(
                f"With these options, Harbor would not give {self.name} the session's URL and key."
            )
        return config

    def _variables(self, provider: str, session: Session) -> dict[str, str]:
        """Harbor lays them over the host's own, for the agent alone, so the verifier's judge is untouched."""
        own = self._kind.MODEL_CONNECTION.agent_provider_access.api_key_candidate_names
        read_as_key = [name for name in (*PROVIDERS[provider].api_key_candidate_names, *own) if "KEY" in name]
        gateways_own = os.environ.keys() - command_environment(None, {}, inherit=True).keys()
        covers = (
            dict.fromkeys((*VENDOR_KEYS, *LOGINS, *own, *gateways_own), "")
            | dict.fromkeys(LOGIN_SWITCHES, "false")
            | dict.fromkeys(read_as_key, session.api_key)
        )
        variables = {name: value for name, value in covers.items() if name in os.environ}
        if provider == "gemini":
            # For plain HTTP. The key that it exposes ends with the episode.
            variables["HARBOR_ALLOW_INSECURE_MODEL_BASE_URL"] = "true"
        return variables


def _kind_of(config: AgentConfig) -> Any:
    known = AgentFactory.registered_names()
    if ":" not in config.name and config.name not in known:
        close = get_close_matches(config.name, known)
        hint = f"Did you mean {close[0]}?" if close else f"It has {', '.join(known)}."
        raise ValueError(f"Harbor has no agent {config.name!r}. {hint}")
    kind = AgentFactory.get_agent_class_from_config(config)
    if not issubclass(kind, BaseAgent):
        raise TypeError(f"{config.name} is no agent of Harbor's: it does not subclass BaseAgent.")
    if kind.MODEL_CONNECTION is None or not kind.capabilities.base_url:
        raise ValueError(
            f"Harbor cannot give the agent {config.name} a model's URL, so it would not call the gateway. "
            "Choose one that has a MODEL_CONNECTION and the capability base_url, such as terminus-2."
        )
    return kind


def _refuse_detours(options: dict[str, Any]) -> None:
    for name, value in options.items():
        paths = [f"{name}.{key}" for key in value] if isinstance(value, dict) else [name]
        for path in paths:
            if value and path in DETOURS:
                raise ValueError(f"agent.kwargs.{path} would send calls past the session. Remove it.")


def _protocol_of(kind: Any) -> str:
    """An agent that lists none is taken to speak its default provider's."""
    spec = kind.MODEL_CONNECTION
    if spoken := spec.supported_api_formats:
        return next((protocol for protocol in PROTOCOLS if protocol in spoken), str(spoken[0]))
    native = (protocol for protocol, provider in PROTOCOLS.items() if provider == spec.default_provider)
    return next(native, "openai_chat_completions")
