"""`tailrace run-batch`."""

import asyncio
from contextlib import ExitStack, closing
from pathlib import Path

from tailrace.lifecycle import hide_torch, running, until_signalled
from tailrace.report import describe, say
from tailrace_engine.launch import launch
from tailrace_engine.settings import EngineSettings
from tailrace_gateway.batch_files.results import Results
from tailrace_gateway.batch_files.runner import BatchRun
from tailrace_gateway.batch_files.source import Source
from tailrace_gateway.frontend.catalog import load_model
from tailrace_gateway.frontend.frontend import Frontend
from tailrace_gateway.settings import FrontendSettings
from tailrace_shared.bus.memory import MemoryBus
from tailrace_shared.checkpoint import Checkpoint
from tailrace_shared.errors import StartupError
from tailrace_shared.settings import PATIENT, ModelSettings


async def run(
    lines: Path,
    output: Path,
    model: str,
    source: ModelSettings,
    settings: FrontendSettings,
    engine: EngineSettings,
) -> None:
    hide_torch(source)
    with ExitStack() as stack:
        jobs = stack.enter_context(closing(Source(lines, settings.limits.max_body_bytes)))
        checkpoint = Checkpoint.find(model, source)
        results = stack.enter_context(closing(Results(output)))
        batch = BatchRun(jobs, results, checkpoint.key(), settings.seed)
        earlier = batch.done
        if earlier < jobs.count:
            bus = MemoryBus(PATIENT)
            worker = stack.enter_context(closing(launch(bus, checkpoint, engine)))
            frontend = Frontend(
                bus, [load_model(checkpoint, settings)], settings.offline(), PATIENT
            )
            describe(checkpoint, await worker.ready())
            async with running(worker.run()):
                await bus.serving.wait()
                async with running(batch.run(frontend)) as work, running(until_signalled()) as stop:
                    await asyncio.wait([work, stop], return_when=asyncio.FIRST_COMPLETED)
        if batch.done < jobs.count:
            raise StartupError(
                f"stopped after {batch.done:,} of {jobs.count:,} lines: the same command goes on"
            )
        kept = f", beside {earlier:,} of an earlier run" if earlier else ""
        say("Done", f"{batch.done - earlier:,} results ({batch.failed:,} errors) in {output}{kept}")
