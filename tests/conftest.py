import os
import shutil

os.environ["TRITON_INTERPRET"] = "1"  # read when Triton is imported, which torch may do

import pytest
from hypothesis import HealthCheck, settings

from tests.support import checkpoints, kafka

settings.register_profile(
    "seeded",
    derandomize=True,
    deadline=None,
    database=None,
    suppress_health_check=list(HealthCheck),
)
settings.load_profile("seeded")


@pytest.fixture(scope="session", autouse=True)
def own_cache(tmp_path_factory):
    """Packed weights go here, and not into the user's cache."""
    folder = tmp_path_factory.mktemp("cache")
    os.environ["TAILRACE_CACHE_DIR"] = str(folder)
    yield
    shutil.rmtree(folder, ignore_errors=True)


@pytest.fixture(scope="session")
def tiny(tmp_path_factory):
    """The folder of a tiny Llama with a byte-level tokenizer and a chat template."""
    return checkpoints.save(tmp_path_factory.mktemp("tiny"), "served")


@pytest.fixture(scope="session")
def smol():
    """The name of a small real model, whose files are in the cache."""
    return checkpoints.cached(checkpoints.SMOL)


@pytest.fixture(scope="session")
def broker(tmp_path_factory):
    """The address of a real Kafka."""
    with kafka.broker(tmp_path_factory.mktemp("kafka")) as address:
        yield address


@pytest.fixture
def prefix():
    return f"t{os.urandom(4).hex()}"
