"""`tailrace`, with another core: `python -m tests.support.launcher fake|paced DELAY ARGUMENTS`."""

import sys

from tailrace import cli
from tailrace_engine import launch
from tests.support.fakes import FakeCoreFactory, PacedCoreFactory

if __name__ == "__main__":
    kind, delay, worker = sys.argv.pop(1), float(sys.argv.pop(1)), launch.EngineWorker

    def with_another_core(bus, build, card, settings, registry):
        fake = FakeCoreFactory(delay=delay, max_num_seqs=settings.max_num_seqs)
        return worker(
            bus,
            fake if kind == "fake" else PacedCoreFactory(build, delay),
            card,
            settings,
            registry,
        )

    launch.EngineWorker = with_another_core
    cli.main()
