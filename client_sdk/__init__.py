"""Runs agents against a rollout gateway, and gives their episodes to a trainer."""

from client_sdk.adapters import RewardAdapter, SubgoalFraction, SubgoalLadder
from client_sdk.batch import Batch
from client_sdk.episode import Episode, Group, mixed_rewards
from client_sdk.errors import BatchFailed, FormatError, GatewayRefusal, InfrastructureError, RolloutError
from client_sdk.records import Session, Trajectory
from client_sdk.result import TaskResult
from client_sdk.rewards import compute_score

__all__ = [
    "Batch",
    "BatchFailed",
    "Episode",
    "FormatError",
    "GatewayRefusal",
    "Group",
    "InfrastructureError",
    "RewardAdapter",
    "RolloutError",
    "Session",
    "SubgoalFraction",
    "SubgoalLadder",
    "TaskResult",
    "Trajectory",
    "compute_score",
    "mixed_rewards",
]
