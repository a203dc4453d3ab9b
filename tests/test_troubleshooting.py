"""docs/troubleshooting.md shows what its Python really prints, and knows each cause."""

from typing import get_args

from openai import AsyncOpenAI

from client_sdk import GatewayClient, TaskResult
from client_sdk.episode import StopReason
from client_sdk.records import ForkCause
from tests.test_docs import ROOT, code_of

PAGE = ROOT / "docs" / "troubleshooting.md"


async def solve(*, session, sample_index, repeat_index):
    history = []
    async with AsyncOpenAI(base_url=session.base_url, api_key=session.api_key) as client:
        for step in range(2 - sample_index):
            history.append({"role": "user", "content": "Go on."})
            messages = [{"role": "system", "content": f"This is step {step}."}, *history]
            reply = await client.chat.completions.create(model="policy", messages=messages)
            history.append({"role": "assistant", "content": reply.choices[0].message.content})
    if sample_index and repeat_index:
        raise ValueError("The reply is not JSON")
    return TaskResult(reward=None if sample_index else 0.0)


async def test_its_python_prints_what_it_shows(gateway, tmp_path, monkeypatch, capsys):
    gateway.engine.script = lambda _: gateway.encode("Done.<|im_end|>")
    async with GatewayClient(gateway.url) as client:
        batch = await client.run_batch([{}, {}], solve, n=2)
    batch.save(tmp_path / "batch.jsonl")
    monkeypatch.chdir(tmp_path)
    capsys.readouterr()
    exec(code_of(PAGE, "py"), {})
    assert capsys.readouterr().out == code_of(PAGE, "text")


def test_it_names_each_cause_of_a_fork_and_each_stop_reason():
    text = PAGE.read_text()
    assert [name for name in (*get_args(ForkCause), *get_args(StopReason)) if f"`{name}`" not in text] == []
