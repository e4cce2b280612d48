"""`tailrace`, with another core: `python -m tests.support.launcher fake|paced DELAY ARGUMENTS`."""

import sys

from tailrace import cli
from tailrace_engine.worker import launch
from tests.support.fakes import FakeCoreFactory, PacedCoreFactory

if __name__ == "__main__":
    kind, delay, worker = sys.argv.pop(1), float(sys.argv.pop(1)), launch.EngineWorker

    def with_another_core(bus, build, card, settings, *more):
        fake = FakeCoreFactory(
            delay=delay,
            max_num_seqs=settings.max_num_seqs,
            max_model_len=settings.max_model_len or FakeCoreFactory.max_model_len,
        )
        core = fake if kind == "fake" else PacedCoreFactory(build, delay)
        return worker(bus, core, card, settings, *more)

    launch.EngineWorker = with_another_core
    cli.main()
