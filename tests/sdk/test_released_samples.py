"""Samples that look like a trainer's rows. Each of these also passes at the released commit."""

from functools import cache

import pytest

from client_sdk import CommandRunner, TaskResult
from tests.sdk.agents import chat


async def wins(*, session):
    await chat(session)
    return TaskResult(1)


async def loses(*, session):
    await chat(session)
    return TaskResult(0)


async def test_a_label_beside_extra_info_is_not_the_ground_truth(client):
    def score(ground_truth, extra_info):
        return (ground_truth or extra_info["answer"]) == "4"

    sample = {"prompt": "2+2", "label": "easy", "extra_info": {"answer": "4"}}
    assert (await client.run_episode(sample, wins, scorer=score)).reward_score == 1


async def test_a_scorer_may_be_cached(client):
    assert (await client.run_episode({}, wins, scorer=cache(lambda solution_str: 2))).reward_score == 2


@pytest.mark.parametrize("more", [{"data_source": "x"}, {"label": "easy"}])
async def test_a_runners_default_stands(client, more):
    async def solve(*, session, ground_truth="4"):
        await chat(session)
        return TaskResult(ground_truth == "4")

    assert (await client.run_episode({"prompt": "p"} | more, solve)).reward_score == 1


@pytest.mark.parametrize("key", ["metadata", "extra_info"])
async def test_a_nested_data_source_picks_no_runner(client, key):
    sample = {"prompt": "p", key: {"data_source": "web"}}
    assert (await client.run_episode(sample, {"": wins, "web": loses})).reward_score == 1


@pytest.mark.parametrize("more", [{"data_source": "x"}, {"reward_model": {"ground_truth": "secret"}}])
async def test_a_runner_that_takes_any_key_gets_only_the_samples(client, more):
    async def solve(*, session, sample_index, repeat_index, **task):
        await chat(session)
        return TaskResult(task == {"prompt": "p"} | more)

    assert (await client.run_episode({"prompt": "p"} | more, solve)).reward_score == 1


async def test_a_subclass_may_make_the_prompt_of_its_command(client):
    class Shouting(CommandRunner):
        async def __call__(self, **arguments):
            await chat(arguments["session"])
            return await super().__call__(raw_prompt=arguments["prompt"].upper(), **arguments)

    runner = Shouting(["cat"], grader=lambda outcome: TaskResult(outcome.stdout == "P"))
    assert (await client.run_episode({"prompt": "p"}, runner)).reward_score == 1
