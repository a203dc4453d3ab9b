"""Episodes made by hand, and an agent whose sample says how it behaves."""

import asyncio

import aiohttp

from client_sdk import Batch, Episode, TaskResult, Trajectory
from client_sdk.records import Sampling, TurnSpan, VersionSpan


def row(prompt=(1, 2), response=(3, 4, 5), mask=None, kind="main", finish_reason="stop"):
    mask = list(mask or [1] * len(response))
    end = len(response)
    return Trajectory(
        prompt_ids=list(prompt),
        response_ids=list(response),
        response_mask=mask,
        response_logprobs=[-token / 64 * bit for token, bit in zip(response, mask, strict=True)],
        num_turns=1,
        kind=kind,
        messages=[{"role": "user", "content": "Hi"}, {"role": "assistant", "content": kind}],
        turns=[TurnSpan(kind, None, 0, end, finish_reason, [VersionSpan("7", 0, end)], Sampling())],
    )


def episode(reward, *rows, group="g", status="ok", **fields):
    return Episode(
        group_id=group,
        sample_index=0,
        repeat_index=0,
        status=status,
        reward_score=reward,
        trajectories=list(rows or [row()]),
        **fields,
    )


def batch_of(*episodes):
    batch = Batch(list(episodes))
    for group in batch.groups:
        group.assign_advantages()
        for repeat, member in enumerate(group.episodes):
            member.repeat_index = repeat
    return batch


def mixed_batch():
    """Reward 1 in two rows, reward 0 in one, and a failure that got as far as a row."""
    return batch_of(
        episode(
            1.0,
            row([1, 2], [3, 4, 5, 6], [1, 0, 0, 1]),
            row([7], [8, 9], kind="branch"),
            reward_metrics={"acc": 1.0},
            metadata={"case": 7},
        ),
        episode(0.0, row([1, 2, 10], [11], finish_reason="length"), reward_metrics={"acc": 0.0}),
        episode(None, row([1, 2], [12, 13]), status="failed", error="Boom"),
    )


async def ask(session, messages, **parameters):
    body = {"model": "policy", "messages": messages, **parameters}
    url, headers = f"{session.base_url}/chat/completions", {"Authorization": f"Bearer {session.api_key}"}
    async with aiohttp.request("POST", url, json=body, headers=headers) as response:
        assert response.status == 200, await response.text()
        return (await response.json())["choices"][0]["message"]


async def agent(*, session, raw_prompt, repeat_index):
    """The prompt has a word for each repeat: a reward, `fork` (1, in two rows), `fail`, `none` or `hang`."""
    words = raw_prompt.split()
    word = words[repeat_index % len(words)]
    messages = [{"role": "user", "content": word}]
    messages += [await ask(session, messages, temperature=0, top_p=0.5), {"role": "user", "content": "Go on"}]
    if word == "fork":
        await ask(session, [{"role": "user", "content": "A title"}])
    await ask(session, messages, frequency_penalty=1)
    if word == "fail":
        raise RuntimeError("Boom")
    if word == "hang":
        await asyncio.Event().wait()
    reward = {"fork": 1.0, "none": None}[word] if word.isalpha() else float(word)
    return TaskResult(reward=reward, accuracy=reward, extra_info={"word": word})
