"""What the docs promise of the deployment, which no schema can know."""

import json
import re
import shutil
import subprocess

import pytest
import yaml

from gateway_service.cli import engine, serve
from gateway_service.settings import Settings
from tools.cluster.service import ROOT, tool

KEYS = ["GATEWAY_ADMIN_KEY", "ENGINE_API_KEY", "ENGINE_ADMIN_API_KEY", "REDIS_PASSWORD"]
# Any other key, such as `ulimits`, `sysctls`, `cpus` or `cap_add`, must first be shown to work on every host.
GRANTED_BY_ANY_HOST = {
    *(
        "build",
        "command",
        "depends_on",
        "deploy",
        "entrypoint",
        "env_file",
        "environment",
        "healthcheck",
        "image",
    ),
    *("logging", "network_mode", "networks", "ports", "profiles", "restart", "shm_size", "stop_grace_period"),
    *("user", "volumes"),
}


def services(project, **env):
    command = [tool("docker-compose"), "--profile", "metrics", "config", "--format", "json"]
    return json.loads(subprocess.check_output(command, cwd=project, env={"HOME": project} | env))["services"]


def pod(name):
    first, *_ = yaml.safe_load_all((ROOT / f"deploy/kubernetes/{name}.yaml").read_text())
    return first["spec"]["template"]["spec"]


@pytest.mark.parametrize("kind", ["sglang", "cpu"])
def test_only_the_balancer_is_published_beyond_loopback(project, kind):
    found = services(project, ENGINE=kind)
    hosts = {name: [port.get("host_ip") for port in s["ports"]] for name, s in found.items() if "ports" in s}
    assert hosts == {"balancer": [None], "engine": ["127.0.0.1"], "prometheus": ["127.0.0.1"]}


def test_the_cpu_engine_takes_the_place_of_sglang_and_asks_for_no_gpu(project):
    gpu, cpu = services(project)["engine"], services(project, ENGINE="cpu")["engine"]
    assert gpu["image"].startswith("lmsysorg/sglang:")
    assert gpu["deploy"]["resources"]["reservations"]["devices"][0]["capabilities"] == ["gpu"]
    assert (cpu["build"]["target"], cpu["build"]["context"]) == ("engine", str(project))
    assert "deploy" not in cpu


@pytest.mark.parametrize("kind", ["sglang", "cpu"])
def test_no_service_asks_for_a_limit_that_a_host_may_refuse(project, kind):
    for name, service in services(project, ENGINE=kind).items():
        assert service.keys() <= GRANTED_BY_ANY_HOST, name
        assert "ulimits" not in service.get("build", {}), name
        resources = service.get("deploy", {}).get("resources", {})
        assert not resources.get("limits") and resources.get("reservations", {}).keys() <= {"devices"}, name


def test_the_manuals_override_file_raises_the_limits(project):
    [override] = re.findall(r"```yaml\n(.*?)```", (ROOT / "docs/sizing.md").read_text(), re.DOTALL)
    (project / "docker-compose.override.yml").write_text(override)
    limits = {name: service["ulimits"] for name, service in services(project).items() if "ulimits" in service}
    files = {"nofile": 262144}
    assert limits == {"balancer": files, "gateway": files, "engine": files | {"memlock": -1}}


def test_the_checkpoints_folder_is_shipped_and_its_contents_are_ignored(project):
    mounts = {mount["target"]: mount["source"] for mount in services(project)["engine"]["volumes"]}
    assert mounts["/checkpoints"] == str(project / "checkpoints")
    shutil.copy(ROOT / ".gitignore", project)
    (project / "checkpoints/step-1").mkdir(parents=True)
    (project / "checkpoints/step-1/model.safetensors").touch()
    shutil.copy(ROOT / "checkpoints/.gitignore", project / "checkpoints")
    listing = "git init --quiet && git ls-files --others --exclude-standard checkpoints"
    assert subprocess.check_output(listing, shell=True, cwd=project) == b"checkpoints/.gitignore\n"
    for_docker = (ROOT / ".dockerignore").read_text().splitlines()
    assert "*" in for_docker and not any(line.startswith("!checkpoints") for line in for_docker)


def test_no_key_has_a_default(project):
    assert services(project)["keys"]["environment"] == dict.fromkeys(KEYS)


@pytest.mark.parametrize(("start", "newline"), [("", "\n"), ("\ufeff", "\r\n")])
def test_dot_env_gives_keys_and_any_setting_of_the_gateway(project, start, newline):
    lines = ["GATEWAY_ADMIN_KEY=mine", "", "GATEWAY_PUBLIC_URL=https://rl.example", "GATEWAY_WORKERS=2", ""]
    (project / ".env").write_text(start + newline.join(lines))
    found = services(project)
    assert found["keys"]["environment"]["GATEWAY_ADMIN_KEY"] == "mine"
    assert found["gateway"]["environment"]["GATEWAY_PUBLIC_URL"] == "https://rl.example"
    assert found["gateway"]["environment"]["GATEWAY_WORKERS"] == "2"


def test_each_service_waits_for_those_it_needs(project):
    found = services(project)
    waits = {
        name: {on: how["condition"] for on, how in s.get("depends_on", {}).items()}
        for name, s in found.items()
    }
    assert waits["balancer"] == {"gateway": "service_healthy"}
    assert waits["gateway"] == {"redis": "service_healthy", "engine": "service_healthy"}
    assert waits["redis"] == waits["engine"] == {"keys": "service_completed_successfully"}
    assert all(found[name]["healthcheck"]["test"] for name in ("gateway", "redis", "engine"))


@pytest.mark.parametrize(("env", "grace"), [({}, "10m10s"), ({"GATEWAY_DRAIN_SECONDS": "30"}, "40s")])
def test_compose_waits_for_the_drain(project, env, grace):
    found = services(project, **env)
    assert found["gateway"]["stop_grace_period"] == found["balancer"]["stop_grace_period"] == grace
    drain = float(found["gateway"]["environment"]["GATEWAY_DRAIN_SECONDS"])
    assert drain == float(env.get("GATEWAY_DRAIN_SECONDS", Settings.drain_seconds))


@pytest.mark.parametrize(("line", "seconds"), [("", "540"), ("GATEWAY_ENGINE_RESTART_SECONDS=0", "0")])
def test_turns_wait_for_an_engine_that_restarts_and_nothing_restarts_with_it(project, line, seconds):
    (project / ".env").write_text(line)
    found = services(project)
    assert found["gateway"]["environment"]["GATEWAY_ENGINE_RESTART_SECONDS"] == seconds
    assert "GATEWAY_ENGINE_RESTART_SECONDS" in {flag.envvar for flag in serve.command.params}
    assert found["engine"]["restart"] == "unless-stopped"
    assert not any(how.get("restart") for s in found.values() for how in s.get("depends_on", {}).values())


def test_the_commands_take_the_flags_that_compose_gives(project):
    found = services(project, ENGINE="cpu", MODEL="/checkpoints/my model", ENGINE_FLAGS="--threads 2")
    assert serve.command.make_context("serve", found["gateway"]["command"]).params["host"] == "0.0.0.0"
    flags = engine.command.make_context("engine", found["engine"]["command"]).params
    assert (flags["model"], flags["threads"]) == ("/checkpoints/my model", 2)


def test_kubernetes_waits_for_the_drain_and_sets_only_real_settings():
    gateway = pod("gateway")
    [container] = gateway["containers"]
    env = {variable["name"]: variable.get("value") for variable in container["env"]}
    _, pause = container["lifecycle"]["preStop"]["exec"]["command"]
    assert gateway["terminationGracePeriodSeconds"] > int(pause) + int(env["GATEWAY_DRAIN_SECONDS"])
    assert env.keys() - {flag.envvar for flag in serve.command.params} == {"REDIS_PASSWORD"}


def test_kubernetes_gives_redis_the_settings_of_redis_conf():
    arguments = pod("redis")["containers"][0]["args"]
    given = dict(zip(arguments[::2], arguments[1::2], strict=True))
    lines = (ROOT / "deploy/redis.conf").read_text().splitlines()
    settings = [line.split() for line in lines if line and not line.startswith("#")]
    assert ["appendfsync", "always"] in settings
    assert all(given[f"--{name}"] == value.strip('"') for name, value in settings)


def test_kubernetes_keeps_replicas_that_have_no_engine_and_kills_frozen_ones():
    [container] = pod("gateway")["containers"]
    ready, alive = container["readinessProbe"], container["livenessProbe"]
    assert ready["httpGet"]["path"] == alive["httpGet"]["path"] == "/healthz"
    noticed = alive["periodSeconds"] + alive["failureThreshold"] * alive["timeoutSeconds"]
    assert noticed + alive["terminationGracePeriodSeconds"] < 30
