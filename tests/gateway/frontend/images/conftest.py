import pytest

from tests.support import vision


@pytest.fixture(scope="package")
def qwen(tmp_path_factory):
    return vision.save(tmp_path_factory.mktemp("qwen"), "qwen3-vl")
