"""mini-swe-agent as a runner. It needs `mini` on the PATH: pipx install mini-swe-agent

rollout-gateway run examples/coding_tasks.jsonl examples/mini_swe_agent.py:solve -n 4 --timeout 900
"""

import json

from coding_task import workspace

from client_sdk import InfrastructureError, Session, SubgoalFraction, TaskResult

COMMAND = ["mini", "--model=openai/policy", "--yolo", "--exit-immediately"]
SETTINGS = {
    "MSWEA_CONFIGURED": "true",
    "MSWEA_COST_TRACKING": "ignore_errors",
    "LITELLM_LOCAL_MODEL_COST_MAP": "True",
}
# Any other ending is an error of the set-up, which must not cost the policy reward.
POLICY_ENDINGS = ("Submitted", "LimitsExceeded", "ContextWindowExceededError", "RepeatedFormatError")


async def solve(
    *, session: Session, raw_prompt: str, checks: list[list[str]], files: dict[str, str] | None = None
) -> TaskResult:
    with workspace(session, files or {}) as space:
        record = space.home / "trajectory.json"
        outcome = await space.run([*COMMAND, f"--task={raw_prompt}", f"--output={record}"], **SETTINGS)
        if not record.exists():
            outcome.check()
        ending = json.loads(record.read_text())["info"]["exit_status"]
        if ending not in POLICY_ENDINGS:
            raise InfrastructureError(f"mini-swe-agent ended with {ending}")
        return await space.grade(checks, finished=ending == "Submitted")


solve.reward_adapter = SubgoalFraction()  # type: ignore[attr-defined]
