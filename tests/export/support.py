"""Episodes made by hand, and an agent whose sample says how it behaves."""

import asyncio

import aiohttp
from msgspec import structs

from client_sdk import Batch, Episode, TaskResult, Trajectory
from client_sdk.records import Sampling, TurnSpan, VersionSpan

TOKENS = {"solver": 11, "critic": 22}
AGENTS = {
    "solver": {},
    "critic": {},
    "judge": {"train": False, "sampling": {"temperature": 0, "top_p": 0.5, "max_tokens": 7}},
}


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


def spoken(agent, token, reward, kind="branch", **fields):
    """A row of one agent, known by the token that it repeats."""
    return structs.replace(row(response=[token] * 2, kind=kind, **fields), agent=agent, reward_score=reward)


def debated(solver, critic, main="solver", **fields):
    """The solver says 11, the critic 22 and the frozen judge 33. `None` leaves an agent out."""
    rewards = {
        name: value for name, value in {"solver": solver, "critic": critic}.items() if value is not None
    }
    rows = [
        spoken(name, TOKENS[name], value, "main" if name == main else "branch")
        for name, value in rewards.items()
    ]
    judge = spoken("judge", 33, None, "frozen", mask=[0, 0])
    result = TaskResult(agent_rewards=rewards)
    return episode(rewards[main], *rows, judge, result=result, stop_reason="done", **fields)


def debate_batch():
    """The solver's advantages are 0.5 and -0.5, the critic's -2 and 2. The last episode failed."""
    return batch_of(debated(1.0, 10.0), debated(0.0, 14.0), episode(None, status="failed"))


async def complete(session, messages, **parameters):
    body = {"model": "policy", "messages": messages, **parameters}
    url, headers = f"{session.base_url}/chat/completions", {"Authorization": f"Bearer {session.api_key}"}
    async with aiohttp.request("POST", url, json=body, headers=headers) as response:
        assert response.status == 200, await response.text()
        return await response.json()


async def ask(session, messages, **parameters):
    return (await complete(session, messages, **parameters))["choices"][0]["message"]


async def debate(*, session, raw_prompt, repeat_index):
    """The prompt has a word for each repeat: the solver's and the critic's reward, as in `1,10`, or `fail`.

    The solver speaks twice, and its first turn earns 0.25 of its reward.
    """
    word = raw_prompt.split()[repeat_index]
    messages = [{"role": "user", "content": "Solve"}]
    first = await complete(session, messages, model="solver")
    await ask(session, [{"role": "user", "content": "Criticize"}], model="critic")
    messages += [first["choices"][0]["message"], {"role": "user", "content": "Go on"}]
    last = await complete(session, messages, model="solver")
    await ask(session, [{"role": "user", "content": "Judge"}], model="judge")
    if word == "fail":
        raise RuntimeError("Boom")
    rewards = dict(zip(TOKENS, map(float, word.split(",")), strict=True))
    return TaskResult(agent_rewards=rewards, turn_rewards={first["id"]: 0.25}, final_turn=last["id"])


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
