"""Makes .venv-sglang, unless it is up to date. SGLang pins its own transformers, so it lives apart.

An older release is a folder of the few packages that differ, which goes first on Python's path.
"""

import tomllib
from pathlib import Path

from tests.full.apart import ROOT, make_environment, make_overlay

HERE = Path(__file__).parent
VENV = ROOT / ".venv-sglang"
PYTHON = VENV / "bin" / "python"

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
    make_environment(VENV, "\n".join([_PIN, (HERE / "requirements.txt").read_text()]))
    if version == NEWEST:
        return ""
    wanted = "\n".join([f"sglang=={version}", *OLDER_RELEASES[version]])
    return make_overlay(PYTHON, ROOT / f".venv-sglang-{version}", wanted)


if __name__ == "__main__":
    install()
