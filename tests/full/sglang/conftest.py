import pytest

from tests.engines.adapter import make_adapter
from tests.engines.support import real_model


@pytest.fixture(scope="session")
def adapter(tmp_path_factory):
    return make_adapter(real_model(), tmp_path_factory.mktemp("lora"))
