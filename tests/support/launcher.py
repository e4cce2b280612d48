"""Runs `tailrace` with another core: `python -m tests.support.launcher KIND DELAY ARGUMENTS`.

KIND is `fake` for a core with no model, or `paced` for the real one. Each step takes DELAY seconds
longer.
"""

import sys

from tailrace import cli
from tailrace_engine.worker import launch
from tests.support.fakes import FakeCoreFactory, PacedCoreFactory

if __name__ == "__main__":
    kind = sys.argv.pop(1)
    delay = float(sys.argv.pop(1))
    real_worker = launch.EngineWorker

    def with_another_core(bus, build, card, settings, *more):
        fake = FakeCoreFactory(
            delay=delay,
            max_num_seqs=settings.max_num_seqs,
            max_model_len=settings.max_model_len or FakeCoreFactory.max_model_len,
        )
        core = fake if kind == "fake" else PacedCoreFactory(build, delay)
        return real_worker(bus, core, card, settings, *more)

    launch.EngineWorker = with_another_core
    cli.main()
