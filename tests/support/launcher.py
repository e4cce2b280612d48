"""`tailrace`, with another core: `python -m tests.support.launcher fake|paced DELAY ARGUMENTS`."""

import sys

from tailrace import cli
from tailrace_engine import launch
from tests.support.fakes import FakeCoreFactory, PacedCoreFactory

if __name__ == "__main__":
    kind, delay, real = sys.argv.pop(1), float(sys.argv.pop(1)), launch.ModelCoreFactory

    def factory(checkpoint, settings):
        if kind == "fake":
            return FakeCoreFactory(delay=delay, max_num_seqs=settings.max_num_seqs)
        return PacedCoreFactory(real(checkpoint, settings), delay)

    launch.ModelCoreFactory = factory
    cli.main()
