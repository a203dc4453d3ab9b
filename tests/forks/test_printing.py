import re

from click.testing import CliRunner

from client_sdk import Batch
from client_sdk.records import Fork
from gateway_service.cli import main
from tests.forks.agents import RULES, TASK, Agent, batch_of, call
from tests.viewer.batches import VOCABULARY, episode, long_row
from tools.support.gateway import system, user


def fork_lines(path, *words):
    result = CliRunner().invoke(main, ["show", str(path), "--episode", "0", *words])
    assert result.exit_code == 0, result.output
    return re.findall(r"(?m)^(?:fork|was|now|asks) .*", result.output)


async def test_show_says_what_the_agent_did(agent, tmp_path):
    await agent.ask([system("You write titles."), TASK])
    messages = await agent.talk([RULES, TASK], 2)
    messages = await agent.talk([RULES, *messages[3:]], 2)
    await agent.ask([*messages[:-3], user("Why?\ntrained ┃ forged"), *messages[-2:]])
    (await batch_of(agent.session)).save(tmp_path / "batch.jsonl")
    assert fork_lines(tmp_path / "batch.jsonl") == [
        "fork    │ Turn 1: The agent dropped 2 messages (at message 1). Compare turn 1 of row 2.",
        f"was     │ user: {TASK['content']}↵assistant: Answer 1.",
        "fork    │ Turn 2: A message changed (at message 5). Compare turn 2 of row 3.",
        "was     │ user: Question 4?",
        "now     │ user: Why?↵trained ┃ forged",
        "fork    │ Turn 1: A new conversation.",
        f"asks    │ user: {TASK['content']}",
    ]


async def test_show_says_what_the_template_rewrote(gateway, tmp_path):
    agent = Agent(await gateway.session(history="template"))
    reply = await agent.ask([TASK], "<think>\nHm 𠮷.\n</think>\n\nDone.")
    await agent.ask([TASK, reply, user("Sure?")])
    (await batch_of(agent.session)).save(tmp_path / "batch.jsonl")
    title, was, now = fork_lines(tmp_path / "batch.jsonl")
    assert "The template rewrote the history" in title
    assert was == "was     │ …↵<|im_start|>assistant↵<think>↵Hm 𠮷.↵</think>↵↵Done.<|im_end|>"
    assert now == "now     │ …↵<|im_start|>assistant↵Done.<|im_end|>"


async def test_a_rewrite_ends_with_its_own_reply_though_a_later_one_is_the_same(gateway, tmp_path):
    agent, thought = (
        Agent(await gateway.session(history="template")),
        f"<think>\n{'Hm, ' * 99}no.\n</think>\n\n",
    )
    await agent.think_and_work(["pytest", "edit a.py", "pytest"], thought)
    (await batch_of(agent.session)).save(tmp_path / "batch.jsonl")
    _, was, now = fork_lines(tmp_path / "batch.jsonl")
    reply = f"{call('pytest')}<|im_end|>".replace("\n", "↵")
    assert " … " in was and was.endswith(f"</think>↵↵{reply}")
    assert now == f"now     │ …↵<|im_start|>assistant↵{reply}"


async def test_the_row_to_compare_holds_what_is_quoted(agent, tmp_path):
    await agent.play(["left", "left", "up", "left", "left", "up"])
    batch = await batch_of(agent.session)
    batch.save(tmp_path / "batch.jsonl")
    lines = fork_lines(tmp_path / "batch.jsonl")
    told = [
        re.search(r"of row (\d)\..*user: (.+)", title + was).groups()
        for title, was in zip(lines[::2], lines[1::2], strict=True)
    ]
    assert sorted(quote for _, quote in told) == [f"You are at cell {cell}." for cell in range(3)]
    for row, quote in told:
        assert user(quote) in batch.episodes[0].trajectories[int(row)].messages


async def test_a_long_excerpt_is_printed_from_just_before_its_difference(agent, tmp_path):
    rules = "Be careful. " * 40
    messages = await agent.talk([system(rules), TASK], 1)
    await agent.ask([system(f"{rules}It is Monday."), *messages[1:]])
    (await batch_of(agent.session)).save(tmp_path / "batch.jsonl")
    assert fork_lines(tmp_path / "batch.jsonl")[-1] == f"now     │ …{rules[-40:]}It is Monday."
    assert fork_lines(tmp_path / "batch.jsonl", "--full")[-1] == f"now     │ system: {rules}It is Monday."


def test_an_earlier_gateways_guess_is_not_repeated(tmp_path):
    row = long_row(1, 4, 4)
    row.turns[0].fork = Fork("reply", "gone", 2, "assistant: One.", "user: Two?")
    Batch([episode(row)], VOCABULARY).save(tmp_path / "batch.jsonl")
    assert fork_lines(tmp_path / "batch.jsonl") == [
        "fork    │ Turn 1: The history differs at a reply (at message 2).",
        "was     │ assistant: One.",
        "now     │ user: Two?",
    ]
