"""The real harnesses: the programs start by name, and the libraries by their blocks in docs/agents.md."""

import asyncio
import os
import re
import shutil
import sys
from dataclasses import dataclass, field, replace
from pathlib import Path

from client_sdk import CommandRunner, HarnessRunner, Session, TaskResult
from client_sdk.runners import run_command
from tests.protocols.clients import call_text

ROOT = Path(__file__).parents[3]
PAGE = (ROOT / "docs/agents.md").read_text()
INSTALLED = ROOT / ".venv-harnesses"
PROGRAMS = [INSTALLED / part for part in ("node/bin", "npm/node_modules/.bin", "bin", "python/bin")]
PATH = os.pathsep.join([*map(str, PROGRAMS), os.defpath])
COMMAND = str(Path(sys.executable).with_name("rollout-gateway"))
TASK = "Keep the harbour's logbook."
SECONDS = 300


def calling(tool, parameter="command", **more):
    return lambda command: call_text(tool, **{parameter: command}, **more)


@dataclass(frozen=True)
class Harness:
    name: str
    """As the first column of the docs' table has it."""
    shell: object = None
    """Gives the call that runs a command."""
    last_call: str = ""
    """For a harness that ends on a call, and not on a reply without one."""
    asks_for_summary: str | None = None
    options: dict = field(default_factory=dict)

    def given(self, **options):
        return replace(self, options=options)

    def runner(self, workplace, grader):
        """The episode starts with a copy of the workplace's folder, and leaves its files there."""

        def setup(workdir):
            workplace.workdir = shutil.copytree(workplace.folder, workdir, dirs_exist_ok=True)

        def grade(workdir, outcome):
            shutil.copytree(workdir, workplace.folder, dirs_exist_ok=True)
            return grader(outcome)

        options = self.options | {"env": {"PATH": PATH} | self.options.get("env", {})}
        return HarnessRunner(self.name, setup=setup, grader=grade, inherit_env=False, **options)


@dataclass(frozen=True)
class Library(Harness):
    shell: object = calling("shell")
    package: str = ""
    edits: tuple = ()

    def edited(self, old, new):
        return replace(self, edits=(*self.edits, (old, new)))

    def runner(self, workplace, grader):
        script = re.search(rf"### {self.name}\n+```py\n(.*?)```", PAGE, re.DOTALL)[1]
        for old, new in self.edits:
            assert old in script
            script = script.replace(old, new)
        command = ["python", "-c", script]
        return CommandRunner(
            command, grader=grader, cwd=workplace.folder, env=workplace.env, inherit_env=False
        )


AIDER = Harness("aider")
CLAUDE_CODE = Harness("claude-code", calling("Bash"), asks_for_summary="create a detailed summary")
CLINE = Harness(
    "cline",
    lambda command: call_text("run_commands", commands=[command]),
    call_text("submit_and_exit", summary="All of it is done.", verified=True),
)
CODEX = Harness("codex", calling("exec_command", "cmd"), asks_for_summary="CONTEXT CHECKPOINT COMPACTION")
CONTINUE = Harness("continue", calling("Bash"))
COPILOT = Harness("copilot", calling("bash", description="Write"))
GEMINI_CLI = Harness("gemini-cli", calling("run_shell_command"))
GPTME = Harness("gptme", calling("shell"), call_text("complete"))
HERMES = Harness("hermes", calling("terminal"))
KILO = Harness("kilo", calling("bash"))
KIMI_CODE = Harness("kimi-code", calling("Bash"))
MINI = Harness(
    "mini-swe-agent", calling("bash"), call_text("bash", command="echo COMPLETE_TASK_AND_SUBMIT_FINAL_OUTPUT")
)
MISTRAL_VIBE = Harness("mistral-vibe", calling("bash"))
OPENCLAW = Harness("openclaw", calling("exec"))
OPENCODE = Harness("opencode", calling("bash"), asks_for_summary="Do not mention the summary process")
OPENHANDS = Harness("openhands", calling("terminal", security_risk="LOW"))
PI = Harness("pi", calling("bash"))
QWEN_CODE = Harness(
    "qwen-code", calling("run_shell_command"), asks_for_summary="produce the <state_snapshot>"
)

ADK = Library("Google ADK", package="google-adk")
AGENTS_SDK = Library("OpenAI Agents SDK", package="openai-agents")
LANGCHAIN = Library("LangChain", package="langchain")
SMOLAGENTS = Library("smolagents", package="smolagents")

EVERY = [value for value in list(globals().values()) if isinstance(value, Harness)]
BY_NAME = [harness for harness in EVERY if not isinstance(harness, Library)]


class Workplace:
    """An empty home and an empty working folder, for a program that inherits no variable."""

    def __init__(self, root):
        self.home, self.folder = root / "home", root / "work"
        self.home.mkdir()
        self.folder.mkdir()
        self.env = {"HOME": str(self.home), "PATH": PATH}

    async def run_in(self, session, harness, prompt=TASK):
        runner = harness.runner(self, lambda outcome: TaskResult(extra_info={"outcome": outcome}))
        address = Session(session.session_id, session.base_url, session.anthropic_base_url, session.api_key)
        async with asyncio.timeout(SECONDS):
            result = await runner(session=address, sample_index=0, repeat_index=0, raw_prompt=prompt)
        return result.extra_info["outcome"]

    async def run(self, *words):
        async with asyncio.timeout(SECONDS):
            return await run_command(
                [COMMAND, *words], None, cwd=self.folder, env=self.env, inherit_env=False
            )
