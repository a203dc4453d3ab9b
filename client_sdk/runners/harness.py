"""A ready-made agent program, started by its name."""

import re
from collections.abc import Callable, Mapping
from pathlib import Path
from typing import Any

from client_sdk.adapters import RewardAdapter
from client_sdk.calling import call
from client_sdk.errors import excusing
from client_sdk.layouts import prompt_text
from client_sdk.result import TaskResult
from client_sdk.runners.base import AgentRunner
from client_sdk.runners.command import CommandRunner
from client_sdk.runners.launch import NEUTRAL_MODEL, Launcher
from client_sdk.runners.process import Command, CommandOutcome, exit_message, run_command
from client_sdk.runners.watching import end_marked

TERMINAL_CODE = re.compile(r"\x1b\[[0-9;?]*[A-Za-z]")


class HarnessRunner(CommandRunner):
    """Runs a harness such as "codex" on the sample's prompt, with a new home and folder for each episode.

    The harness runs any command that the model writes, with your rights and no sandbox.

    `args` are added to its command line, and `model` is the name that it asks the session for.
    `setup` gets what a runner gets and `workdir`, and fills that folder before the harness starts there.
    The other options are those of `CommandRunner`, but for `cwd`.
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
        env: Mapping[str, str] | None = None,
        inherit_env: bool = True,
        reward_adapter: RewardAdapter | None = None,
    ) -> None:
        if prompt_key is None:
            raise ValueError("A harness needs a prompt. Name the sample's key that holds it.")
        if setup is not None and not callable(setup):
            raise TypeError(f"setup must be a function, not {setup!r:.80}")
        self._launcher = Launcher(name, args, model, env, inherit_env)
        self.setup = setup
        super().__init__(
            self._launcher.recipe.command,
            grader=grader,
            prompt_key=prompt_key,
            env=env,
            inherit_env=inherit_env,
            reward_adapter=reward_adapter,
        )

    def _prompt(self, sample: dict[str, Any]) -> str:
        with excusing():
            return super()._prompt(sample)

    def _as_text(self, prompt: Any) -> str:
        if not (text := prompt_text(prompt)).strip():
            raise ValueError(f"The sample's {self.prompt_key!r} is empty, and a harness needs a prompt")
        self._launcher.require_passable(text)
        return text

    def _words_of(self, crashed: CommandOutcome) -> tuple[str, str]:
        return _last_words(crashed), "Its output is in the episode's agent_output, which `show` prints."

    async def _run_episode(
        self, arguments: dict[str, Any], prompt: str, sample_json: str, env: dict[str, str]
    ) -> TaskResult:
        """The grader may want a server that the model has started. The next episode must not find it."""
        try:
            return await super()._run_episode(arguments, prompt, sample_json, env)
        finally:
            with excusing():
                # Not by the session's id, which several harnesses may share.
                await end_marked("ROLLOUT_WORKDIR", env["ROLLOUT_WORKDIR"])

    async def _run_agent(self, arguments: dict[str, Any], prompt: str, env: dict[str, str]) -> CommandOutcome:
        session, workdir = arguments["session"], Path(env["ROLLOUT_WORKDIR"])
        if self.setup:
            with excusing():
                await call(self.setup, **arguments | {"workdir": workdir})
        folder = workdir.resolve()
        async with self._launcher.launch(session, folder, prompt) as launch:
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
        outcome = await self._run_agent(arguments, prompt, env)
        if outcome.returncode != 0:
            raise RuntimeError(exit_message("harness", outcome.returncode, _last_words(outcome)))
        return TaskResult()


def _last_words(outcome: CommandOutcome) -> str:
    """Harnesses give the cause on either stream, and seldom on its last line."""
    ends = [TERMINAL_CODE.sub("", text).strip()[-1000:] for text in (outcome.stdout, outcome.stderr)]
    return "\n".join(filter(None, ends))
