"""The checkout and a release, each run only through its command."""

import contextlib
import os
import sys
import time
from dataclasses import dataclass
from pathlib import Path

import httpx

from tests.support.processes import Service, wait_for

ROOT = Path(__file__).parents[2]
RECORDED = Path(__file__).parent / "recorded"
RELEASES = sorted(folder.name for folder in RECORDED.glob("*"))
MODEL_NAME = "tiny"
API_KEY = "sample-key"
AUTHORIZATION = {"Authorization": f"Bearer {API_KEY}"}


@dataclass(frozen=True)
class Build:
    name: str
    python: str
    launcher: tuple[str, ...] = ("-m", "tailrace")

    @classmethod
    def of_release(cls, release):
        python = ROOT / ".tools" / f"release-{release}" / "venv" / "bin" / "python"
        if not python.exists():
            sys.exit(f"{release} is not built: run this through make, with RELEASE={release}")
        return cls(release, str(python))

    def start(self, *arguments, **variables):
        # Without -I, a release would import the checkout's `tailrace` from the working directory.
        launcher = "-I", *self.launcher
        environment = clean_environment() | variables
        return Service(*arguments, python=self.python, launcher=launcher, env=environment)

    def run_batch(self, models, lines, results):
        """Start `run-batch` with the flags that a recorded output was begun with."""
        flags = "--model", models / "model", "--served-model-name", MODEL_NAME, "--threads=1"
        return self.start("run-batch", "-i", lines, "-o", results, *flags)


CHECKOUT = Build("checkout", sys.executable)


def clean_environment():
    ours = "TAILRACE_", "VLLM_", "OTEL_"
    return {name: value for name, value in os.environ.items() if not name.startswith(ours)}


def engine_flags(models):
    adapter = f"--lora-modules=tuned={models / 'adapter'}"
    return models / "model", f"--served-model-name={MODEL_NAME}", adapter, "--threads=1"


class Fleet(contextlib.ExitStack):
    """Gateways and engines of any build, around one broker. Gateways ask for `API_KEY`."""

    def __init__(self, broker, models, partitions=1):
        super().__init__()
        self.broker = broker
        self.models = models
        self.prefix = f"t{os.urandom(4).hex()}"
        self.flags = (
            f"--kafka={broker}",
            f"--topic-prefix={self.prefix}",
            f"--request-partitions={partitions}",
        )

    def gateway(self, build, *flags):
        model = f"--model={MODEL_NAME}={self.models / 'model'}"
        own = "--port=0", "--max-reply-topics=2", "--no-log-requests"
        arguments = "gateway", model, *own, *self.flags, *flags
        # The key is given in vLLM's variable, because that is part of the surface too.
        return self.enter_context(build.start(*arguments, VLLM_API_KEY=API_KEY))

    def engine(self, build, *flags):
        arguments = "engine", *engine_flags(self.models), "--port=0", *self.flags, *flags
        return self.enter_context(build.start(*arguments))


def client():
    return httpx.AsyncClient(headers=AUTHORIZATION, timeout=120)


def engine_url(engine):
    return engine.says(r"Metrics +(\S+)/metrics")[1]


def wait_until_serving(gateway, engines=1):
    """Wait until the gateway knows of so many engines, and they have taken their partitions."""

    def is_serving():
        time.sleep(0.2)  # asking without a pause would slow the start that is waited for
        health = http.get("/health").json()
        found = [engine for model in health["models"].values() for engine in model["engines"]]
        return len(found) == engines and all(engine["partitions"] for engine in found)

    with httpx.Client(base_url=gateway.url, headers=AUTHORIZATION, timeout=60) as http:
        wait_for(is_serving, 180, f"{engines} engines")


def finish(process):
    """The output of a command that must succeed."""
    with process:
        assert process.process.wait(180) == 0, process.output
        return process.output
