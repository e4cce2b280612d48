"""Finds Java and Kafka's jars, and installs what is missing under the checkout."""

import asyncio
import hashlib
import os
import re
import shutil
import subprocess
import sys
from pathlib import Path

from filelock import FileLock

HERE = Path(__file__).parent
TOOLS = HERE.parent.parent / ".tools"
MIN_JAVA_VERSION = 17
INSTALL_LOCK = FileLock(TOOLS / "install.lock")  # several test processes may start at once


class KafkaSetupError(Exception):
    """The message is one line that says what is missing."""


def java() -> Path:
    found = shutil.which("java")
    if found and java_version(found) >= MIN_JAVA_VERSION:
        return Path(found).resolve()
    return from_conda_forge("java").resolve()


def java_version(program: str) -> int:
    answer = subprocess.run([program, "-version"], capture_output=True, text=True, check=False)
    match = re.search(r'version "(\d+)', answer.stderr)
    return int(match[1]) if match else 0


@INSTALL_LOCK
def jars() -> Path:
    """The folder of Kafka's jars, fetched once for each version of pom.xml."""
    pom = HERE / "pom.xml"
    folder = TOOLS / f"kafka-{hashlib.sha256(pom.read_bytes()).hexdigest()[:8]}"
    if folder.is_dir():
        return folder
    print("Fetching Kafka with Maven", file=sys.stderr)
    maven = shutil.which("mvn") or from_conda_forge("mvn")
    partial = folder.with_suffix(".partial")
    goal = "dependency:copy-dependencies", f"-DoutputDirectory={partial}"
    answer = subprocess.run(
        [maven, "--quiet", "--batch-mode", "--file", pom, *goal],
        env=os.environ | {"JAVA_HOME": str(java().parent.parent)},
        capture_output=True,
        text=True,
        check=False,
    )
    if answer.returncode:
        reason = (answer.stdout + answer.stderr).strip().partition("\n")[0]
        raise KafkaSetupError(f"Maven could not fetch Kafka: {reason}")
    return partial.rename(folder)


@INSTALL_LOCK
def from_conda_forge(program: str) -> Path:
    prefix = TOOLS / "java"
    if not (prefix / "installed").exists():
        print("Installing Java and Maven from conda-forge", file=sys.stderr)
        try:
            asyncio.run(install(prefix, f"openjdk {MIN_JAVA_VERSION}.*", "maven"))
        except Exception as error:  # the installer's errors share no base class
            raise KafkaSetupError(
                f"Kafka needs Java {MIN_JAVA_VERSION} and Maven; {program} is missing, and "
                f"conda-forge could not supply it ({' '.join(str(error).split())})"
            ) from error
        (prefix / "installed").touch()
    return prefix / "bin" / program


async def install(prefix: Path, *specs: str) -> None:
    import rattler

    system = rattler.VirtualPackage.detect()
    records = await rattler.solve(["conda-forge"], specs, virtual_packages=system)
    await rattler.install(records, prefix, show_progress=False)
