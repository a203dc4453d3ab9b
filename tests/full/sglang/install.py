"""Makes .venv-sglang, unless it is up to date. SGLang pins its own transformers, so it lives apart."""

import os
import subprocess
import tomllib
import venv
from pathlib import Path

HERE = Path(__file__).parent
ROOT = HERE.parents[2]
VENV = ROOT / ".venv-sglang"
PYTHON = VENV / "bin" / "python"
CPU_WHEELS = "https://download.pytorch.org/whl/cpu/torch/"


def install():
    sglang = tomllib.loads((ROOT / "pyproject.toml").read_text())["dependency-groups"]["sglang"]
    wanted = "\n".join([*sglang, (HERE / "requirements.txt").read_text()])
    installed, draft = VENV / "installed.txt", VENV / "wanted.txt"
    if installed.exists() and installed.read_text() == wanted:
        return
    venv.create(VENV, clear=True, symlinks=True, with_pip=True)
    draft.write_text(wanted)
    wheels = (os.environ.get("PIP_FIND_LINKS") or CPU_WHEELS).split()
    subprocess.run([PYTHON, "-m", "pip", "install", "--quiet", "uv==0.13.15"], check=True)
    options = ["--quiet", "--no-deps", "--no-config", *(f"--find-links={place}" for place in wheels)]
    subprocess.run(
        [PYTHON, "-m", "uv", "pip", "install", "--python", PYTHON, *options, "-r", draft], check=True
    )
    draft.rename(installed)


if __name__ == "__main__":
    install()
