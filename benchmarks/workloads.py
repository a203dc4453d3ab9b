"""What the benchmark's agents and its model say. The same on every run with one Python version."""

import json
import sysconfig
from dataclasses import dataclass
from functools import cache
from pathlib import Path

from tools.support.gateway import tokenizer_of
from tools.support.recording import Mixture

MODEL = "qwen2_5"
MIXTURE = Mixture(layers=48, per_token=8, experts=128)
"""That of Qwen3-30B-A3B."""
STOP = "<|im_end|>"
TOOL_NAMES = ["bash", "read", "write", "edit", "search", "list", "test", "submit"]


@dataclass(frozen=True)
class Workload:
    name: str
    sessions: int
    turns: int
    reply_tokens: int
    tools: bool = True
    stream: bool = False

    def opening(self, session):
        task = {
            "role": "user",
            "content": f"Task {session}: find out why the nightly build fails, and fix it.",
        }
        return [{"role": "system", "content": source_text()[:8192]}, task] if self.tools else [task]

    def tool_schemas(self):
        text = {"type": "string", "description": "What the tool should work on, relative to the repository."}
        parameters = {
            "type": "object",
            "properties": {"command": text, "path": text},
            "required": ["command"],
        }
        functions = [
            {
                "name": name,
                "description": f"The {name} tool. " + "It acts on the repository. " * 6,
                "parameters": parameters,
            }
            for name in TOOL_NAMES
        ]
        return [{"type": "function", "function": function} for function in functions] if self.tools else []

    def observation(self, session, turn):
        """About 1,000 tokens of source code that no other turn has, or a sentence."""
        if not self.tools:
            return f"That was step {turn} of task {session}. What comes next?"
        start = (session * self.turns + turn) * 4999 % (len(source_text()) - 6000)
        return f"# {session}.{turn}\n{source_block(start)}"

    def reply(self):
        """The model's text, and its call's arguments."""
        if not self.tools:
            return "Next I would read the log of the last build.", None
        return _explanation(self.reply_tokens - 30), {"command": "sed -n 1,120p src/parser.py"}

    def reply_ids(self):
        text, arguments = self.reply()
        call = f"\n<tool_call>\n{json.dumps({'name': 'bash', 'arguments': arguments})}\n</tool_call>"
        return encode(text + (call if arguments else "") + STOP)


WORKLOADS = {
    "swe": Workload("swe", sessions=16, turns=50, reply_tokens=195),
    "swe-stream": Workload("swe-stream", sessions=16, turns=50, reply_tokens=195, stream=True),
    "short": Workload("short", sessions=64, turns=5, reply_tokens=12, tools=False),
    "stream": Workload("stream", sessions=16, turns=2, reply_tokens=1000, stream=True),
}


def encode(text):
    return tokenizer_of(MODEL).encode(text, add_special_tokens=False).ids


def decode(ids):
    return tokenizer_of(MODEL).decode(ids, skip_special_tokens=False)


@cache
def _explanation(tokens):
    words = encode("The failure comes from the parser, so I will read the code that calls it next. " * 100)
    return decode(words[:tokens]).strip()


@cache
def source_text():
    """Python's own standard library."""
    files = sorted(Path(sysconfig.get_path("stdlib")).glob("*.py"))
    return "".join(path.read_text(encoding="utf-8") for path in files)


@cache
def source_block(start):
    return decode(encode(source_text()[start : start + 6000])[:980])
