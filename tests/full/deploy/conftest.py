import shutil

import pytest

from tools.cluster.service import ROOT


@pytest.fixture
def project(tmp_path):
    """A copy of the deployment files, with no .env."""
    shutil.copytree(ROOT / "deploy", tmp_path / "deploy")
    for name in ("Dockerfile", "docker-compose.yml"):
        shutil.copy(ROOT / name, tmp_path)
    return tmp_path
