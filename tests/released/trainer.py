"""A user's program, which runs on either SDK. It imports nothing else of this repository.

python trainer.py run URL FILE TIMEOUT PROMPT...    runs a batch, saves it, and prints its exports
python trainer.py load FILE                         prints the exports of a saved batch
"""

import asyncio
import json
import sys

import msgspec

from client_sdk import Batch, GatewayClient, InfrastructureError, SubgoalLadder, TaskResult, export

READ = {"name": "read", "parameters": {"type": "object", "properties": {"path": {"type": "string"}}}}


async def agent(*, session, raw_prompt, repeat_index, **_):
    """The prompt has a word for each repeat: `solve`, `wander`, `fail` or `hang`."""
    from openai import AsyncOpenAI

    behaviour = raw_prompt.split()[repeat_index]
    async with AsyncOpenAI(base_url=session.base_url, api_key=session.api_key, max_retries=0) as client:

        async def ask(messages, **options):
            completion = await client.chat.completions.create(model="policy", messages=messages, **options)
            return completion.choices[0].message

        messages = [{"role": "user", "content": "Wie groß ist 世界?"}]
        if behaviour in ("fail", "hang"):
            await ask(messages)
            if behaviour == "hang":
                await asyncio.Event().wait()
            raise InfrastructureError("Größenwahn")
        tools = [{"type": "function", "function": READ}]
        if behaviour == "wander":
            await ask([{"role": "user", "content": "Name it."}], seed=1)
            await ask(messages, tools=tools)
        reply = await ask(messages, tools=tools)
        result = {"role": "tool", "tool_call_id": reply.tool_calls[0].id, "content": "42 m²"}
        answer = await ask([*messages, reply.model_dump(), result], tools=tools)
    solved = behaviour == "solve"
    info = {"subgoals": [True, solved, solved], "answer": answer.content}
    return TaskResult(reward=0.5, accuracy=float(solved), finished=True, extra_info=info)


class Parts:
    """A reward in two parts, which fills `reward_components`."""

    def reward(self, result):
        return [SubgoalLadder().reward(result), result.reward]


async def run(url, path, timeout, *prompts):
    samples = [{"raw_prompt": prompt, "data_source": "größen"} for prompt in prompts]
    async with GatewayClient(url) as client:
        batch = await client.run_batch(
            samples,
            agent,
            n=2,
            sampling={"max_tokens": 99, "temperature": 0.5},
            select="all",
            reward_adapter=Parts(),
            retries=1,
            timeout=float(timeout),
            timeout_reward=-1,
            mask_unfinished_episode=True,
        )
    batch.save(path)
    assert Batch.load(path) == batch
    return batch


def exports(batch):
    """Those that need no trainer, as JSON."""
    arrays = export.to_arrays(batch, pad_token_id=0)
    outputs = {
        "summary": batch.summary(),
        "arrays": {name: array.tolist() for name, array in arrays.items()},
        "skyrl": export.to_skyrl(batch, step_wise=True),
        "slime": export.to_slime(batch),
        "trl": export.to_trl(batch),
    }
    return msgspec.json.decode(msgspec.json.encode(outputs))


if __name__ == "__main__":
    command, *arguments = sys.argv[1:]
    print(json.dumps(exports(asyncio.run(run(*arguments)) if command == "run" else Batch.load(*arguments))))
