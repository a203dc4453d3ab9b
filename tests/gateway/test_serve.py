"""The `serve` command, as real processes."""

import asyncio
import re
import resource
import shutil
import signal
import socket
import subprocess
from urllib.parse import urlsplit

import psutil
import pytest
from click import FloatRange, IntRange
from click.testing import CliRunner

from gateway_service.cli import main
from tests.gateway.agents import talk
from tests.support.ledger import assert_exact_and_once
from tools.support.gateway import connect, start_gateway, user
from tools.support.models import model_folder
from tools.support.processes import COMMAND, ServeProcess, free_port
from tools.support.scripted_engine import ScriptedEngine


@pytest.fixture
async def engine():
    async with ScriptedEngine(model=str(model_folder("smollm2")), api_key="engine-secret") as engine:
        yield engine


def replica(engine, *flags, **env):
    return ServeProcess("--engine", engine.url, *flags, env={"GATEWAY_ENGINE_API_KEY": "engine-secret"} | env)


async def test_kill_9_between_turns_loses_nothing_and_logs_hold_no_secret(engine, redis_url):
    async with (
        replica(engine, GATEWAY_REDIS=redis_url, GATEWAY_ADMIN_KEY="admin-secret") as process,
        connect(process.url, engine, "smollm2", "admin-secret") as gateway,
    ):
        session = await gateway.session()
        history = await talk(session, [user("A private prompt.")], "One.", "Two.")
        await process.kill()
        await process.start()
        await talk(session, [*history, user("More.")], "Three.")
        assert (await session.ask([{"role": "private", "content": ""}])).status == 400
        for method, status in [("countTokens", 200), ("embedContent", 404)]:
            path = f"/v1beta/models/policy:{method}?key={session.api_key}"
            body = {"contents": {"parts": {"text": "A private prompt."}}}
            assert (await gateway.request("POST", path, body, key="")).status == status

        [row] = await session.rows()
        assert_exact_and_once([row], engine.log)
        logged = [
            (event["session_id"], event["turn_id"]) for event in process.events() if event["event"] == "turn"
        ]
        assert logged == [(session.session_id, turn.id) for turn in row.turns]
        assert not any(word in process.log.read_text() for word in ("secret", "private", session.api_key))


async def test_sigterm_lets_a_turn_finish(engine):
    async with replica(engine) as process, connect(process.url, engine, "smollm2") as gateway:
        assert "in memory" in process.events()[0]["sessions"]
        session = await gateway.session()
        gateway.say("One.", hold=(hold := asyncio.Event()))
        asking = asyncio.create_task(session.chat([user("Hi.")]))
        await engine.asked()
        process.process.send_signal(signal.SIGTERM)
        await asyncio.sleep(0.3)
        hold.set()
        assert (await asking)["content"] == "One."
        assert await process.ended() == 0


async def test_the_usual_limit_of_open_files_is_raised(engine):
    process, (_, hard) = replica(engine), resource.getrlimit(resource.RLIMIT_NOFILE)
    resource.setrlimit(resource.RLIMIT_NOFILE, (hard, hard))
    process.command[:0] = ["sh", "-c", 'ulimit -Sn 1024 && ulimit -Hn 2048 && exec "$@"', "sh"]
    async with process, connect(process.url, engine, "smollm2") as gateway:
        for _ in range(1100):
            gateway.cleanups.enter_context(socket.create_connection(("127.0.0.1", process.port)))
        async with asyncio.timeout(60):
            await talk(await gateway.session(), [user("Hi.")], "One.")
        serving = process.events()[0]
        assert (serving["open_files"], serving["max_agents"]) == (2048, 960)


@pytest.mark.parametrize("waits_for_answer", [True, False])
async def test_a_connection_that_its_client_closed_frees_its_file(waits_for_answer):
    async with start_gateway("smollm2") as gateway:
        for _ in range(5):
            reader, writer = await asyncio.open_connection("127.0.0.1", urlsplit(gateway.url).port)
            writer.write(b"GET /healthz HTTP/1.1\r\nHost: gateway\r\n\r\n")
            if waits_for_answer:
                await reader.readuntil(b"\r\n\r\n")
            writer.write_eof()
            await asyncio.wait_for(reader.read(), 60)
            assert reader.at_eof()
            writer.close()


async def test_metrics_add_up_over_workers_and_all_drain_together(engine, redis_url):
    async with replica(engine, "--redis", redis_url, "--workers", 2) as process:
        async with asyncio.timeout(120):
            while len(process.events()) < 2:
                await asyncio.sleep(0.05)
        workers = [
            child
            for child in psutil.Process(process.process.pid).children()
            if "spawn_main" in str(child.cmdline())
        ]
        for sleeper in workers:
            sleeper.suspend()
            async with connect(process.url, engine, "smollm2") as gateway:
                await talk(await gateway.session(), [user("Hi.")], "One.")
                turns = await gateway.metric("gateway_turns_total")
            sleeper.resume()
        assert turns == 2
        async with connect(process.url, engine, "smollm2") as gateway:
            gateway.say("Last.", hold=(hold := asyncio.Event()))
            asking = asyncio.create_task((await gateway.session()).chat([user("Hi.")]))
            await engine.asked(3)
            process.process.terminate()
            with pytest.raises(ConnectionError):
                async with asyncio.timeout(30):
                    while True:
                        (await asyncio.open_connection("127.0.0.1", process.port))[1].close()
                        await asyncio.sleep(0.05)
            hold.set()
            assert (await asking)["content"] == "Last."
        assert await process.ended() == 0
        assert not any(worker.is_running() for worker in workers)


async def refusal(*flags):
    run = await asyncio.to_thread(
        subprocess.run, [*COMMAND, "serve", *map(str, flags)], capture_output=True, timeout=120
    )
    assert run.returncode == 1
    [line] = run.stderr.decode().splitlines()
    return line


@pytest.mark.parametrize("flag", ["--keep-alive-seconds", "--engine-wait-seconds", "--drain-seconds"])
def test_nan_is_no_time(flag):
    result = CliRunner().invoke(main, ["serve", "--engine", "none", flag, "nan"])
    assert result.exit_code == 2
    assert f"'{flag}': 'nan' is not a number of seconds" in result.output


@pytest.mark.parametrize("name", ["serve", "engine", "run", "session", "show"])
def test_a_number_with_a_unit_is_told_what_to_write(name):
    options = [
        one for one in main.get_command(None, name).params if isinstance(one.type, (IntRange, FloatRange))
    ]
    assert options
    for option in options:
        flag = option.opts[-1]
        result = CliRunner().invoke(main, [name, flag, "1GB"])
        assert result.exit_code == 2
        assert re.search(rf"'{flag}': '1GB' is not a (whole )?number.* with no unit", result.output)
        assert ("1073741824 for 1 GiB" in result.output) == flag.endswith("-bytes")


async def test_start_up_faults_take_one_line(tmp_path):
    shutil.copy(model_folder("smollm2") / "tokenizer.json", tmp_path)
    quiet = ["--engine", "none", "--port", 0]
    with socket.create_server(("127.0.0.1", 0)) as taken:
        assert "--port" in await refusal("--port", taken.getsockname()[1])
    assert "no-such-model" in await refusal(*quiet, "--model", tmp_path / "no-such-model")
    assert "chat template" in await refusal(*quiet, "--model", tmp_path)
    assert "--model" in await refusal(*quiet)
    assert "--admin-key" in await refusal(*quiet, "--host", "0.0.0.0")
    assert "--redis" in await refusal(*quiet, "--workers", 2)
    assert "--engine" in await refusal("--port", 0, "--engine", f"http://127.0.0.1:{free_port()}")
    line = await refusal(*quiet, "--redis", f"redis://:hunter2@127.0.0.1:{free_port()}")
    assert "--redis" in line
    assert "hunter2" not in line
