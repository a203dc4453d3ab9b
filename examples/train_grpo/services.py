"""An engine and a gateway, each in its own process. On a GPU, the engine would be SGLang."""

import socket
import subprocess
import sys
from collections.abc import Iterator
from contextlib import contextmanager

from client_sdk import InfrastructureError, SyncGatewayClient
from gateway_service.local_engine.process import embedded_engine

MODEL = "HuggingFaceTB/SmolLM2-135M-Instruct"


@contextmanager
def services(model: str, threads: int) -> Iterator[tuple[str, str]]:
    """Gives the gateway's URL and the engine's."""
    with embedded_engine(model, threads=threads) as engine_url:
        port = _free_port()
        flags = [f"--model={model}", f"--engine={engine_url}", f"--port={port}", "--log-level=warning"]
        with subprocess.Popen([sys.executable, "-m", "gateway_service", "serve", *flags]) as gateway:
            try:
                url = f"http://127.0.0.1:{port}"
                while not _answers(url):
                    if gateway.poll() is not None:
                        raise SystemExit("The gateway did not start. Its message is above.")
                yield url, engine_url
            finally:
                gateway.terminate()


def _free_port() -> int:
    with socket.create_server(("127.0.0.1", 0)) as listener:
        return int(listener.getsockname()[1])


def _answers(url: str) -> bool:
    try:
        with SyncGatewayClient(url) as gateway:
            gateway.list_engines()
    except InfrastructureError:
        return False
    return True
