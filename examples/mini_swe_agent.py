"""mini-swe-agent on coding tasks. It needs `mini` on the PATH: uv tool install mini-swe-agent

rollout-gateway run examples/coding_tasks.jsonl examples/mini_swe_agent.py:solve -n 4 --timeout 900
"""

from coding_task import run_checks, write_files

from client_sdk import HarnessRunner, SubgoalFraction

solve = HarnessRunner(
    "mini-swe-agent",
    setup=write_files,
    grader=run_checks,
    inherit_env=False,
    reward_adapter=SubgoalFraction(),
)
