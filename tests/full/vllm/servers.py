"""Real vLLM on loopback, and its routes for trainers under the names that the contract uses."""

import os
import tempfile
from contextlib import contextmanager
from pathlib import Path

import aiohttp
from prometheus_client.parser import text_string_to_metric_families

from tests.engines.contract import EngineUnderTest
from tests.engines.support import CONTEXT_LENGTH, real_model
from tests.full.apart import serving
from tests.full.vllm.install import NEWEST, PYTHON, install, install_torchvision
from tools.support.processes import free_port

ON_CPU = "--dtype float32 --enforce-eager --kv-cache-memory-bytes 400000000 --max-num-seqs 16"
AS_DOCUMENTED = "--enable-scale-out --enable-prompt-tokens-details"
# The CPU kernels give a base request that is batched with an adapter's the last slot, so that stays empty.
WITH_LORA = "--enable-lora", "--max-loras", "4"
ENVIRONMENT = {
    "VLLM_NO_USAGE_STATS": "1",
    "DO_NOT_TRACK": "1",
    "HF_HUB_OFFLINE": "1",
    "VLLM_HOST_IP": "127.0.0.1",
    "GLOO_SOCKET_IFNAME": "lo",
    "VLLM_TARGET_DEVICE": "cpu",
    "VLLM_CPU_OMP_THREADS_BIND": "nobind",
    "OMP_NUM_THREADS": "1",
    "TORCHDYNAMO_DISABLE": "1",
    # The routes for pauses and for adapters.
    "VLLM_SERVER_DEV_MODE": "1",
    "VLLM_ALLOW_RUNTIME_LORA_UPDATING": "1",
}


@contextmanager
def vllm(*flags, version=NEWEST, model=None, vision=False, **variables):
    """It is a third party's build, so it gets an empty home and none of our environment."""
    packages, port = install(version), free_port()
    if vision:
        packages += os.pathsep + install_torchvision()
    # `vllm serve` looks for a package by the name `vllm`.
    command = [PYTHON, "-m", "vllm.entrypoints.openai.api_server", "--model", model or real_model()]
    command += ["--host", "127.0.0.1", "--port", port, "--max-model-len", CONTEXT_LENGTH]
    command += [*ON_CPU.split(), *AS_DOCUMENTED.split(), *flags]
    url = f"http://127.0.0.1:{port}"
    with tempfile.TemporaryDirectory() as home:
        environment = ENVIRONMENT | variables | {"HOME": home, "PATH": os.defpath, "PYTHONPATH": packages}
        with serving(command, f"{url}/health", Path(home, "log"), env=environment, cwd=home):
            yield VllmUnderTest(url)


class VllmUnderTest(EngineUnderTest):
    async def call(self, method, path, body=None, key=None):
        match path:
            case "/v1/loads":
                return {"loads": [await self._load()]}
            case "/pause_generation":
                await self.post("/pause?mode=" + ("abort" if body["mode"] == "abort" else "keep"))
            case "/continue_generation":
                await self.post("/resume")
            case "/update_weight_version":
                if body.get("abort_all_requests", True):
                    await self.post("/abort_requests")
                await self.post(path, new_version=body["new_version"])
            case "/update_weights_from_disk":
                weights = {"weights_path": body["model_path"]}
                await self.post("/collective_rpc", method="reload_weights", kwargs=weights)
                await self.post("/update_weight_version", new_version=body["weight_version"])
            case _:
                return await super().call(method, path, body, key)
        return {}

    async def post(self, path, **body):
        async with aiohttp.request("POST", self.url + path, json=body) as response:
            assert response.status == 200, await response.text()

    async def _load(self):
        async with aiohttp.request("GET", f"{self.url}/metrics") as response:
            lines = [line for line in (await response.text()).splitlines() if line.startswith("vllm:num_req")]
        counts = {one.name: one.samples[0].value for one in text_string_to_metric_families("\n".join(lines))}
        return {f"num_{state}_reqs": counts[f"vllm:num_requests_{state}"] for state in ("running", "waiting")}
