"""Pipeline files, and a real Schema Registry."""

import contextlib
import json
import os
import shutil
import subprocess
import tarfile

import httpx
import yaml

from ops.kafka import toolchain
from ops.kafka.cluster import HOST, JVM_OPTIONS
from tests.support.processes import wait_for

APICURIO = "3.0.9"  # later versions need Java 21
COMPLETION = {"type": "completion", "body": {"prompt": "{{ value.text }}", "max_tokens": 4}}


def save(folder, name, topic_prefix="t", **sections):
    """A pipeline from PREFIX-NAME-in to PREFIX-NAME-out. `sections` add to its fields."""
    spec = {
        "input": {"topic": f"{topic_prefix}-{name}-in"} | sections.pop("input", {}),
        "request": sections.pop("request", COMPLETION),
        "output": {"topic": f"{topic_prefix}-{name}-out"} | sections.pop("output", {}),
    }
    path = folder / f"{name}.yaml"
    path.write_text(yaml.safe_dump(spec | sections, sort_keys=False))
    return path


def row(index, **more):
    return json.dumps({"id": index, "text": f"{index} to the sea"} | more).encode()


@toolchain.INSTALL_LOCK
def apicurio_jar():
    folder = toolchain.TOOLS / f"apicurio-{APICURIO}"
    if not folder.is_dir():
        partial = toolchain.TOOLS / "apicurio.partial"
        maven = shutil.which("mvn") or toolchain.from_conda_forge("mvn")
        artifact = f"-Dartifact=io.apicurio:apicurio-registry-app:{APICURIO}:tar.gz:all"
        subprocess.run(
            [maven, "-q", "-B", "dependency:copy", artifact, f"-DoutputDirectory={partial}"],
            env=os.environ | {"JAVA_HOME": str(toolchain.java().parent.parent)},
            check=True,
        )
        [archive] = partial.glob("*.tar.gz")
        with tarfile.open(archive) as opened:
            opened.extractall(partial, filter="data")
        archive.unlink()
        partial.rename(folder)
    [jar] = folder.glob("*-runner.jar")
    return jar


@contextlib.contextmanager
def registry(folder, port):
    """Apicurio Registry, with its data in memory. Yields the URL of its Confluent API."""
    url = f"http://{HOST}:{port}/apis/ccompat/v7"
    address = f"-Dquarkus.http.host={HOST}", f"-Dquarkus.http.port={port}"
    command = toolchain.java(), *JVM_OPTIONS, *address, "-jar", apicurio_jar()
    with (folder / "registry.log").open("ab") as log:
        process = subprocess.Popen(command, cwd=folder, stdout=log, stderr=log)

    def answers():
        assert process.poll() is None, (folder / "registry.log").read_text()
        with contextlib.suppress(httpx.HTTPError):
            return httpx.get(f"{url}/subjects").is_success

    try:
        wait_for(answers, 120, "the registry")
        yield url
    finally:
        process.kill()
        process.wait()
