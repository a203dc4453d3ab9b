import pytest
from click.testing import CliRunner

from gateway_service.cli import main


@pytest.fixture
def show(tmp_path):
    def show(batch, *words):
        batch.save(tmp_path / "batch.jsonl")
        result = CliRunner().invoke(main, ["show", str(tmp_path / "batch.jsonl"), *words])
        assert result.exit_code == 0, result.output
        return result.output

    return show
