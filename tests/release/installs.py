"""Runs the README's first lines outside the checkout, installed from git and from a wheel.

    python -m tests.release.installs

Git installs the last commit. The lines use port 8000, which must be free.
"""

import os
import re
import shlex
import shutil
import subprocess
import tempfile
from pathlib import Path

import httpx

from ops import wheels
from tests.support.processes import Service

ROOT = Path(__file__).parents[2]


def readme_lines():
    first, second, *_ = re.findall(r"```sh\n(.*?)```", (ROOT / "README.md").read_text(), re.DOTALL)
    return [*first.splitlines(), second]


def check(install, serve, call):
    uv = shutil.which("uv") or ROOT / ".tools/uv/bin/uv"
    with tempfile.TemporaryDirectory() as folder:
        commands = Path(folder, "bin")
        variables = os.environ | {
            "REPOSITORY": ROOT.as_uri(),
            "UV_TOOL_DIR": str(Path(folder, "tools")),
            "UV_TOOL_BIN_DIR": str(commands),
            "PATH": os.pathsep.join([str(commands), str(Path(uv).parent), os.environ["PATH"]]),
        }
        variables.pop("PYTHONPATH", None)
        where = {"cwd": folder, "env": variables}
        subprocess.run(["bash", "-c", install], check=True, **where)
        program, *arguments = shlex.split(serve)
        with Service(*arguments, python=commands / program, launcher=(), **where) as server:
            url = server.url
            assert "native CPU kernels" in server.output or "Triton" in server.output, server.output
            answer = subprocess.check_output(["bash", "-c", call], text=True, timeout=120, **where)
            assert '"finish_reason"' in answer, answer
            page = httpx.get(url).raise_for_status().text
            for path in re.findall(r'"(console/[^"]+)"', page):
                httpx.get(f"{url}/{path}").raise_for_status()
            subprocess.run([program, "chat", "-q", "Name a river."], check=True, **where)
    print(f"ok: {install}")


if __name__ == "__main__":
    install, serve, call = readme_lines()
    check(install, serve, call)
    wheel = wheels.build("3.13", ROOT / "dist")
    python = wheels.python_for("3.13")
    check(f"uv tool install --python {python} {wheel}", serve, call)
