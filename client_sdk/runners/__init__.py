"""Runners for agents that are not a Python function in this process."""

from client_sdk.runners.base import AgentRunner
from client_sdk.runners.command import CommandRunner
from client_sdk.runners.harbor import HarborRunner
from client_sdk.runners.harness import HarnessRunner
from client_sdk.runners.http import HttpRunner
from client_sdk.runners.process import CommandOutcome, run_command
from client_sdk.runners.ray import RayRunner

__all__ = [
    "AgentRunner",
    "CommandOutcome",
    "CommandRunner",
    "HarborRunner",
    "HarnessRunner",
    "HttpRunner",
    "RayRunner",
    "run_command",
]
