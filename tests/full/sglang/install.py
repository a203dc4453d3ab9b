"""Makes .venv-sglang, unless it is up to date. SGLang pins its own transformers, so it lives apart.

An older release is a folder of the few packages that differ, which goes first on Python's path.
"""

import os
import shutil
import subprocess
import tomllib
import venv
from pathlib import Path

HERE = Path(__file__).parent
ROOT = HERE.parents[2]
VENV = ROOT / ".venv-sglang"
PYTHON = VENV / "bin" / "python"
CPU_WHEELS = "https://download.pytorch.org/whl/cpu/torch/"

[_PIN] = tomllib.loads((ROOT / "pyproject.toml").read_text())["dependency-groups"]["sglang"]
NEWEST = _PIN.removeprefix("sglang==")
OLDEST = "0.5.12"
OLDER_RELEASES = {
    OLDEST: ["transformers==5.6.0", "tokenizers==0.22.2"],
    "0.5.15.post1": ["transformers==5.12.1", "tokenizers==0.22.2"],
    "0.5.16": ["transformers==5.12.1", "tokenizers==0.22.2"],
}


def install(version=NEWEST):
    """Gives the PYTHONPATH under which `PYTHON` runs that version."""
    wanted = "\n".join([_PIN, (HERE / "requirements.txt").read_text()])
    if not _holds(VENV, wanted):
        venv.create(VENV, clear=True, symlinks=True, with_pip=True)
        subprocess.run([PYTHON, "-m", "pip", "install", "--quiet", "uv==0.13.15"], check=True)
        _fill(VENV, wanted)
    if version == NEWEST:
        return ""
    folder = ROOT / f".venv-sglang-{version}"
    wanted = "\n".join([f"sglang=={version}", *OLDER_RELEASES[version]])
    if not _holds(folder, wanted):
        shutil.rmtree(folder, ignore_errors=True)
        folder.mkdir()
        _fill(folder, wanted, "--target", folder)
    return str(folder)


def _holds(folder, wanted):
    installed = folder / "installed.txt"
    return installed.exists() and installed.read_text() == wanted


def _fill(folder, wanted, *options):
    draft = folder / "wanted.txt"
    draft.write_text(wanted)
    wheels = (os.environ.get("PIP_FIND_LINKS") or CPU_WHEELS).split()
    options = [*options, "--quiet", "--no-deps", "--no-config", *(f"--find-links={at}" for at in wheels)]
    subprocess.run(
        [PYTHON, "-m", "uv", "pip", "install", "--python", PYTHON, *options, "-r", draft], check=True
    )
    draft.rename(folder / "installed.txt")


if __name__ == "__main__":
    install()
