"""An engine dies behind a real HAProxy, and a `curl` agent hides the error."""

import json

import pytest

from client_sdk import CommandRunner, GatewayClient, TaskResult
from tools.cluster.service import Service, answers, tool
from tools.support.gateway import user
from tools.support.processes import free_port
from tools.support.scripted_engine import ScriptedEngine

CONFIG = """
listen engine
    mode http
    bind 127.0.0.1:{port}
    timeout connect 1s
    timeout client 30s
    timeout server 30s
    retries 0
    server only 127.0.0.1:{engine_port}
"""
BODY = json.dumps({"model": "policy", "messages": [user("Hi.")]})
CURL = ["sh", "-c", 'curl --silent --noproxy "*" "$OPENAI_BASE_URL/chat/completions" -d "$0"; exit 0', BODY]


@pytest.fixture
async def balanced(tmp_path):
    async with ScriptedEngine() as engine:
        port = free_port()
        (tmp_path / "haproxy.cfg").write_text(CONFIG.format(port=port, engine_port=engine.port))
        url, command = f"http://127.0.0.1:{port}", [tool("haproxy"), "-db", "-f", tmp_path / "haproxy.cfg"]
        balancer = Service(tmp_path / "haproxy.log", command, answers(f"{url}/health"))
        try:
            await balancer.start()
            yield engine, url
        finally:
            balancer.kill()


@pytest.mark.parametrize("retries", [0, 1])
async def test_the_episode_is_lost_and_not_given_a_reward_of_0(start_gateway, redis_url, balanced, retries):
    engine, url = balanced

    async def grade(outcome):
        if "unavailable" in outcome.stdout:
            await engine.start()
        return TaskResult(reward="Hello" in outcome.stdout)

    async with (
        start_gateway(engine=engine, engines=(url,), redis=redis_url) as gateway,
        GatewayClient(gateway.url, patience=1) as client,
    ):
        gateway.say("Hello.")
        await engine.stop()
        episode = await client.run_episode(
            {"raw_prompt": ""}, CommandRunner(CURL, grader=grade), retries=retries
        )
    expected = ("done", 1.0) if retries else ("infrastructure", None)
    assert (episode.stop_reason, episode.reward_score, episode.attempts) == (*expected, 1 + retries)
