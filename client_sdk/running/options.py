"""The keyword options of sessions and episodes, checked before any work starts."""

import re
from collections.abc import Mapping, Sequence
from difflib import get_close_matches
from typing import Any, Literal, Self, TypedDict, get_args

import msgspec
from msgspec import UNSET, Struct, structs

from client_sdk.adapters import RewardAdapter
from client_sdk.advantages import require_advantage
from client_sdk.episode import Advantage, Episode
from client_sdk.records import (
    KINDS,
    METADATA_KEY,
    NEUTRAL_SAMPLING,
    AgentOptions,
    Recordable,
    Sampling,
    Select,
    SessionOptions,
    SessionRequest,
)
from client_sdk.result import finite
from client_sdk.rewards import Scorer, from_numpy, require_scorer
from client_sdk.runners.base import each_domain


class SessionKeywords(TypedDict, total=False):
    session_id: str | None
    sampling: Mapping[str, Any] | Sampling | None
    max_context_tokens: int | None
    template_kwargs: Mapping[str, Any] | None
    history: Literal["append", "template"] | None
    on_abort: Literal["resume", "fail"] | None
    cache_salt: str | None
    ttl_seconds: int | None
    metadata: Mapping[str, Any] | None
    agents: Mapping[str, Mapping[str, Any]] | None
    max_turns: int | None
    adapter: str | None
    record: Sequence[Recordable] | None
    weight_version: str | int | None


class EpisodeOptions(SessionKeywords, total=False):
    timeout: float | None
    timeout_reward: float | None
    limit_reward: float | None
    error_reward: float | None
    advantage: Advantage
    retries: int
    reward_adapter: RewardAdapter | Mapping[str, RewardAdapter] | None
    scorer: Scorer | None
    mask_unfinished_episode: bool
    select: Select


class Plan(Struct, frozen=True, kw_only=True):
    """How each episode of a call is run."""

    session: SessionOptions
    timeout: float | None = None
    timeout_reward: float | None = None
    limit_reward: float | None = None
    error_reward: float | None = None
    advantage: Advantage = "mean"
    retries: int = 0
    reward_adapter: RewardAdapter | Mapping[str, RewardAdapter] | None = None
    scorer: Scorer | None = None
    mask_unfinished_episode: bool = False
    select: Select = "used"

    @classmethod
    def of(cls, options: Mapping[str, Any]) -> Self:
        _refuse_unknown(options, EpisodeOptions.__optional_keys__)
        session = {
            name: value for name, value in options.items() if name in SessionKeywords.__optional_keys__
        }
        rest = {name: value for name, value in options.items() if name not in session}
        return cls(session=session_options(session), **rest)

    def __post_init__(self) -> None:
        if self.timeout is not None and finite(self.timeout, "timeout") <= 0:
            raise ValueError(f"timeout must be above 0 seconds, or None, not {self.timeout}")
        for name in ("timeout_reward", "limit_reward", "error_reward"):
            if (reward := getattr(self, name)) is not None:
                structs.force_setattr(self, name, finite(reward, name))
        require_advantage(self.advantage)
        if self.scorer is not None:
            require_scorer(self.scorer)
        for adapter in each_domain(self.reward_adapter):
            if isinstance(adapter, type):
                raise TypeError(f"reward_adapter must be an object, not a class. Write {adapter.__name__}().")
            if adapter is not None and not hasattr(adapter, "reward"):
                raise TypeError(f"reward_adapter must be an object with reward(result), not {adapter!r:.80}")
        require_count(self.retries, "retries", least=0)
        kinds_of(self.select)

    @property
    def has_adapter(self) -> bool:
        """Whether every turn is sampled from one."""
        agents = (self.session.agents or {"": AgentOptions()}).values()
        return all(self.session.adapter if agent.adapter is UNSET else agent.adapter for agent in agents)

    def session_for(self, episode: Episode) -> SessionOptions:
        place = {"run": episode.run_id, "sample": episode.sample_index, "repeat": episode.repeat_index}
        session = structs.replace(self.session, metadata={METADATA_KEY: place} | self.session.metadata)
        if session.session_id is None or episode.attempts == 1:
            return session
        # The agent of the lost attempt may still be calling the old one.
        return structs.replace(session, session_id=f"{session.session_id}.{episode.attempts}")


def session_options(options: Mapping[str, Any]) -> SessionOptions:
    _refuse_unknown(options, SessionKeywords.__optional_keys__)
    try:
        given = {name: value for name, value in options.items() if value is not None}
        fields = msgspec.to_builtins(given, str_keys=True, enc_hook=_builtin)
        if type(version := fields.get("weight_version")) is int:
            # As `push_weights` labels a step's weights.
            fields["weight_version"] = str(version)
        sampling = fields.get("sampling", {})
        if isinstance(sampling, dict):
            fields["sampling"] = msgspec.to_builtins(NEUTRAL_SAMPLING) | sampling
        return msgspec.convert(fields, SessionRequest, str_keys=True).options()
    except (msgspec.ValidationError, TypeError, RecursionError) as error:
        raise ValueError(f"Bad session option: {error}{_choices(error)}") from None


def kinds_of(select: str) -> tuple[str, ...]:
    if select not in KINDS:
        raise ValueError(f'select must be "main", "used" or "all", not {select!r}')
    return KINDS[select]


def require_count(value: int, name: str, least: int = 1) -> None:
    if not hasattr(value, "__index__") or value < least:
        raise ValueError(f"{name} must be a whole number of at least {least}, not {value!r}")


def _choices(error: Exception) -> str:
    """msgspec names the value that it refused, but not those that it takes."""
    refused = re.fullmatch(r"Invalid enum value .* - at `\$\.(\w+)(\[\d+\])?`", str(error))
    if refused is None:
        return ""
    kind = SessionOptions.__annotations__[refused[1]]
    if refused[2]:
        kind = get_args(kind)[0]
    return f". Choose from: {', '.join(get_args(kind))}"


def _builtin(value: object) -> object:
    return dict(value) if isinstance(value, Mapping) else from_numpy(value)


def _refuse_unknown(options: Mapping[str, Any], known: frozenset[str]) -> None:
    if unknown := options.keys() - known:
        name = min(unknown)
        raise TypeError(f"Unknown option {name!r}.{_hint(name, known)}")


def _hint(name: str, known: frozenset[str]) -> str:
    if name in Sampling.__struct_fields__:
        return f" Did you mean sampling={{{name!r}: ...}}?"
    if close := get_close_matches(name, known):
        return f" Did you mean {close[0]}?"
    return ""
