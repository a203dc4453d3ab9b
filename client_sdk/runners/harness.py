"""A ready-made agent program, started by its name."""

from collections.abc import Callable, Mapping
from os import PathLike
from pathlib import Path
from typing import Any

from client_sdk.adapters import RewardAdapter
from client_sdk.calling import call
from client_sdk.errors import excusing
from client_sdk.layouts import prompt_text
from client_sdk.result import TaskResult
from client_sdk.runners.base import AgentRunner
from client_sdk.runners.command import CommandRunner
from client_sdk.runners.launch import NEUTRAL_MODEL, Harness
from client_sdk.runners.process import Command, CommandOutcome, run_command


class HarnessRunner(CommandRunner):
    """Runs a harness such as "codex" on the sample's prompt, with a new home and folder for each episode.

    The harness runs any command that the model writes, with your rights and no sandbox.

    `args` are added to its command line, and `model` is the name that it asks the session for.
    `setup` gets what a runner gets and `workdir`, and fills that folder before the harness starts there.
    The other options are those of `CommandRunner`.
    """

    def __init__(
        self,
        name: str,
        *,
        args: Command = (),
        model: str = NEUTRAL_MODEL,
        setup: Callable[..., object] | None = None,
        grader: AgentRunner | Command | None = None,
        prompt_key: str | None = "raw_prompt",
        cwd: str | PathLike[str] | None = None,
        env: Mapping[str, str] | None = None,
        inherit_env: bool = True,
        reward_adapter: RewardAdapter | None = None,
    ) -> None:
        if prompt_key is None:
            raise ValueError("A harness needs a prompt. Name the sample's key that holds it.")
        if setup is not None and not callable(setup):
            raise TypeError(f"setup must be a function, not {setup!r:.80}")
        self._harness = Harness(name, args, model, env, inherit_env)
        self._setup = setup
        super().__init__(
            self._harness.recipe.command,
            grader=grader,
            prompt_key=prompt_key,
            cwd=cwd,
            env=env,
            inherit_env=inherit_env,
            reward_adapter=reward_adapter,
        )

    def _as_text(self, prompt: Any) -> str:
        if not (text := prompt_text(prompt)).strip():
            raise ValueError(f"The sample's {self.prompt_key!r} is empty, and a harness needs a prompt")
        return text

    async def _run_agent(self, arguments: dict[str, Any], prompt: str, env: dict[str, str]) -> CommandOutcome:
        session, workdir = arguments["session"], Path(env["ROLLOUT_WORKDIR"])
        if self._setup:
            with excusing():
                await call(self._setup, **arguments | {"workdir": workdir})
        folder = Path(self.cwd or workdir).resolve()
        async with self._harness.launch(session, folder, prompt) as launch:
            return await run_command(
                launch.command,
                session,
                stdin=launch.stdin,
                cwd=folder,
                env=launch.env | env,
                inherit_env=False,
            )

    async def _run_ungraded(self, arguments: dict[str, Any], prompt: str, env: dict[str, str]) -> TaskResult:
        """With no sample file or result file: the model would read the answer, and write its own reward."""
        (await self._run_agent(arguments, prompt, env)).check("harness")
        return TaskResult()
