import pytest

from tailrace_gateway.frontend.catalog import load_model
from tailrace_gateway.settings import FrontendSettings
from tests.support.checkpoints import find


@pytest.fixture(scope="session")
def model(tiny):
    """The tiny checkpoint, as a gateway loads it."""
    return load_model(find(tiny), FrontendSettings())
