"""What a trial that has ended means for its episode."""

import logging
import re
from typing import Any

from harbor.agents.installed import base as installed
from harbor.models.trial.error_policy import ERROR_POLICIES, ErrorPolicyOverride
from harbor.trial.errors import AgentTimeoutError
from harbor.trial.trial import Trial

from client_sdk.calling import OutOfTime
from client_sdk.errors import InfrastructureError, SetupError
from client_sdk.records import Session
from client_sdk.result import TaskResult
from client_sdk.runners.command import crash_info, last_line
from client_sdk.runners.faults import is_infrastructure
from client_sdk.runners.harbor.probes import is_slow_command

# Harbor names a failed command's error after words in its output, which the policy can print,
# and grades only some. A timeout has a reward of its own, so the verifier's would go unused.
GRADING = {
    name: ErrorPolicyOverride(should_grade=True)
    for name, kind in vars(installed).items()
    if isinstance(kind, type) and issubclass(kind, installed.NonZeroAgentExitCodeError)
} | {
    kind.__name__: ErrorPolicyOverride(should_grade=False)
    for kind in (AgentTimeoutError, InfrastructureError, SetupError)
}

logger = logging.getLogger(__name__)


class VerifierFailed(InfrastructureError):
    """The policy may be behind it, but that cannot be told."""


def result_of(trial: Trial, agent_errors: list[Exception], session: Session) -> TaskResult:
    """`agent_errors` are those that ended the agent, at most one for each step of the task."""
    logs = logs_of(trial)
    for error in agent_errors:
        if isinstance(error, AgentTimeoutError):
            is_command = is_slow_command(trial.agent_environment, error)
            raise OutOfTime(f"{'A command of the agent ran out of time' if is_command else error}. {logs}")
        if _is_outage(error, session):
            raise cut_off(trial, error)
    rewards = _rewards(trial.result, agent_errors, logs)
    extra_info: dict[str, Any] = {"trial_dir": str(trial.paths.trial_dir)}
    if agent_errors:
        output = _described(agent_errors[-1])
        extra_info |= crash_info(_exit_status(agent_errors[-1]), output)
        logger.warning("The agent failed, and is graded all the same. %s %s", last_line(output), logs)
    name = next(iter(rewards)) if len(rewards) == 1 else "reward"
    try:
        return TaskResult(reward=rewards.pop(name, None), metrics=rewards, extra_info=extra_info)
    except (ValueError, OverflowError) as error:
        raise VerifierFailed(f"The verifier's numbers cannot be used: {error}\n{logs}") from None


def _rewards(result: Any, agent_errors: list[Exception], logs: str) -> dict[str, float]:
    """Harbor's mean over steps leaves out one whose verifier failed, and so would flatter the policy."""
    for part in (*(result.step_results or []), result):
        if part.verifier_result is None or not part.verifier_result.rewards:
            cause = _cause(part.exception_info or result.exception_info, agent_errors)
            if part.verifier:
                raise VerifierFailed(f"The verifier failed. {cause}\n{logs}")
            raise InfrastructureError(f"The sandbox or the agent's installation failed. {cause}\n{logs}")
    return dict(result.verifier_result.rewards)


def _cause(failure: Any, agent_errors: list[Exception]) -> str:
    if failure is None:
        return "It gave no number."
    if failure.exception_message in map(str, agent_errors):
        return "Harbor kept only the agent's earlier error, so see verifier/test-stdout.txt."
    return f"{failure.exception_type}: {failure.exception_message.strip()[-2000:]}"


def _is_outage(error: Exception, session: Session) -> bool:
    if isinstance(error, installed.NonZeroAgentExitCodeError):
        return False
    policy = ERROR_POLICIES.get(type(error).__name__)
    return is_infrastructure(error, session) or (policy is not None and not policy.should_grade)


def _exit_status(error: Exception) -> int:
    """An agent that is no command gets Python's own status for an error."""
    status = re.match(r"Command failed \(exit (-?\d+)\)", str(error))
    return int(status[1]) if status else 1


def logs_of(trial: Trial) -> str:
    return f"Harbor's logs are in {trial.paths.trial_dir}"


def cut_off(trial: Trial, error: Exception) -> InfrastructureError:
    return InfrastructureError(f"The agent was cut off. {_described(error)}\n{logs_of(trial)}")


def _described(error: Exception) -> str:
    return f"{type(error).__name__}: {str(error).strip()[-2000:]}"
