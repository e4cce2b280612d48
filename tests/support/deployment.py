"""Gateways and engines as real processes around a real broker."""

import contextlib
import os
import signal

from tests.support.api import Api
from tests.support.processes import Service, wait_for


def launcher(core, delay):
    return ("-m", "tests.support.launcher", core, str(delay)) if core else ("-m", "tailrace")


class Deployment(contextlib.ExitStack):
    def __init__(self, broker, model, *flags, core=None, delay=0.003):
        super().__init__()
        self.broker, self.model, self.prefix = broker, model, f"t{os.urandom(4).hex()}"
        self.flags = (
            "--kafka",
            broker,
            "--topic-prefix",
            self.prefix,
            "--request-partitions=4",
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
    os.killpg(service.process.pid, signal.SIGSTOP)
    try:
        yield
    finally:
        with contextlib.suppress(ProcessLookupError):
            os.killpg(service.process.pid, signal.SIGCONT)


def connect(gateway, engines, key=None):
    """The gateway's API, once it sees so many engines and each has partitions."""
    api = Api(gateway.url)
    if key:
        api.http.headers["authorization"] = f"Bearer {key}"

    def settled():
        found = api.engines()
        return len(found) == engines and all(engine["partitions"] for engine in found)

    wait_for(settled, 60, f"{engines} engines")
    return api
