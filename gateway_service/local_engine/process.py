"""The embedded engine as a child process. This module imports no torch."""

import os
import subprocess
import sys
import threading
from collections.abc import Iterable, Iterator, Mapping
from contextlib import contextmanager

from gateway_service.errors import StartupError

DEFAULT_MODEL = "HuggingFaceTB/SmolLM2-135M-Instruct"
READY = "Engine ready at "


@contextmanager
def embedded_engine(
    model: str = DEFAULT_MODEL,
    *,
    context_length: int | None = None,
    threads: int | None = None,
    lora_paths: Mapping[str, str] | None = None,
) -> Iterator[str]:
    """Gives the URL of an engine on a free loopback port, with no keys, once it is ready."""
    command = [sys.executable, "-m", "gateway_service", "engine", f"--model={model}", "--port=0", "--child"]
    command += [f"--context-length={context_length}"] if context_length else []
    command += [f"--threads={threads}"] if threads else []
    command += [f"--lora-paths={name}={folder}" for name, folder in (lora_paths or {}).items()]
    child = subprocess.Popen(
        command,
        stdin=subprocess.PIPE,
        stdout=subprocess.PIPE,
        stderr=subprocess.STDOUT,
        text=True,
        errors="replace",
        # Ctrl-C is for the parent, which still needs its engine while it drains.
        start_new_session=True,
    )
    assert child.stdout
    relay = threading.Thread(target=_relay, args=(child.stdout,), daemon=True)
    with child:
        try:
            url = _url_in(child.stdout)
            relay.start()
            yield url
        finally:
            child.kill()
            if relay.is_alive():
                relay.join()


def exit_with_parent() -> None:
    """For the child: its input ends when the parent does, however that dies."""

    def watch() -> None:
        os.read(0, 1)
        os._exit(0)

    threading.Thread(target=watch, daemon=True).start()


def _url_in(output: Iterable[str]) -> str:
    last = "The embedded engine ended without a word. It may have run out of memory."
    for line in output:
        if line.startswith(READY):
            return line.removeprefix(READY).split()[0]
        last = line.strip().removeprefix("Error: ") or last
    raise StartupError(last)


def _relay(output: Iterable[str]) -> None:
    for line in output:
        sys.stderr.write(line)
