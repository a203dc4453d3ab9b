"""A scripted model that works through a task with a harness's own tools."""

from collections import deque

from tests.full.harnesses.harnesses import TASK
from tests.protocols.clients import thinking

ANSWER = "The logbook is complete."
SUBTASK = "Count the boats at the north pier."
SUBTASK_ANSWER = "There are nine boats."
SUMMARY = (
    "<summary><state_snapshot>Some entries of the logbook are written. Go on.</state_snapshot></summary>"
)
TITLE = "Harbour logbook"


class Policy:
    """Gives the task's `steps` in order, and tells side requests from those by their prompts."""

    def __init__(self, gateway, harness, steps):
        self.gateway, self.harness = gateway, harness
        ending = f"{ANSWER}\n{harness.last_call}".strip()
        self.steps = deque([*steps, ending])
        self.subtask_steps = deque([lambda _: harness.shell("echo nine > boats.txt"), SUBTASK_ANSWER])
        self.summaries = 0
        gateway.engine.script = self.reply

    def reply(self, body):
        step = self._step(self.gateway.decode(body["input_ids"]))
        if not isinstance(step, str):
            return step
        # The tokenizer would not spell the thought letter by letter, so only the sampled ids can pass for it.
        before, _, after = thinking("THOUGHT").partition("THOUGHT")
        pieces = [before, *f"Thought number {len(self.gateway.engine.log)}.", after + step + "<|im_end|>"]
        return [token for piece in pieces for token in self.gateway.encode(piece)]

    def _step(self, prompt):
        since_last_reply = prompt.rpartition("</think>")[2]
        if self.harness.asks_for_summary and self.harness.asks_for_summary in since_last_reply:
            self.summaries += 1
            return SUMMARY
        if "You are a title generator" in prompt:
            return TITLE
        steps = self.subtask_steps if SUBTASK in prompt and TASK not in prompt else self.steps
        step = steps.popleft() if steps else ANSWER
        return step(prompt) if callable(step) else step


def entries(harness, count, padding=0, then=""):
    """Steps that each add a line to the logbook, and print `padding` tokens or so."""
    commands = [
        f"echo 'entry {n} ⚓' | tee -a logbook.txt; seq -s ' ' 1000 {1000 + padding // 5}{then}"
        for n in range(count)
    ]
    return [f"Entry {n}.\n" * (n % 2) + harness.shell(command) for n, command in enumerate(commands)]


def assert_logbook_has(workplace, count):
    assert (workplace.folder / "logbook.txt").read_text() == "".join(f"entry {n} ⚓\n" for n in range(count))


def assert_main_holds_the_answer(rows):
    assert (rows[0].kind, rows[0].messages[-1]["content"]) == ("main", ANSWER)
