"""An agent that is a program."""

import json
import logging
from collections.abc import Awaitable, Mapping
from os import PathLike
from pathlib import Path
from typing import Any

from msgspec import structs

from client_sdk.adapters import RewardAdapter
from client_sdk.calling import call
from client_sdk.errors import excusing
from client_sdk.formats.values import exact_sample, printable
from client_sdk.records import Session
from client_sdk.result import MAX_RESULT_BYTES, TaskResult, parse_result, require_result
from client_sdk.runners.base import OWN_ARGUMENTS, AgentRunner
from client_sdk.runners.process import (
    Command,
    CommandOutcome,
    exit_message,
    last_words,
    require_command,
    run_command,
    scratch,
)

PROMPT_FILE = "{prompt_file}"

logger = logging.getLogger(__name__)


class CommandRunner:
    """Gives the command the sample's prompt on standard input and in a file.

    The result comes from `grader`, a function or a second command, or else from the agent's own result file.
    An agent that has a grader is told of neither the sample file, which may hold the answer, nor that one.
    A grading command is not told of the session, so a judge that it calls is not the policy.
    """

    def __init__(
        self,
        command: Command,
        *,
        grader: AgentRunner | Command | None = None,
        prompt_key: str | None = "raw_prompt",
        cwd: str | PathLike[str] | None = None,
        env: Mapping[str, str] | None = None,
        inherit_env: bool = True,
        reward_adapter: RewardAdapter | None = None,
    ) -> None:
        self.command = require_command(command)
        if isinstance(grader, str):
            raise TypeError(
                f'A grader is a function, or a list such as ["python", "grade.py"], not {grader!r:.80}'
            )
        self.grader = grader if grader is None or callable(grader) else require_command(grader)
        self.prompt_key = prompt_key
        self.cwd = cwd
        self.env = dict(env or {})
        self.inherit_env = inherit_env
        self.reward_adapter = reward_adapter

    async def __call__(self, /, **arguments: Any) -> TaskResult:
        prompt = self._prompt(arguments)
        # Now, so that a sample that cannot be sent costs no run of the agent.
        sample_json = _sample_json(arguments) if isinstance(self.grader, list) else ""
        with scratch() as folder:
            workdir = Path(folder, "work")
            workdir.mkdir()
            Path(folder, "prompt.txt").write_bytes(prompt.encode())
            env = {
                "ROLLOUT_WORKDIR": str(workdir),
                "ROLLOUT_PROMPT_FILE": str(Path(folder, "prompt.txt")),
                "ROLLOUT_SAMPLE_INDEX": str(arguments["sample_index"]),
                "ROLLOUT_REPEAT_INDEX": str(arguments["repeat_index"]),
            }
            return await self._run_episode(arguments, prompt, sample_json, env)

    async def _run_episode(
        self, arguments: dict[str, Any], prompt: str, sample_json: str, env: dict[str, str]
    ) -> TaskResult:
        if self.grader is None:
            return await self._run_ungraded(arguments, prompt, env)
        outcome = await self._run_agent(arguments, prompt, env)
        grading = self._grade(self.grader, outcome, arguments, sample_json, env)
        # An agent that crashed has failed, whatever becomes of its grader.
        with excusing(outcome.returncode == 0):
            if outcome.returncode != 0:
                return await _noting_crash(grading, outcome.returncode, arguments, *self._words_of(outcome))
            return await grading

    async def _run_agent(self, arguments: dict[str, Any], prompt: str, env: dict[str, str]) -> CommandOutcome:
        return await self._run(self.command, arguments["session"], prompt, env)

    async def _run_ungraded(self, arguments: dict[str, Any], prompt: str, env: dict[str, str]) -> TaskResult:
        result = await self._report(self.command, arguments["session"], _sample_json(arguments), prompt, env)
        return result or TaskResult()

    async def _grade(
        self,
        grader: AgentRunner | Command,
        outcome: CommandOutcome,
        arguments: dict[str, Any],
        sample_json: str,
        env: dict[str, str],
    ) -> TaskResult:
        if callable(grader):
            work = {"outcome": outcome, "workdir": Path(env["ROLLOUT_WORKDIR"])}
            return require_result(await call(grader, **arguments | work), "The grader")
        env = env | {"ROLLOUT_EXIT_STATUS": str(outcome.returncode)}
        result = await self._report(grader, None, sample_json, outcome.stdout, env)
        if result is None:
            raise RuntimeError("The grader wrote no result to $ROLLOUT_RESULT_FILE")
        return result

    def _words_of(self, crashed: CommandOutcome) -> tuple[str, str]:
        """What to save of its output, and what to add to the warning."""
        output = last_words(crashed)
        return output, last_line(output)

    def _prompt(self, sample: dict[str, Any]) -> str:
        if self.prompt_key is None:
            return ""
        if sample.get(self.prompt_key) is None:
            raise ValueError(f"The sample has no {self.prompt_key!r}. Name its prompt with prompt_key.")
        (prompt,) = exact_sample({self.prompt_key: sample[self.prompt_key]}).values()
        return self._as_text(prompt)

    def _as_text(self, prompt: Any) -> str:
        """One that is not text, such as a list of messages, goes as JSON."""
        return prompt if isinstance(prompt, str) else json.dumps(prompt, ensure_ascii=False)

    async def _report(
        self, command: Command, session: Session | None, sample_json: str, stdin: str, env: dict[str, str]
    ) -> TaskResult | None:
        """A result file stands whatever the exit status: test runners exit with 1 on a reward of 0."""
        with scratch() as folder:
            sample_file, result_file = Path(folder, "sample.json"), Path(folder, "result.json")
            sample_file.write_text(sample_json)
            files = {"ROLLOUT_SAMPLE_FILE": str(sample_file), "ROLLOUT_RESULT_FILE": str(result_file)}
            outcome = await self._run(command, session, stdin, env | files)
            if not result_file.is_file():
                outcome.check("grader" if session is None else "command")
                return None
            with result_file.open("rb") as file, excusing(outcome.returncode == 0):
                return parse_result(file.read(MAX_RESULT_BYTES + 1), "$ROLLOUT_RESULT_FILE")

    async def _run(
        self, command: Command, session: Session | None, stdin: str, env: dict[str, str]
    ) -> CommandOutcome:
        filled = [word.replace(PROMPT_FILE, env["ROLLOUT_PROMPT_FILE"]) for word in require_command(command)]
        return await run_command(
            filled, session, stdin=stdin, cwd=self.cwd, env=self.env | env, inherit_env=self.inherit_env
        )


def last_line(output: str) -> str:
    return printable(output.rpartition("\n")[2][:200])


def crash_info(status: int, output: str) -> dict[str, Any]:
    """For a result's `extra_info`, where `crash_of` finds it."""
    return {"agent_exit_status": status, "agent_output": output}


def crash_of(result: TaskResult | None) -> str | None:
    """How a graded command ended, if not with status 0."""
    if result is None or "agent_exit_status" not in result.extra_info:
        return None
    info = result.extra_info
    return exit_message("agent", info["agent_exit_status"], info.get("agent_output", ""))


async def _noting_crash(
    grading: Awaitable[TaskResult], status: int, arguments: dict[str, Any], output: str, hint: str
) -> TaskResult:
    """A reward of 0 alone would not tell a broken agent from a weak policy."""
    logger.warning(
        "The agent of sample %d, repeat %d exited with status %d, and is graded all the same. %s",
        arguments["sample_index"],
        arguments["repeat_index"],
        status,
        hint,
    )
    try:
        result = await grading
    except Exception as error:
        error.add_note(f"Before that: {exit_message('agent', status, output)}")
        raise
    return structs.replace(result, extra_info=result.extra_info | crash_info(status, output))


def _sample_json(arguments: dict[str, Any]) -> str:
    sample = {key: value for key, value in arguments.items() if key not in OWN_ARGUMENTS}
    return json.dumps(exact_sample(sample))
