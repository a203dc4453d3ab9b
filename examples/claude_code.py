"""Claude Code on coding tasks. It needs `claude` on the PATH: npm install -g @anthropic-ai/claude-code

rollout-gateway run examples/coding_tasks.jsonl examples/claude_code.py:solve -n 4 --timeout 900
"""

from coding_task import run_checks, write_files

from client_sdk import HarnessRunner, SubgoalFraction

solve = HarnessRunner(
    "claude-code",
    args=["--max-turns=50"],
    setup=write_files,
    grader=run_checks,
    inherit_env=False,
    reward_adapter=SubgoalFraction(),
)
