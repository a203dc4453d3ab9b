"""Runs agents against a rollout gateway, and gives their episodes to a trainer."""

from client_sdk.adapters import RewardAdapter, SubgoalFraction, SubgoalLadder
from client_sdk.batch import Batch
from client_sdk.blocking import SyncGatewayClient
from client_sdk.client import GatewayClient
from client_sdk.episode import Episode, Group, mixed_rewards
from client_sdk.errors import (
    BatchFailed,
    FormatError,
    GatewayRefusal,
    InfrastructureError,
    RolloutError,
    SamplesExhausted,
    SetupError,
)
from client_sdk.formats.tasks import load_tasks
from client_sdk.records import Session, Trajectory
from client_sdk.result import TaskResult
from client_sdk.rewards import compute_score
from client_sdk.runners import AgentRunner, CommandRunner, HarborRunner, HarnessRunner, HttpRunner, RayRunner
from client_sdk.running.buffer import Buffer, SyncBuffer
from client_sdk.teacher import score_tokens

__all__ = [
    "AgentRunner",
    "Batch",
    "BatchFailed",
    "Buffer",
    "CommandRunner",
    "Episode",
    "FormatError",
    "GatewayClient",
    "GatewayRefusal",
    "Group",
    "HarborRunner",
    "HarnessRunner",
    "HttpRunner",
    "InfrastructureError",
    "RayRunner",
    "RewardAdapter",
    "RolloutError",
    "SamplesExhausted",
    "Session",
    "SetupError",
    "SubgoalFraction",
    "SubgoalLadder",
    "SyncBuffer",
    "SyncGatewayClient",
    "TaskResult",
    "Trajectory",
    "compute_score",
    "load_tasks",
    "mixed_rewards",
    "score_tokens",
]
