"""Real SGLang, and its router, on loopback."""

import os
import tempfile
from contextlib import contextmanager
from pathlib import Path

import psutil

from tests.engines.support import CONTEXT_LENGTH, real_model
from tests.full.apart import serving
from tests.full.sglang.install import HERE, NEWEST, OLDEST, PYTHON, install
from tools.support.processes import free_port

ON_CPU = (
    "--device cpu --dtype float32 --attention-backend torch_native --sampling-backend pytorch "
    "--disable-overlap-schedule --sleep-on-idle --max-total-tokens 8192 --max-running-requests 16"
)
WITH_LORA = "--enable-lora --max-lora-rank 8 --lora-target-modules all --lora-backend torch_native"
ENVIRONMENT = {
    "SGLANG_USE_CPU_ENGINE": "1",
    "SGLANG_HOST_IP": "127.0.0.1",
    "GLOO_SOCKET_IFNAME": "lo",
    "HF_HUB_OFFLINE": "1",
    "DO_NOT_TRACK": "1",
    "OMP_NUM_THREADS": "1",
    # Or the first request with a penalty compiles for a minute.
    "TORCHDYNAMO_DISABLE": "1",
    "PYTHONDONTWRITEBYTECODE": "",
}


def sglang(*flags, version=NEWEST, model=None, port=None):
    """`version` may also be one of `install.OLDER_RELEASES`. The model is a folder, by default SmolLM2's."""
    model = model or real_model()
    command = [HERE / "launch.py", "--model-path", model, "--context-length", CONTEXT_LENGTH, *ON_CPU.split()]
    if version != OLDEST:
        command += ["--load-snapshot-publish-interval", 1]
    return _serving([*command, *flags], "/health", version, port)


def router(worker_url):
    metrics = ["--prometheus-host", "127.0.0.1", "--prometheus-port", free_port()]
    command = ["-m", "sglang_router.launch_router", "--worker-urls", worker_url, "--policy", "manual"]
    return _serving([*command, *metrics], "/readiness")


def server_on(port):
    """The process that `sglang` started there."""
    [server] = [child for child in psutil.Process().children() if str(port) in child.cmdline()]
    return server


@contextmanager
def _serving(arguments, ready_path, version=NEWEST, port=None):
    packages = {"PYTHONPATH": install(version)}
    port = port or free_port()
    command, url = [PYTHON, *arguments, "--host", "127.0.0.1", "--port", port], f"http://127.0.0.1:{port}"
    with tempfile.TemporaryDirectory() as folder:
        # By default, torch's processes would meet on a port of every interface.
        meeting = {"SGLANG_DISTRIBUTED_INIT_METHOD_OVERRIDE": f"file://{folder}/meeting"}
        environment = os.environ | ENVIRONMENT | meeting | packages
        with serving(command, url + ready_path, Path(folder, "log"), env=environment):
            yield url
