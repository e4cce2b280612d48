import importlib.metadata
import site
import subprocess
import sys
from pathlib import Path

import pytest

TORCH_PACKAGES = ("torch", "functorch", "triton", "nvidia", "cuda")


@pytest.fixture(scope="session")
def python_without_torch(tmp_path_factory):
    """An interpreter that has every package of this one but torch."""
    folder = tmp_path_factory.mktemp("light")
    subprocess.run([sys.executable, "-m", "venv", "--without-pip", folder], check=True)
    [packages] = folder.glob("lib/python*/site-packages")
    for entry in Path(site.getsitepackages()[0]).iterdir():
        if not entry.name.startswith(TORCH_PACKAGES):
            (packages / entry.name).symlink_to(entry)
    python = folder / "bin" / "python"
    assert importlib.metadata.version("torch")
    assert subprocess.run([python, "-c", "import torch"], capture_output=True).returncode
    return python
