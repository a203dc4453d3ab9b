"""The real harnesses, each started by its block in docs/agents.md."""

import asyncio
import os
import re
import signal
import sys
from contextlib import suppress
from dataclasses import dataclass, replace
from pathlib import Path

ROOT = Path(__file__).parents[3]
INSTALLED = ROOT / ".venv-harnesses"
COMMAND = str(Path(sys.executable).with_name("rollout-gateway"))
TASK = "Keep the harbour's logbook."


@dataclass(frozen=True)
class Harness:
    name: str
    shell: tuple = ("shell", "command")
    """The tool that runs a command, and its parameter."""
    last_command: str | None = None
    """For a harness that ends on a command, and not on a reply without one."""
    asks_for_summary: str | None = None
    edits: tuple = ()

    def edited(self, old, new):
        return replace(self, edits=(*self.edits, (old, new)))

    def command(self):
        page = (ROOT / "docs/agents.md").read_text()
        language, script = re.search(rf"### {self.name}\n+```(sh|py)\n(.*?)```", page, re.DOTALL).groups()
        for old, new in self.edits:
            assert old in script
            script = script.replace(old, new)
        return ["sh" if language == "sh" else "python", "-c", script]


CLAUDE_CODE = Harness("Claude Code", ("Bash", "command"), asks_for_summary="create a detailed summary")
CODEX = Harness("Codex", ("exec_command", "cmd"), asks_for_summary="CONTEXT CHECKPOINT COMPACTION")
OPENCODE = Harness("opencode", ("bash", "command"), asks_for_summary="anchored summary")
QWEN_CODE = Harness(
    "Qwen Code", ("run_shell_command", "command"), asks_for_summary="produce the <state_snapshot>"
)
MINI = Harness("mini-swe-agent", ("bash", "command"), "echo COMPLETE_TASK_AND_SUBMIT_FINAL_OUTPUT")
AGENTS_SDK = Harness("OpenAI Agents SDK")
LANGCHAIN = Harness("LangChain")
SMOLAGENTS = Harness("smolagents")


@dataclass
class Outcome:
    status: int
    output: str


class Workplace:
    """An empty home and an empty working folder, for a program that inherits no variable."""

    def __init__(self, root):
        self.home, self.folder, self.log = root / "home", root / "work", root / "output.txt"
        self.home.mkdir()
        self.folder.mkdir()

    async def run_in(self, session, harness, context=131072):
        variables = {
            "OPENAI_BASE_URL": session.base_url,
            "OPENAI_API_KEY": session.api_key,
            "ANTHROPIC_BASE_URL": session.anthropic_base_url,
            "ANTHROPIC_API_KEY": session.api_key,
        }
        return await self.run(harness.command(), CONTEXT=str(context), **variables)

    async def run(self, command, **variables):
        programs = [INSTALLED / part for part in ("node/bin", "npm/node_modules/.bin", "python/bin")]
        path = os.pathsep.join([*map(str, programs), os.defpath])
        environment = {"HOME": str(self.home), "PATH": path, "TASK": TASK, "CONTEXT": "131072"} | variables
        with self.log.open("wb") as log:
            process = await asyncio.create_subprocess_exec(
                *command,
                env=environment,
                cwd=self.folder,
                stdin=asyncio.subprocess.DEVNULL,
                stdout=log,
                stderr=log,
                start_new_session=True,
            )
        try:
            status = await asyncio.wait_for(process.wait(), 300)
        finally:
            with suppress(ProcessLookupError):
                os.killpg(process.pid, signal.SIGKILL)
        return Outcome(status, self.log.read_text(errors="replace")[-4000:])
