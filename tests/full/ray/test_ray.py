"""`RayRunner` on a real local Ray. Run it with `make test-ray`, which takes the network away."""

import asyncio
import os
import signal

import psutil
import pytest
from openai import OpenAI

from client_sdk import CommandRunner, GatewayClient, RayRunner, SubgoalFraction, TaskResult
from client_sdk.calling import OutOfTime
from client_sdk.errors import SetupError
from tests.sdk.agents import ask, chat, chat_blocking, is_running, until


@pytest.fixture(scope="module", autouse=True)
def cluster(pytestconfig):
    interfaces = [name for name, state in psutil.net_if_stats().items() if state.isup]
    # Even with usage statistics off, Ray can ask the clouds' metadata services where it runs.
    assert interfaces == ["lo"], "These tests need a network namespace with only loopback: make test-ray"
    with pytest.MonkeyPatch.context() as patch:
        patch.setenv("RAY_USAGE_STATS_ENABLED", "0")
        patch.setenv("RAY_ENABLE_WINDOWS_OR_OSX_CLUSTER", "0")
        patch.setenv("PYTHONPATH", str(pytestconfig.rootpath))
        import ray

        # As under `command &` in a script. Ray's workers inherit this, and Ray cancels through SIGINT.
        handler = signal.signal(signal.SIGINT, signal.SIG_IGN)
        ray.init(address="local", num_cpus=2, include_dashboard=False, object_store_memory=80 * 2**20)
        signal.signal(signal.SIGINT, handler)
        yield
        ray.shutdown()


@pytest.fixture
async def client(start_gateway):
    async with start_gateway("smollm2") as gateway, GatewayClient(gateway.url) as client:
        gateway.engine.script = lambda body: gateway.encode("Hello<|im_end|>")
        yield client
        assert await client.list_sessions() == []


async def test_episodes_run_in_other_processes_with_the_runners_adapter(client):
    async def solve(*, session, repeat_index):
        await chat(session)
        return TaskResult(extra_info={"success": repeat_index == 1, "pid": os.getpid()})

    solve.reward_adapter = SubgoalFraction()
    batch = await client.run_batch([{}, {}], RayRunner(solve, num_cpus=1), n=2)
    assert [group.rewards for group in batch.groups] == [[0, 1], [0, 1]]
    assert os.getpid() not in {episode.metadata["pid"] for episode in batch.episodes}


@pytest.mark.parametrize(
    ("how", "message"),
    [("raise", "KeyError: 'oops'"), ("exit", "sys.exit(2)"), ("api", "404"), ("dict", "Return TaskResult")],
)
async def test_a_runners_own_fault_fails_its_episode_once(client, how, message):
    def solve(*, session):
        if how == "api":
            OpenAI(base_url=f"{session.base_url}/absent", api_key="x").models.list()
        if how == "dict":
            return {"reward": 1}
        raise KeyError("oops") if how == "raise" else SystemExit(2)

    episode = await client.run_episode({}, RayRunner(solve), retries=1)
    assert (episode.status, episode.attempts) == ("failed", 1)
    assert message in episode.error.splitlines()[0]


async def test_who_is_at_fault_and_what_each_earned_travel_from_the_worker(client, monkeypatch):
    async def solve(*, session, how):
        reply = (await ask(session, "policy"))["id"]
        if how == "nan":
            return TaskResult(float("nan"))
        return TaskResult(metrics={"tests": 1}, turn_rewards={reply: 0.5}, final_turn=reply)

    def flood(*, session):
        OpenAI(base_url=session.base_url, api_key=session.api_key, max_retries=0).models.list()

    async def flooding(**arguments):
        await chat(arguments["session"])
        monkeypatch.setattr("gateway_service.http.load.SESSION_SHARE", 0)
        return await RayRunner(flood)(**arguments)

    options = {"error_reward": -1, "retries": 1}
    batch = await client.run_batch([{"how": "well"}, {"how": "nan"}], RayRunner(solve), **options)
    flooded = await client.run_episode({}, flooding, **options)
    assert [
        (one.stop_reason, one.reward_score, one.reward_metrics) for one in (*batch.episodes, flooded)
    ] == [
        ("done", 0.5, {"tests": 1}),
        ("done", None, {}),
        ("error", -1, {}),
    ]
    assert "RateLimitError" in flooded.error


async def test_a_runners_own_timeout_and_a_setup_error_travel_from_the_worker(client):
    async def solve(*, session, is_set_up):
        await chat(session)
        raise OutOfTime("Too slow") if is_set_up else SetupError("No sandbox")

    episode = await client.run_episode({"is_set_up": True}, RayRunner(solve), timeout_reward=-1)
    assert (episode.stop_reason, episode.reward_score) == ("timeout", -1)
    with pytest.raises(SetupError, match="No sandbox"):
        await client.run_episode({"is_set_up": False}, RayRunner(solve))


@pytest.mark.parametrize("how", ["die", "disconnect"])
async def test_a_lost_task_is_run_again_in_a_new_session(client, tmp_path, how):
    def solve(*, session):
        chat_blocking(session)
        if not (tmp_path / "lost").exists():
            (tmp_path / "lost").touch()
            if how == "die":
                os._exit(1)
            raise ConnectionResetError
        return TaskResult(1)

    episode = await client.run_episode({}, RayRunner(solve), retries=1)
    assert (episode.status, episode.attempts, len(episode.trajectories)) == ("ok", 2, 1)


async def test_cancelling_ends_a_command_on_the_worker(client, tmp_path):
    pid = tmp_path / "pid"
    runner = RayRunner(CommandRunner(["sh", "-c", 'echo $$ > "$0"; exec sleep 600', pid]))
    task = asyncio.create_task(client.run_episode({"raw_prompt": ""}, runner))
    await until(lambda: pid.exists() and pid.read_text())
    task.cancel()
    await asyncio.wait([task])
    await until(lambda: not is_running(int(pid.read_text())))
