import socket
import subprocess
import sys

import pytest
from openai import AsyncOpenAI

from client_sdk import GatewayClient, GatewayRefusal, InfrastructureError, SubgoalFraction, TaskResult
from tests.sdk.agents import ADMIN_KEY, chat, giving, solve, user
from tools.support.scripted_engine import ScriptedEngine


async def test_a_session_by_hand(client):
    async with client.session(session_id="mine", metadata={"step": 3}) as session:
        await chat(session)
        assert [(one.session_id, one.metadata) for one in await client.list_sessions()] == [
            ("mine", {"step": 3})
        ]
        assert [row.num_turns for row in await client.finalize(session)] == [1]


async def test_an_aborted_session_refuses_its_agent_and_fails_its_episode(client):
    async def runner(*, session):
        await client.abort(session)
        await chat(session)

    episode = await client.run_episode({}, runner, retries=1)
    assert (episode.status, episode.attempts) == ("failed", 1)
    assert "aborted" in episode.error and "410" in episode.error


async def test_a_taken_id_is_refused_and_its_session_is_not_deleted(client):
    async with client.session(session_id="taken") as session:
        await chat(session)
        with pytest.raises(GatewayRefusal, match="409"):
            await client.run_episode({}, solve, session_id="taken")
        assert len(await client.finalize(session)) == 1


async def test_sampling_is_pinned_unless_it_says_otherwise(client, gateway):
    async def runner(*, session):
        async with AsyncOpenAI(base_url=session.base_url, api_key=session.api_key) as agent:
            messages, asked = [{"role": "user", "content": "Hi"}], {"temperature": 0.25, "top_p": 0.5}
            await agent.chat.completions.create(
                model="m", messages=messages, extra_body={"top_k": 3}, **asked
            )
        return TaskResult()

    for sampling in (None, {"top_p": 0.75, "logit_bias": {5: 1}}, {"temperature": None}):
        await client.run_episode({}, runner, sampling=sampling)
    sent = [[one.sampling[name] for name in ("temperature", "top_p", "top_k")] for one in gateway.engine.log]
    assert sent == [[1, 1, -1], [1, 0.75, -1], [0.25, 1, -1]]


async def test_nothing_that_the_agent_asks_for_reshapes_the_distribution(client, gateway):
    neutral = {"min_p": 0, "frequency_penalty": 0, "presence_penalty": 0, "repetition_penalty": 1}
    asked = dict.fromkeys(neutral, 0.5) | {"logit_bias": {"5": 9}}

    async def runner(*, session):
        async with AsyncOpenAI(base_url=session.base_url, api_key=session.api_key) as agent:
            await agent.chat.completions.create(model="m", messages=[user("Hi")], extra_body=asked)
        return TaskResult()

    for sampling in (None, dict.fromkeys(asked)):
        await client.run_batch([{}], runner, sampling=sampling)
    pinned, free = ({name: one.sampling.get(name) for name in asked} for one in gateway.engine.log)
    assert (pinned, free) == (neutral | {"logit_bias": None}, asked)


async def test_a_group_with_one_seed_gets_different_ones_and_the_salt(client, gateway):
    await client.run_batch([{}], solve, n=4, sampling={"seed": 7}, cache_salt="step-3")
    assert len({one.sampling["sampling_seed"] for one in gateway.engine.log}) == 4
    assert all("step-3" in one.body.values() for one in gateway.engine.log)


@pytest.mark.parametrize(
    ("arguments", "message"),
    [
        ({"timout": 1}, "Did you mean timeout"),
        ({"temperature": 1}, "Did you mean sampling="),
        ({"sampling": {"temp": 1}}, "unknown field `temp`"),
        ({"sampling": {"top_p": 2}}, "sampling.top_p"),
        ({"sampling": {"logit_bias": {10**7: 1}}}, "logit_bias"),
        ({"record": ["experts"]}, "'experts'.*Choose from: routed_experts, sampling_mask"),
        ({"history": "fresh"}, "Choose from: append, template"),
        ({"on_abort": "retry"}, "Choose from: resume, fail"),
        ({"n": 0}, "n must be"),
        ({"concurrency": 0}, "concurrency must be"),
        ({"timeout": 0}, "timeout must be"),
        ({"timeout_reward": float("nan")}, "timeout_reward must be finite"),
        ({"select": "longest"}, "select must be"),
        ({"session_id": "one"}, "names one session"),
        ({"reward_adapter": len}, "reward_adapter must be"),
        ({"reward_adapter": SubgoalFraction}, "Write SubgoalFraction"),
        ({"samples": [{}, "text"]}, "Sample 1 must be a mapping"),
        ({"samples": [{"session": 1}]}, "Sample 0 has the key 'session'"),
        ({"runner": "solve"}, "runner must be"),
    ],
)
async def test_a_mistake_is_raised_before_any_agent_runs(client, gateway, arguments, message):
    with pytest.raises((TypeError, ValueError, GatewayRefusal), match=message):
        await client.run_batch(**{"samples": [{}], "runner": solve} | arguments)
    assert gateway.engine.log == []


async def test_a_wrong_key_or_url_is_named(gateway):
    with socket.socket() as closed:
        closed.bind(("127.0.0.1", 0))
        for url, key, message in [
            (gateway.url, "wrong", "401.*admin key"),
            (f"{gateway.url}/api", ADMIN_KEY, "/api/vocabulary answered 404"),
            (f"http://127.0.0.1:{closed.getsockname()[1]}", None, "Is it running"),
        ]:
            async with GatewayClient(url, key, patience=0) as client:
                with pytest.raises((GatewayRefusal, InfrastructureError), match=message):
                    await client.run_batch([{}], solve)
    with pytest.raises(ValueError, match="must look like http"):
        GatewayClient("localhost:8000")


async def test_a_lost_session_is_run_again_in_a_new_one(client, gateway):
    sessions = []

    async def runner(*, session):
        sessions.append(session.session_id)
        await chat(session)
        if len(sessions) == 1:
            await gateway.request("DELETE", f"/sessions/{session.session_id}")
        return TaskResult(1)

    episode = await client.run_episode({}, runner, retries=2, session_id="job")
    assert (episode.status, episode.attempts, episode.error, sessions) == ("ok", 2, None, ["job", "job.2"])


@pytest.mark.parametrize(
    ("error", "attempts"), [(InfrastructureError(), 3), (ConnectionResetError(), 3), (KeyError(), 1)]
)
async def test_only_the_infrastructure_earns_a_retry(client, error, attempts):
    episode = await client.run_episode({}, giving(error), retries=2)
    assert (episode.status, episode.attempts) == ("failed", attempts)


async def test_the_openai_client_failing_to_connect_earns_a_retry(client):
    with socket.socket() as closed:
        closed.bind(("127.0.0.1", 0))
        agent = AsyncOpenAI(
            base_url=f"http://127.0.0.1:{closed.getsockname()[1]}", api_key="x", max_retries=0
        )
        async with agent:
            episode = await client.run_episode({}, lambda: agent.models.retrieve("policy"), retries=1)
    assert episode.attempts == 2


async def test_engines_are_added_and_removed(client, gateway):
    async with ScriptedEngine() as engine:
        await client.add_engine(engine.url)
        assert {one["url"] for one in await client.list_engines()} == {gateway.engine.url, engine.url}
        await client.remove_engine(engine.url)
    assert [one["url"] for one in await client.list_engines()] == [gateway.engine.url]


def test_the_sdk_and_its_commands_need_only_the_plain_install():
    program = """
import pkgutil, sys
absent = "starlette redis transformers torch tokenizers hypercorn uvloop jinja2 xxhash ray openai pyarrow"
sys.modules.update(dict.fromkeys(absent.split()))
import client_sdk
for module in pkgutil.walk_packages(client_sdk.__path__, "client_sdk."):
    if not module.name.startswith(("client_sdk.export.trl_hook", "client_sdk.runners.harbor.")):
        __import__(module.name)
assert "gateway_service" not in sys.modules
from gateway_service.cli import main
main(["--help"], standalone_mode=False)
main(["demo", "--out", "/dev/null"])
"""
    done = subprocess.run([sys.executable, "-c", program], capture_output=True, text=True)
    assert "Record one run" in done.stdout, done.stderr
    assert done.stderr.endswith("run: pip install '.[local]'\n")


async def test_one_sample_in_place_of_a_list_gives_a_hint(client):
    with pytest.raises(TypeError, match="not one mapping"):
        await client.run_batch({"raw_prompt": "Hi"}, print)
    with pytest.raises(TypeError, match="not one mapping"):
        client.stream_groups({"raw_prompt": "Hi"}, print)
