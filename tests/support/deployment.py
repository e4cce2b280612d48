"""Gateways and engines as real processes around a real broker."""

import contextlib
import os
import signal

from tests.support.api import Api
from tests.support.processes import Service, wait_for

REQUEST_PARTITIONS = 4
SHORT_SESSION = "--kafka-session-timeout=2"  # so that a dead service's work moves soon


def launcher(core, delay):
    """Python's arguments for running `tailrace` with another core.

    `core` is "fake" for one that computes nothing, "paced" for the real one with `delay` seconds
    added to each step, or None for the real one as it is.
    """
    return ("-m", "tests.support.launcher", core, str(delay)) if core else ("-m", "tailrace")


class Deployment(contextlib.ExitStack):
    """Starts services under a topic prefix of their own, and stops them when it exits."""

    def __init__(self, broker, model, *flags, core=None, delay=0.003):
        super().__init__()
        self.broker = broker
        self.model = model
        self.prefix = f"t{os.urandom(4).hex()}"
        self.flags = (
            "--kafka",
            broker,
            "--topic-prefix",
            self.prefix,
            f"--request-partitions={REQUEST_PARTITIONS}",
            *flags,
        )
        self.launcher = launcher(core, delay)

    def gateway(self, *flags, **options):
        arguments = "gateway", "--model", self.model, "--port=0", "--max-reply-topics=8", *flags
        return self.enter_context(Service(*arguments, *self.flags, **options))

    def engine(self, *flags, model=None, **options):
        arguments = "engine", model or self.model, "--threads=1", *flags, *self.flags
        return self.enter_context(Service(*arguments, launcher=self.launcher, **options))


@contextlib.contextmanager
def frozen(service):
    """Suspend a service's processes for the block. Yields a function that wakes them sooner."""

    def thaw():
        with contextlib.suppress(ProcessLookupError):
            os.killpg(service.process.pid, signal.SIGCONT)

    os.killpg(service.process.pid, signal.SIGSTOP)
    try:
        yield thaw
    finally:
        thaw()


def status_of(api, engine):
    """What the gateway's /health says about an engine's process, or None if it does not list it."""
    for status in api.engines():
        if f"-{engine.process.pid}-" in status["id"]:
            return status
    return None


def connect(gateway, engines, key=None):
    """The gateway's API, once it sees exactly this many engines and each has partitions."""
    api = Api(gateway.url)
    if key:
        api.http.headers["authorization"] = f"Bearer {key}"

    def settled():
        found = api.engines()
        return len(found) == engines and all(engine["partitions"] for engine in found)

    wait_for(settled, 60, f"{engines} engines")
    return api
