"""Each validator passes the files as they are, and fails on a planted mistake."""

import os
import subprocess

import pytest

from tools.cluster.service import ROOT, tool

MANIFESTS = " ".join(str(path.relative_to(ROOT)) for path in sorted(ROOT.glob("deploy/kubernetes/*.yaml")))
COMPOSE = "docker-compose --profile metrics config --quiet"
KUBERNETES = f"kubernetes-validate --strict {MANIFESTS}"
HAPROXY = "haproxy -c -dW -f deploy/haproxy.cfg"
PROMTOOL = "promtool check config deploy/prometheus.yml"
HADOLINT = "hadolint Dockerfile"


def validate(project, command):
    name, *arguments = command.split()
    env = {"PATH": os.environ["PATH"], "HOME": str(project)}
    return subprocess.run([tool(name), *arguments], cwd=project, env=env, capture_output=True, text=True)


@pytest.mark.parametrize("command", [COMPOSE, KUBERNETES, HAPROXY, PROMTOOL, HADOLINT])
def test_the_files_are_valid(project, command):
    result = validate(project, command)
    assert result.returncode == 0, result.stdout + result.stderr
    # Such as a resource for which there is no schema.
    assert "WARN" not in (result.stdout + result.stderr).upper()


@pytest.mark.parametrize(
    ("command", "file", "right", "wrong"),
    [
        (COMPOSE, "docker-compose.yml", "stop_grace_period", "stop_grace"),
        (COMPOSE, "deploy/engines.yml", "sglang-cache", "no-such-volume"),
        (KUBERNETES, "deploy/kubernetes/gateway.yaml", "readinessProbe", "readyProbe"),
        (KUBERNETES, "deploy/kubernetes/redis.yaml", "6379", "sixty"),
        (KUBERNETES, "deploy/kubernetes/engine.yaml", "serviceName", "serviceTitle"),
        (HAPROXY, "deploy/haproxy.cfg", "abortonclose", "abortonexit"),
        (PROMTOOL, "deploy/prometheus.yml", "dns_sd_configs", "dns_configs"),
        (HADOLINT, "Dockerfile", "USER 10001", "USER root"),
    ],
)
def test_a_planted_mistake_is_found(project, command, file, right, wrong):
    path = project / file
    path.write_text(path.read_text().replace(right, wrong))
    result = validate(project, command)
    assert result.returncode != 0
    assert wrong.split()[-1] in result.stdout + result.stderr
