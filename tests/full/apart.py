"""Real engines, each in an environment and a process group of its own."""

import os
import shutil
import signal
import subprocess
import time
import urllib.request
import venv
from contextlib import contextmanager, suppress
from pathlib import Path

ROOT = Path(__file__).parents[2]
CPU_WHEELS = "https://download.pytorch.org/whl/cpu/torch/"
START_SECONDS = 900


def make_environment(folder, wanted):
    """`wanted` is the text of a requirements file. vLLM's /server_info fails where there is no pip."""
    if not _holds(folder, wanted):
        python = folder / "bin" / "python"
        venv.create(folder, clear=True, symlinks=True, with_pip=True)
        subprocess.run([python, "-m", "pip", "install", "--quiet", "uv==0.13.15"], check=True)
        _fill(python, folder, wanted)


def make_overlay(python, folder, wanted):
    """Packages that go first on that Python's path."""
    if not _holds(folder, wanted):
        shutil.rmtree(folder, ignore_errors=True)
        folder.mkdir()
        _fill(python, folder, wanted, "--target", folder)
    return str(folder)


@contextmanager
def serving(command, ready_url, log, **options):
    with log.open("wb") as output:
        process = subprocess.Popen(
            list(map(str, command)), stdout=output, stderr=output, process_group=0, **options
        )
    try:
        _wait_for(ready_url, process, log)
        yield
    finally:
        with suppress(ProcessLookupError):
            os.killpg(process.pid, signal.SIGKILL)
        process.wait()


def _wait_for(url, process, log):
    deadline = time.monotonic() + START_SECONDS
    direct = urllib.request.build_opener(urllib.request.ProxyHandler({}))
    while process.poll() is None and time.monotonic() < deadline:
        with suppress(OSError), direct.open(url, timeout=30):
            return
        time.sleep(0.5)
    raise RuntimeError(f"The server did not start:\n{log.read_text()[-5000:]}")


def _holds(folder, wanted):
    installed = folder / "installed.txt"
    return installed.exists() and installed.read_text() == wanted


def _fill(python, folder, wanted, *options):
    draft = folder / "wanted.txt"
    draft.write_text(wanted)
    wheels = (os.environ.get("PIP_FIND_LINKS") or CPU_WHEELS).split()
    options = [*options, "--quiet", "--no-deps", "--no-config", *(f"--find-links={at}" for at in wheels)]
    subprocess.run(
        [python, "-m", "uv", "pip", "install", "--python", python, *options, "-r", draft], check=True
    )
    draft.rename(folder / "installed.txt")
