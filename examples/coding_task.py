"""Sets up and grades a coding task, for any harness.

A task has `raw_prompt`, the `files` to start from, and `checks`: commands that must exit with 0 afterwards.
The harness runs the model's commands with your rights. A folder is no sandbox: use a container or a VM.
"""

from pathlib import Path
from tempfile import TemporaryDirectory

from client_sdk import TaskResult
from client_sdk.runners import CommandOutcome, run_command


def write_files(workdir: Path, files: dict[str, str] | None = None) -> None:
    for name, text in (files or {}).items():
        path = (workdir / name).resolve()
        if not path.is_relative_to(workdir.resolve()):
            raise ValueError(f"The task's file {name!r} lies outside the project")
        path.parent.mkdir(parents=True, exist_ok=True)
        path.write_text(text, encoding="utf-8")


async def run_checks(workdir: Path, outcome: CommandOutcome, checks: list[list[str]]) -> TaskResult:
    """The checks get a home of their own, and no session: what they asked of a model would be trained on."""
    with TemporaryDirectory(ignore_cleanup_errors=True) as home:
        outcomes = [
            await run_command(check, None, cwd=workdir, env={"HOME": home}, inherit_env=False)
            for check in checks
        ]
    passed = [check.returncode == 0 for check in outcomes]
    success = bool(passed) and all(passed)
    return TaskResult(
        reward=float(success),
        accuracy=float(success),
        finished=outcome.returncode == 0,
        extra_info={"success": success, "subgoals": passed},
    )
