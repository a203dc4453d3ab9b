"""Claude Code as a runner. It needs `claude` on the PATH: npm install -g @anthropic-ai/claude-code

rollout-gateway run examples/coding_tasks.jsonl examples/claude_code.py:solve -n 4 --timeout 900
"""

import json

from coding_task import workspace

from client_sdk import InfrastructureError, Session, SubgoalFraction, TaskResult

CONTEXT_TOKENS = 131_072  # At most the gateway's own, so that Claude Code compacts in time.
TOOLS = "Bash,Read,Edit,Write"
COMMAND = [
    "claude",
    "-p",
    "--output-format=json",
    "--max-turns=50",
    f"--tools={TOOLS}",
    f"--allowedTools={TOOLS}",
]
SETTINGS = {
    # A vendor's model name would change the prompt, the tools and the limits.
    "ANTHROPIC_MODEL": "policy",
    "ANTHROPIC_DEFAULT_HAIKU_MODEL": "policy",
    "CLAUDE_CODE_MAX_CONTEXT_TOKENS": str(CONTEXT_TOKENS),
    "CLAUDE_CODE_MAX_OUTPUT_TOKENS": "8192",
    "CLAUDE_CODE_DISABLE_NONESSENTIAL_TRAFFIC": "1",
    "CLAUDE_CODE_ATTRIBUTION_HEADER": "0",
    # Tool search changes the tools in mid-episode, which forks the session.
    "ENABLE_TOOL_SEARCH": "false",
}


async def solve(
    *, session: Session, raw_prompt: str, checks: list[list[str]], files: dict[str, str] | None = None
) -> TaskResult:
    with workspace(session, files or {}) as space:
        outcome = await space.run(COMMAND, raw_prompt, **SETTINGS)
        if not outcome.stdout.startswith("{"):
            outcome.check()
        report = json.loads(outcome.stdout)
        # A 400 is an overflow of the context, which is the policy's doing. No other error may cost it reward.
        if report.get("terminal_reason") == "api_error" and report.get("api_error_status") != 400:
            raise InfrastructureError(report.get("result"))
        return await space.grade(checks, finished=not report["is_error"])


solve.reward_adapter = SubgoalFraction()  # type: ignore[attr-defined]
