"""The agent that the command line of `run` names."""

import shlex
import shutil
from collections.abc import Sequence
from typing import Any

from msgspec import Struct

from client_sdk.commands.loading import REFERENCE, Loader, installed
from client_sdk.runners import AgentRunner, CommandRunner, HarborRunner, HarnessRunner, HttpRunner
from client_sdk.runners.launch import NEUTRAL_MODEL
from client_sdk.terminal import Terminal


class NamedAgent(Struct, frozen=True):
    """`words` are a function, a service or a command, or else further arguments for the harness."""

    words: Sequence[str]
    grader: str | None
    prompt_key: str
    harness: str | None
    harness_model: str | None
    harbor_agent: str | None
    harbor_env: str | None
    harbor_config: dict[str, Any] | None

    def runner(self, loader: Loader) -> AgentRunner:
        if self.harbor_agent is not None:
            return self._harbor(self.harbor_agent, loader)
        if self.harness is not None:
            return self._harness(self.harness, loader)
        if not self._is_service and not self._is_function:
            return self._command(loader)
        if self.grader:
            raise ValueError("--grader is for an agent that is a command. Use --scorer.")
        self._warn_of_prompt_key()
        if self._is_service:
            return HttpRunner(self.words[0])
        runner: AgentRunner = loader.instance(self.words[0])
        return runner

    @property
    def _is_service(self) -> bool:
        return len(self.words) == 1 and self.words[0].startswith(("http://", "https://"))

    @property
    def _is_function(self) -> bool:
        return len(self.words) == 1 and REFERENCE.fullmatch(self.words[0]) is not None

    def _command(self, loader: Loader) -> CommandRunner:
        program = self.words[0]
        if program.endswith(".py") and shutil.which(program) is None:
            raise ValueError(
                f"Cannot run {program}. For a function in it, use {program}:FUNCTION. "
                f"For a script, use: -- python {shlex.join(self.words)}"
            )
        return CommandRunner(installed(self.words), **self._command_options(loader))

    def _harness(self, name: str, loader: Loader) -> HarnessRunner:
        # Most harnesses would take any other first word for their prompt.
        if self.words and not self.words[0].startswith("-"):
            raise ValueError(
                f"Give either --harness or {self.words[0]}, not both. "
                "Words for the harness start with an option, as in: -- --max-turns 20"
            )
        model = self.harness_model or NEUTRAL_MODEL
        return HarnessRunner(name, args=self.words, model=model, **self._command_options(loader))

    def _harbor(self, name: str, loader: Loader) -> HarborRunner:
        if self.grader:
            raise ValueError("--grader is not for Harbor, where the task's verifier grades. Use --scorer.")
        self._warn_of_prompt_key()
        environment = self.harbor_env and _name_or_class(self.harbor_env, loader)
        return HarborRunner(_name_or_class(name, loader), environment, config=self.harbor_config)

    def _warn_of_prompt_key(self) -> None:
        if self.prompt_key != "raw_prompt":
            Terminal(stderr=True).say(
                "--prompt-key is ignored: it is for a command or a --harness. "
                "This agent reads the task's keys under their own names.",
                "yellow",
            )

    def _command_options(self, loader: Loader) -> dict[str, Any]:
        return {"grader": loader.grader(self.grader), "prompt_key": self.prompt_key or None}


def _name_or_class(text: str, loader: Loader) -> Any:
    return loader.load(text) if REFERENCE.fullmatch(text) else text
