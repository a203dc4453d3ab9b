"""What is refused before any work, and what an agent is given."""

import json
import logging
import time
from pathlib import Path

import pytest
from harbor.agents.agent_auth_resolution import resolve_agent_model_connection
from harbor.agents.factory import AgentFactory
from harbor.environments.capabilities import EnvironmentCapabilities
from harbor.models.trial.config import AgentConfig, EnvironmentConfig

from client_sdk import GatewayClient
from client_sdk.errors import SetupError
from client_sdk.records import Session
from client_sdk.runners.harbor import HarborRunner
from client_sdk.runners.harbor.agents import Agent
from tests.full.harbor.sandbox import Sandbox
from tests.full.harbor.tasks import SOLVE, stand_in, write_step, write_task
from tests.sdk.agents import ADMIN_KEY

FIX = r"--host 0\.0\.0\.0.*--public-url"
WITHOUT_A_URL = {
    *("acp", "cline-cli", "cortex-code", "cursor-cli", "devin", "eve", "fabric", "junie", "nop", "oracle"),
    "rovodev-cli",
}


class Unready(Sandbox):
    preflights = 0

    @classmethod
    def preflight(cls, kwargs=None):
        cls.preflights += 1
        time.sleep(2)
        raise SystemExit("Set SANDBOX_TOKEN.")


class Filtering(Sandbox):
    @property
    def capabilities(self):
        kinds = ("network_allowlist", "network_allowlist_hostnames", "network_allowlist_ipv4_addresses")
        return EnvironmentCapabilities(
            **dict.fromkeys((*kinds, "disable_internet", "dynamic_network_policy"), True)
        )

    async def _apply_network_policy(self, network_policy):
        self.policies = [*getattr(self, "policies", []), network_policy.allowed_hosts]


@pytest.mark.parametrize("agent", AgentFactory.registered_names())
def test_each_agent_is_pointed_at_the_session_or_refused(agent, monkeypatch):
    for name in ("OPENAI_API_KEY", "ANTHROPIC_API_KEY", "GEMINI_API_KEY", "AWS_BEARER_TOKEN_BEDROCK"):
        monkeypatch.setenv(name, "the-real-key")
    if agent in WITHOUT_A_URL:
        with pytest.raises(ValueError, match=f"cannot give the agent {agent} a model's URL"):
            HarborRunner(agent)
    else:
        session = Session("s1", "http://here/sessions/s1/v1", "http://here/sessions/s1", "the-sessions-key")
        config = Agent(AgentConfig(name=agent)).config_for(session)
        connection = resolve_agent_model_connection(config)
        assert connection.inference_base_url.removesuffix("/v1") == "http://here/sessions/s1"
        assert connection.api_key == "the-sessions-key"
        assert config.env["AWS_BEARER_TOKEN_BEDROCK"] == ""


@pytest.mark.parametrize(
    ("agent", "environment", "config", "message"),
    [
        ("terminus2", "docker", {}, "no agent 'terminus2'. Did you mean terminus-2"),
        ("nowhere:Agent", "docker", {}, "nowhere"),
        ("codex", "dokker", {}, "no environment 'dokker'. It has .*docker"),
        ("codex", "nowhere:Sandbox", {}, "nowhere"),
        ("codex", "daytona", {"environment": {"kwargs": {"colour": 1}}}, "colour|harbor.daytona"),
        ("codex", "docker", {"agent": {"kwarg": {}}}, "no field agent.kwarg. Did you mean agent.kwargs"),
        ("codex", "docker", {"agent": {"kwargs": {"colour": 1}}}, "Unknown option 'colour'"),
        ("codex", "docker", {"agent": {"base_url": "http://elsewhere"}}, "agent.base_url cannot be set"),
        ("codex", "docker", {"agent": {"model_api_format": "anthropic_messages"}}, "Unsupported API format"),
        ("codex", "docker", {"agent": {"model_api_format": "bedrock_converse"}}, "does not speak"),
        ("codex", "docker", {"timeout_multiplier": "twice"}, "timeout_multiplier"),
        ("terminus-2", "docker", {"agent": {"kwargs": {"llm_backend": "tinker"}}}, "llm_backend"),
        ("terminus-2", None, {"agent": {"kwargs": {"llm_kwargs": {"api_base": "x"}}}}, "past the session"),
        ("computer-1", None, {"agent": {"kwargs": {"llm_call_kwargs": {"api_base": "x"}}}}, "past the"),
        ("dspy-rlm", None, {"agent": {"kwargs": {"sub_model_name": "anthropic/x"}}}, "past the session"),
        ("codex", "docker", {"environment": {"type": "podman"}}, "named both"),
        ("codex", type("Unready", (Sandbox,), {"__module__": __name__}), {}, "Unready at the top of a"),
        ("claude-code", "docker", {"agent": {"env": {"CLAUDE_CODE_USE_BEDROCK": "1"}}}, "base-url"),
    ],
)
def test_a_mistake_is_named_when_the_runner_is_made(agent, environment, config, message):
    with pytest.raises(ValueError, match=message):
        HarborRunner(agent, environment, config=config)


@pytest.mark.parametrize(
    ("agent", "environment", "message"),
    [(Path, None, "subclass BaseAgent"), ("codex", Path, "BaseEnvironment"), ("codex", 7, "name or class")],
)
def test_what_is_no_agent_or_sandbox_is_named(agent, environment, message):
    with pytest.raises(TypeError, match=message):
        HarborRunner(agent, environment)


@pytest.mark.parametrize("way", ["argument", "model in config", "fields in config"])
async def test_harbors_own_config_can_name_the_sandbox(client, config_for, tmp_path, way):
    config = config_for("terminus-2")
    fields = config.pop("environment") | {"import_path": "tests.full.harbor.sandbox:Sandbox"}
    fields["env"] = {"A_SECRET": "0.500000000"}
    if way == "argument":
        runner = HarborRunner("terminus-2", EnvironmentConfig(**fields), config=config)
    else:
        section = EnvironmentConfig(**fields) if way == "model in config" else fields
        runner = HarborRunner("terminus-2", config=config | {"environment": section})
    task = write_task(tmp_path / "t", verifier="echo $A_SECRET > $REWARD.txt")

    assert (await client.run_episode(task, runner)).reward_score == 0.5


@pytest.mark.parametrize("host", ["127.0.0.1", "127.1", "localhost", "[::1]", "0.0.0.0", "[::ffff:7f00:1]"])
async def test_an_agent_in_docker_is_refused_a_loopback_gateway(start_gateway, tmp_path, host, caplog):
    runner = HarborRunner("claude-code", trials_dir=tmp_path / "trials")
    async with (
        start_gateway("qwen3", public_url=f"http://{host}:8000") as gateway,
        GatewayClient(gateway.url) as client,
    ):
        with pytest.raises(SetupError, match=FIX):
            await client.run_batch([write_task(tmp_path / "t")], runner, n=8, retries=3)

        assert await client.list_sessions() == []
    assert not runner.trials_dir.exists()
    assert [record for record in caplog.records if record.levelno >= logging.WARNING] == []


async def test_a_buffer_raises_the_refusal_too(client, tmp_path):
    async with client.buffer([write_task(tmp_path / "t")], HarborRunner("codex")) as buffer:
        with pytest.raises(SetupError, match=FIX):
            await buffer.take(1)


async def test_a_sandbox_of_the_users_own_is_asked_whether_it_reaches_loopback(client, harbor, tmp_path):
    task = write_task(tmp_path / "t", programs={"claude": stand_in()})

    with pytest.raises(SetupError, match=FIX):
        await client.run_batch([task] * 5, harbor("claude-code", own_network=True), concurrency=1)

    assert len(Sandbox.started) == 1


async def test_a_dead_sandbox_is_no_refusal_and_the_route_is_asked_until_it_works(client, harbor, tmp_path):
    asked = []

    async def die_once(sandbox):
        asked.append(sandbox)
        if len(asked) == 1:
            await sandbox.kill()

    Sandbox.before["/dev/tcp"] = die_once
    task = write_task(tmp_path / "t", programs={"claude": stand_in(SOLVE)})

    batch = await client.run_batch([task] * 2, harbor("claude-code"), concurrency=1, retries=1)

    assert [(episode.attempts, episode.reward_score) for episode in batch.episodes] == [(2, 1), (1, 1)]
    assert asked == Sandbox.started[:2]


async def test_another_address_out_of_reach_fails_its_episode_before_the_agent(
    client, harbor, tmp_path, monkeypatch
):
    monkeypatch.setattr("client_sdk.runners.harbor.route.is_loopback", lambda session: False)
    task = write_task(tmp_path / "t", programs={"claude": stand_in()})

    episode = await client.run_episode(task, harbor("claude-code", own_network=True))

    assert episode.stop_reason == "infrastructure"
    assert "--public-url, and any firewall" in episode.error
    assert list(tmp_path.glob("trials/*/agent/variables")) == []


async def test_an_agent_with_a_proxy_needs_no_direct_route(client, harbor, tmp_path):
    task = write_task(tmp_path / "t", programs={"claude": "#!/bin/sh\ntouch /logs/agent/ran"})
    runner = harbor("claude-code", own_network=True, env={"http_proxy": "http://127.0.0.1:9"})

    await client.run_episode(task, runner)

    assert len(list(tmp_path.glob("trials/*/agent/ran"))) == 1


async def test_an_agent_on_the_host_needs_no_network_in_its_sandbox(client, harbor, tmp_path):
    episode = await client.run_episode(write_task(tmp_path / "t"), harbor(own_network=True))

    assert episode.reward_score == 1


@pytest.mark.parametrize("others", [[], ["example.org"]])
async def test_a_task_with_no_network_lets_the_agent_reach_the_gateway(client, config_for, tmp_path, others):
    config = '[environment]\nnetwork_mode = "no-network"'
    task = write_task(tmp_path / "t", config=config, programs={"claude": stand_in()})
    runner = HarborRunner(
        "claude-code", Filtering, config=config_for("claude-code", extra_allowed_hosts=others)
    )

    await client.run_episode(task, runner)

    assert Sandbox.started[0].policies == [[*others, "127.0.0.1"], []]


async def test_a_sandbox_that_is_not_set_up_ends_the_call(client, config_for, tmp_path):
    runner = HarborRunner("terminus-2", Unready, config=config_for("terminus-2"))

    for calls in (1, 2):
        with pytest.raises(SetupError, match="Set SANDBOX_TOKEN"):
            await client.run_batch([write_task(tmp_path / f"t{calls}")], runner, n=8)
        assert Unready.preflights == calls


@pytest.mark.parametrize(
    ("missing", "config", "message"),
    [
        ("task.toml", "", "is not a Harbor task"),
        ("tests/test.sh", "", "does not contain tests/test.sh"),
        (None, '[environment]\nnetwork_mode = "no-network"', "network"),
    ],
)
async def test_a_task_that_cannot_run_fails_alone(client, harbor, tmp_path, missing, config, message):
    tasks = [write_task(tmp_path / "bad", config=config), write_task(tmp_path / "good")]
    if missing:
        (tmp_path / "bad" / missing).unlink()

    bad, good = (await client.run_batch(tasks, harbor())).episodes

    assert message in bad.error
    assert (bad.stop_reason, good.reward_score) == ("infrastructure", 1)


@pytest.mark.parametrize(
    ("agent", "program"),
    [("claude-code", "claude"), ("codex", "codex"), ("gemini-cli", "gemini"), ("copilot-cli", "copilot")],
)
async def test_no_key_or_login_of_the_host_reaches_the_agent(
    client, harbor, tmp_path, monkeypatch, agent, program
):
    (login := tmp_path / "secret-login.json").write_text('{"token": "secret"}')
    variables = {
        **dict.fromkeys(
            ["OPENAI_API_KEY", "ANTHROPIC_API_KEY", "GEMINI_API_KEY", "GOOGLE_API_KEY"], "secret"
        ),
        **dict.fromkeys(["ANTHROPIC_AUTH_TOKEN", "CLAUDE_CODE_OAUTH_TOKEN", "GITHUB_TOKEN"], "secret"),
        **dict.fromkeys(["OPENAI_BASE_URL", "ANTHROPIC_BASE_URL", "GOOGLE_GEMINI_BASE_URL"], "http://secret"),
        **dict.fromkeys(["CLAUDE_FORCE_OAUTH", "CLAUDE_CODE_USE_BEDROCK", "GOOGLE_GENAI_USE_VERTEXAI"], "1"),
        **dict.fromkeys(["CODEX_AUTH_JSON_PATH", "GEMINI_OAUTH_CREDS_PATH"], str(login)),
        "ANTHROPIC_DEFAULT_OPUS_MODEL": ADMIN_KEY,
    }
    for name, value in variables.items():
        monkeypatch.setenv(name, value)
    seen = []

    async def look(sandbox):
        seen.append((sandbox.root / "app" / "seen").read_text())

    Sandbox.before["test-stdout.txt"] = look
    script = "#!/bin/bash\n(env; cat $CODEX_HOME/*.{json,toml} ~/.gemini/*.json) > /app/seen; true"

    episode = await client.run_episode(write_task(tmp_path / "t", programs={program: script}), harbor(agent))

    assert seen, episode.error
    assert f"/sessions/{episode.session_id}" in seen[0]
    assert [line for line in seen[0].splitlines() if line.endswith(("secret", 'secret"}', ADMIN_KEY))] == []
    assert "got no reply from the model" in episode.error


@pytest.mark.parametrize(
    "table",
    [
        "[environment.env]",
        "[verifier.env]",
        "[verifier.environment.env]",
        '[[steps]]\nname = "a"\n[steps.verifier.env]',
        '[[steps]]\nname = "a"\n[steps.verifier.environment.env]',
    ],
)
async def test_a_task_that_asks_for_the_admin_key_fails_alone(client, harbor, tmp_path, monkeypatch, table):
    monkeypatch.setenv("MY_KEY", ADMIN_KEY)
    task = write_task(tmp_path / "greedy", config=table + '\nTOKEN = "${MY_KEY}"')
    write_step(tmp_path / "greedy" / "steps" / "a", "true", "true")

    episode = await client.run_episode(task, harbor())

    assert (episode.stop_reason, Sandbox.started) == ("infrastructure", [])
    assert "greedy, TOKEN would take the gateway's admin key" in episode.error


async def test_a_config_that_asks_for_the_admin_key_ends_the_call(client, harbor, tmp_path, monkeypatch):
    monkeypatch.setenv("MY_KEY", ADMIN_KEY)

    with pytest.raises(SetupError, match="TOKEN would take the gateway's admin key"):
        await client.run_episode(write_task(tmp_path / "t"), harbor(env={"TOKEN": "${MY_KEY}"}))

    assert Sandbox.started == []


async def test_what_a_task_takes_from_the_host_is_said_once(client, harbor, tmp_path, monkeypatch, caplog):
    monkeypatch.setenv("OPENAI_API_KEY", "the-real-key")
    task = write_task(tmp_path / "t", config='[environment.env]\nX = "${OPENAI_API_KEY}"')

    await client.run_batch([task], harbor(), n=2)

    assert caplog.text.count("takes OPENAI_API_KEY from this machine's variables") == 1
    assert "the-real-key" not in caplog.text


async def test_opencode_keeps_the_client_of_its_provider(client, harbor, tmp_path):
    """With another, it fails once it has asked for a title."""
    script = "#!/bin/bash\ncat ~/.config/opencode/opencode.json > /logs/agent/config"
    task = write_task(tmp_path / "t", programs={"opencode": script})

    episode = await client.run_episode(task, harbor("opencode"))

    provider = json.loads(Path(episode.metadata["trial_dir"], "agent/config").read_text())["provider"][
        "openai"
    ]
    assert episode.session_id in provider["options"]["baseURL"]
    assert "npm" not in provider
