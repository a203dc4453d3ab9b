"""What the recipes for coding agents share: a fresh workspace for each episode, and its grading.

A task has `raw_prompt`, the `files` to start from, and `checks`: commands that must exit with 0 afterwards.
The agent runs the model's commands with your rights. A folder is no sandbox: use a container or a VM.
"""

from collections.abc import Iterator, Mapping, Sequence
from contextlib import contextmanager
from dataclasses import dataclass
from pathlib import Path
from tempfile import TemporaryDirectory

from client_sdk import Session, TaskResult
from client_sdk.runners import CommandOutcome, run_command


@dataclass
class Workspace:
    session: Session
    home: Path
    project: Path

    async def run(self, command: Sequence[str], stdin: str = "", **env: str) -> CommandOutcome:
        """With a home of its own, and none of your variables but PATH."""
        return await self._run(command, self.session, stdin, env)

    async def _run(
        self, command: Sequence[str], session: Session | None, stdin: str, env: Mapping[str, str]
    ) -> CommandOutcome:
        env = {**env, "HOME": str(self.home)}
        return await run_command(command, session, stdin=stdin, cwd=self.project, env=env, inherit_env=False)

    async def grade(self, checks: Sequence[Sequence[str]], *, finished: bool) -> TaskResult:
        """The checks get no session: what they asked of a model would be trained on."""
        passed = [(await self._run(check, None, "", {})).returncode == 0 for check in checks]
        success = bool(passed) and all(passed)
        return TaskResult(
            reward=float(success),
            accuracy=float(success),
            finished=finished,
            extra_info={"success": success, "subgoals": passed},
        )


@contextmanager
def workspace(session: Session, files: Mapping[str, str]) -> Iterator[Workspace]:
    with TemporaryDirectory(ignore_cleanup_errors=True) as home:
        project = Path(home, "project").resolve()
        project.mkdir()
        for name, text in files.items():
            path = (project / name).resolve()
            if not path.is_relative_to(project):
                raise ValueError(f"The task's file {name!r} lies outside the project")
            path.parent.mkdir(parents=True, exist_ok=True)
            path.write_text(text, encoding="utf-8")
        yield Workspace(session, Path(home), project)
