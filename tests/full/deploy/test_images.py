"""The Dockerfile's install steps, run without Docker, and then the programs that they installed."""

import json
import os
import re
import shutil
import subprocess
import sys
from pathlib import Path

import pytest

from tools.cluster.service import ROOT, Service, answers
from tools.support.gateway import connect, user
from tools.support.models import SMOLLM2, model_folder
from tools.support.processes import free_port
from tools.support.scripted_engine import ScriptedEngine


def stages():
    """Each stage's instructions, as pairs such as ("RUN", "pip install ...")."""
    found = {}
    for line in (ROOT / "Dockerfile").read_text().replace("\\\n", "").splitlines():
        if stage := re.fullmatch(r"FROM \S+ AS (\S+)", line):
            steps = found[stage[1]] = []
        elif line and not line.startswith("#"):
            steps.append(tuple(line.split(" ", 1)))
    return found


class Image:
    def __init__(self, folder):
        self.source, self.venv = folder / "source", folder / "venv"
        self.source.mkdir()
        python = Path(sys.base_prefix) / "bin"
        self.env = os.environ | {"VIRTUAL_ENV": str(self.venv), "PATH": f"{python}:{os.environ['PATH']}"}
        # Compiling all of torch and transformers would take most of the time.
        self.env |= {"PIP_COMPILE": "0", "PYTHONPATH": ""}
        if wheels := os.environ.get("PIP_FIND_LINKS"):
            self.env["TORCH_WHEELS"] = wheels

    def build(self, stage):
        for instruction, rest in stages()[stage]:
            if instruction == "COPY":
                self._copy(*rest.split())
            elif instruction == "ARG":
                self.env.setdefault(*rest.split("=", 1))
            elif instruction == "RUN":
                subprocess.run(rest, shell=True, cwd=self.source, env=self.env, check=True)
            else:
                assert instruction == "WORKDIR", f"This test cannot run {instruction}."

    def _copy(self, *paths):
        for name in paths[:-1]:
            assert f"!{name}" in (ROOT / ".dockerignore").read_text().split(), f"Docker would not see {name}."
            copy = shutil.copytree if (ROOT / name).is_dir() else shutil.copy
            copy(ROOT / name, self.source / paths[-1])

    def packages(self):
        return {path.name.partition("-")[0] for path in self.venv.glob("lib/*/site-packages/*.dist-info")}

    def service(self, stage, *flags):
        """The stage's own command, on loopback."""
        port, [program] = free_port(), json.loads(dict(stages()["runtime"])["ENTRYPOINT"])
        command = [self.venv / "bin" / program, *json.loads(dict(stages()[stage])["CMD"]), *flags]
        url, health = f"http://127.0.0.1:{port}", {"gateway": "readyz", "engine": "health"}[stage]
        command += ["--host", "127.0.0.1", "--port", port]
        return Service(
            self.source / f"{stage}.log", command, answers(f"{url}/{health}"), url=url, env=self.env
        )


@pytest.fixture(scope="module")
def image(tmp_path_factory):
    image = Image(tmp_path_factory.mktemp("image"))
    image.build("gateway-packages")
    image.gateway_packages = image.packages()
    yield image
    shutil.rmtree(image.venv)


def test_the_gateway_has_no_torch_and_is_not_root(image):
    assert "tokenizers" in image.gateway_packages
    assert "torch" not in image.gateway_packages
    assert dict(stages()["gateway"])["COPY"].startswith("--from=gateway-packages ")
    assert int(dict(stages()["runtime"])["USER"]) > 0


async def test_the_gateway_serves_a_turn(image):
    async with ScriptedEngine() as engine:
        service = image.service("gateway", "--engine", engine.url, "--model", model_folder("smollm2"))
        try:
            await service.start()
            async with connect(service.url, engine, "smollm2") as gateway:
                gateway.say("Hello")
                assert (await (await gateway.session()).chat([user("Hi")]))["content"] == "Hello"
        finally:
            service.kill()


async def test_the_engine_samples_with_no_cuda(image):
    image.build("engine-packages")
    assert not [name for name in image.packages() if name.startswith(("nvidia", "cuda"))]
    service = image.service("engine", "--model", SMOLLM2, "--threads", 1)
    try:
        await service.start()
        async with connect(service.url) as engine:
            sampling = {"max_new_tokens": 2, "temperature": 0}
            answer = await engine.request(
                "POST", "/generate", {"input_ids": [1], "sampling_params": sampling}
            )
        assert len(answer.json["output_ids"]) == 2
    finally:
        service.kill()
