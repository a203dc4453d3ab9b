import psutil
import pytest

from tests.full.harnesses.harnesses import Workplace


@pytest.fixture
def workplace(tmp_path):
    if [name for name, interface in psutil.net_if_stats().items() if interface.isup] != ["lo"]:
        pytest.exit("The harnesses must not reach a network. Run them with `make test-harnesses`.", 1)
    return Workplace(tmp_path)
