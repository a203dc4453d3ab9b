"""The records that travel between the gateway and the SDK."""

from collections.abc import Mapping
from functools import cached_property
from typing import TYPE_CHECKING, Annotated, Any, Literal

import msgspec
import numpy as np
from msgspec import UNSET, Meta, Struct, UnsetType, field, structs
from numpy.typing import NDArray

from client_sdk.blobs import Blobs, ImageSpan, PackedExperts, RowImage, StoredExperts
from client_sdk.columns import COLUMNS, ID_DTYPE, SAMPLING_MASK, TEACHER_LOGPROBS, as_fields, columns_of
from client_sdk.deferred import Deferred

SCHEMA_VERSION = 1
BEYOND_TEXT_SCHEMA_VERSION = 2
"""Of rows with more than ids, masks and logprobs, which an SDK of the first would drop in silence."""
MAX_STOP_STRINGS = 32
ANY_AGENT = "*"
METADATA_KEY = "rollout_gateway"
"""Where a session's metadata says which run, sample and repeat it belongs to."""
INFRASTRUCTURE_CAUSES = frozenset({"engine", "store", "capacity", "mismatch"})
"""Of incidents. The others are the agent's own doing, or can be."""
FAULT_HEADER = "x-rollout-fault"
"""Is `agent` on a 429 or a 503 that the session's own flood of requests has brought about."""

Status = Literal["active", "finalized", "aborted"]
Kind = Literal["main", "branch", "superseded", "frozen"]
Select = Literal["main", "used", "all"]
FinishReason = Literal["stop", "tool_calls", "length"]
ForkCause = Literal[
    "repeat", "agent", "tools", "template_kwargs", "system_prompt", "reply", "message", "template"
]
Recordable = Literal["routed_experts", "sampling_mask"]
Limit = Literal["context_overflow", "max_turns"]

KINDS = {"main": ("main",), "used": ("main", "branch"), "all": ("main", "branch", "superseded", "frozen")}
WAITED_FOR_ENGINE = "waited_for_engine"
"""The note on a turn that had to wait for a worker to come back."""
UNSELECTED = "unselected"
"""The reason for which the tokens of the rows that `select` leaves out are dropped."""

Count = Annotated[int, Meta(ge=1, le=2**31 - 1)]
Penalty = Annotated[float, Meta(ge=-2, le=2)]
StopString = Annotated[str, Meta(min_length=1, max_length=256)]
AgentName = Annotated[str, Meta(min_length=1, max_length=256)]
AdapterName = Annotated[str, Meta(min_length=1, max_length=256)]
SessionId = Annotated[str, Meta(pattern=r"^[A-Za-z0-9][A-Za-z0-9_.-]{0,127}$(?!\n)")]


class Sampling(Struct, frozen=True, kw_only=True, omit_defaults=True):
    """How to sample. `None` leaves a value unset; a `top_k` of -1 or 0 turns it off."""

    temperature: Annotated[float, Meta(ge=0, le=100)] | None = None
    top_p: Annotated[float, Meta(gt=0, le=1)] | None = None
    top_k: Annotated[int, Meta(ge=-1, le=2**30)] | None = None
    min_p: Annotated[float, Meta(ge=0, le=1)] | None = None
    frequency_penalty: Penalty | None = None
    presence_penalty: Penalty | None = None
    repetition_penalty: Annotated[float, Meta(gt=0, le=2)] | None = None
    max_tokens: Count | None = None
    stop: Annotated[tuple[StopString, ...], Meta(max_length=MAX_STOP_STRINGS)] | None = None
    logit_bias: dict[int, Annotated[float, Meta(ge=-100, le=100)]] | None = None
    seed: Annotated[int, Meta(ge=-(2**63), le=2**63 - 1)] | None = None


NEUTRAL_SAMPLING = Sampling(
    temperature=1.0,
    top_p=1.0,
    top_k=-1,
    min_p=0.0,
    frequency_penalty=0.0,
    presence_penalty=0.0,
    repetition_penalty=1.0,
    logit_bias={},
)
"""The model's own distribution, which is the one that trainers score tokens under."""


class AgentOptions(Struct, frozen=True, kw_only=True, omit_defaults=True):
    """For the requests whose `model` is this agent's name."""

    train: bool = True
    sampling: Sampling = Sampling()
    """Laid over the session's."""
    adapter: AdapterName | UnsetType | None = UNSET
    """In place of the session's. `None` is the base model."""


class SessionOptions(Struct, frozen=True, kw_only=True, omit_defaults=True):
    """As they are stored. Keys that a later release has added are passed over."""

    session_id: SessionId | None = None
    sampling: Sampling = Sampling()
    max_context_tokens: Count | None = None
    template_kwargs: dict[str, Any] = {}
    history: Literal["append", "template"] = "append"
    on_abort: Literal["resume", "fail"] = "resume"
    cache_salt: Annotated[str, Meta(min_length=1, max_length=128)] | None = None
    ttl_seconds: Count = 6 * 3600
    metadata: dict[str, Any] = {}
    agents: Mapping[str, AgentOptions] | None = None
    max_turns: Count | None = None
    adapter: AdapterName | None = None
    record: tuple[Recordable, ...] = ()
    weight_version: Annotated[str, Meta(min_length=1, max_length=256)] | None = None
    """The label of the oldest weights that may sample."""


class SamplingRequest(Sampling, frozen=True, forbid_unknown_fields=True):
    """`Sampling`, as a caller gives it."""

    def values(self) -> Sampling:
        return Sampling(**structs.asdict(self))


class AgentRequest(AgentOptions, frozen=True, kw_only=True, forbid_unknown_fields=True):
    """An entry of `agents`, as a caller gives it."""

    sampling: SamplingRequest = SamplingRequest()

    def options(self) -> AgentOptions:
        return AgentOptions(train=self.train, sampling=self.sampling.values(), adapter=self.adapter)


class SessionRequest(SessionOptions, frozen=True, kw_only=True, forbid_unknown_fields=True):
    """The body of `POST /sessions`. An unknown key is the caller's mistake, and is refused."""

    sampling: SamplingRequest = SamplingRequest()
    agents: Annotated[dict[AgentName, AgentRequest], Meta(min_length=1, max_length=64)] | None = None

    def options(self) -> SessionOptions:
        fields = structs.asdict(self)
        fields["sampling"] = self.sampling.values()
        if self.agents:
            fields["agents"] = {name: agent.options() for name, agent in self.agents.items()}
        return SessionOptions(**fields)


class Session(Struct, frozen=True):
    """Where an agent reaches its session."""

    session_id: str
    base_url: str
    anthropic_base_url: str
    api_key: str

    @property
    def gemini_base_url(self) -> str:
        """The same root: these clients too add the API's version themselves."""
        return self.anthropic_base_url


class SessionSummary(Struct):
    session_id: str
    status: Status
    created_at: float
    turns: int
    context_tokens: int
    sampled_tokens: int
    forks: int
    metadata: dict[str, Any]
    vocabulary_id: str | None = None
    """Names the vocabulary that its ids belong to. `None` from an earlier release."""
    incident_records: int = 0
    """How many are stored, also of those made good since. Only its rows say which incidents stand."""


class SessionPage(Struct):
    sessions: list[SessionSummary]
    next_cursor: str | None


class VersionSpan(Struct, frozen=True):
    """The tokens from `start` up to `end` came from the weights labelled `version`."""

    version: str
    start: int
    end: int


class Fork(Struct, frozen=True):
    """Why a turn does not continue the row of the turn `other_id`: the first thing that differs."""

    cause: ForkCause
    other_id: str
    message_index: int | None = None
    before: str = ""
    after: str = ""
    # Released SDKs refuse a cause that they do not know, so these say the rest. Their gateways send none.
    change: str | None = None
    """What the agent did, such as `edited` or `dropped`. With `new`, there is nothing to compare it with."""
    old_messages: int = 0
    """How many messages `before` stands for."""
    new_messages: int = 0
    compared_id: str | None = None
    """The compared conversation's latest turn, where not every row with `other_id` need hold `before`."""


class _NamedTurnFields(Struct, kw_only=True):
    """Given by name, so that the other fields of a turn keep their places."""

    adapter: str | None = None


class RecordedTurn(_NamedTurnFields):
    """One model reply. Offsets are within its row's `response_ids`."""

    id: str
    parent_id: str | None
    start: int
    end: int
    finish_reason: FinishReason
    weight_versions: list[VersionSpan]
    sampling: Sampling
    notes: tuple[str, ...] = ()
    fork: Fork | None = None
    # Turns and batches that an earlier release recorded lack the rest.
    message_index: int | None = None
    """Of the reply, in its row's `messages`."""
    began_at: float | None = None
    """Unix time."""
    seconds: float | None = None
    cached_tokens: int | None = None


class TurnSpan(RecordedTurn):
    """A turn as the SDK holds it, with what it earned."""

    reward: float | None = None
    advantage: float | None = None


def own_turn(recorded: RecordedTurn) -> TurnSpan:
    """A copy that no other row shares."""
    turn = TurnSpan(**structs.asdict(recorded))
    turn.weight_versions = list(recorded.weight_versions)
    return turn


class Trajectory(Struct, kw_only=True, dict=True):
    """One row to train on. The last four fields are the SDK's: the gateway never sends them."""

    prompt_ids: list[int]
    response_ids: list[int]
    response_mask: list[int]
    response_logprobs: list[float]
    num_turns: int
    kind: Kind
    messages: list[dict[str, Any]]
    turns: list[TurnSpan]
    columns: dict[str, list[Any]] = {}
    agent: str | None = None
    images: list[RowImage] = []
    packed_experts: PackedExperts | None = field(default=None, name="routed_experts")
    stray_placeholder: bool = False
    """The model sampled an image's placeholder id, which a trainer would take for part of an image."""
    tools: list[dict[str, Any]] | None = None
    """The schemas that the model saw, as chat templates take them. `None` from a release that kept none."""
    finished: bool | None = None
    reward_score: float | None = None
    reward_metrics: dict[str, float] = {}
    advantage: float | None = None

    if not TYPE_CHECKING:

        def __post_init__(self) -> None:
            """It may be made from `structs.asdict` of a row whose fields are yet to be built."""
            for name, value in structs.asdict(self).items():
                if isinstance(value, Deferred):
                    setattr(self, name, value.keep())

        def __setattr__(self, name: str, value: object) -> None:
            """Its dict is only for `sampling_mask`. No export would read any other name that is set there."""
            if name not in self.__struct_fields__:
                raise AttributeError(f"A Trajectory has no field {name!r} to set.")
            vars(self).clear()
            super().__setattr__(name, value)

    @property
    def routed_experts(self) -> NDArray[np.integer] | None:
        """Of every token but the last, the prompt's too: [tokens - 1, layers, experts a token]. Read-only."""
        return None if self.packed_experts is None else self.packed_experts.array()

    @cached_property
    def sampling_mask(self) -> NDArray[np.object_] | None:
        """For each response token, an array of the ids that it was drawn from. Empty if it is not trained."""
        if (sets := self.columns.get(SAMPLING_MASK.name)) is None:
            return None
        return np.fromiter((np.array(ids, ID_DTYPE) for ids in sets), object, len(sets))

    @property
    def teacher_logprobs(self) -> list[float] | None:
        """As `response_logprobs`, from `score_tokens`."""
        return self.columns.get(TEACHER_LOGPROBS.name)


class PackedRow(Struct, kw_only=True, omit_defaults=True):
    """A row as msgpack carries it: little-endian int32 ids, and each column in its own type."""

    prompt_ids: bytes
    response_ids: bytes
    response_mask: bytes
    response_logprobs: bytes
    num_turns: int
    kind: Kind
    messages: list[dict[str, Any]]
    turns: list[RecordedTurn]
    columns: dict[str, bytes] = {}
    agent: str | None = None
    images: list[ImageSpan] = []
    routed_experts: StoredExperts | None = None
    stray_placeholder: bool = False
    tools: bytes = b"null"
    """JSON, since a schema may hold an integer that is too large for msgpack."""

    def arrays(self) -> dict[str, Any]:
        """The fields that are packed as bytes, as lists."""
        names = ("prompt_ids", "response_ids")
        ids = {name: np.frombuffer(getattr(self, name), ID_DTYPE).tolist() for name in names}
        # A later gateway may send a column that this SDK cannot have asked for.
        known = structs.replace(
            self, columns={name: self.columns[name] for name in self.columns if name in COLUMNS}
        )
        columns = {column: column.unpack(packed) for column, packed in columns_of(known).items()}
        return {**ids, **as_fields(columns), "tools": msgspec.json.decode(self.tools)}

    def unpack(self, blobs: Blobs | None = None) -> Trajectory:
        fields, blobs = structs.asdict(self) | self.arrays(), blobs or {}
        fields["images"] = [image.filled(blobs) for image in self.images]
        fields["packed_experts"] = (experts := fields.pop("routed_experts")) and experts.filled(blobs)
        fields["turns"] = list(map(own_turn, self.turns))
        # A deep copy, since rows that are built from one tree share their messages.
        fields["messages"] = msgspec.to_builtins(self.messages)
        return Trajectory(**fields)


class SessionRows(Struct):
    """The answer to finalize. `dropped` counts, by reason, sampled tokens that no row trains."""

    schema_version: int
    session_id: str
    model: str
    trajectories: list[PackedRow]
    dropped: dict[str, int]
    incidents: dict[str, int] = {}
    """By cause, the requests that failed and have not been made good since."""
    limit: Limit | None = None
    """The one for which the last request was refused."""
    main_guessed: bool = False
    blobs: dict[str, bytes] = {}
    """What the rows name by digest."""


class Vocabulary(Struct):
    """The text of each token id, so that rows can be shown where there is no tokenizer."""

    pieces: dict[int, str] = {}
    special_ids: list[int] = []
