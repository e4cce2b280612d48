"""`tailrace run-batch`."""

import asyncio
from contextlib import ExitStack, closing
from pathlib import Path

from tailrace.runtime.lifecycle import hide_torch, running, until_signalled
from tailrace.runtime.report import describe, say
from tailrace_engine.settings import EngineSettings
from tailrace_engine.worker.fingerprint import fingerprints, short_hash
from tailrace_engine.worker.launch import launch
from tailrace_engine.worker.model_card import draft_card
from tailrace_gateway.batch_files.input_file import InputFile
from tailrace_gateway.batch_files.results import Results
from tailrace_gateway.batch_files.runner import BatchRun
from tailrace_gateway.frontend.catalog import Model, load_model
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
        jobs = stack.enter_context(closing(InputFile(lines, settings.limits.max_body_bytes)))
        checkpoint = Checkpoint.find(model, source)
        results = stack.enter_context(closing(Results(output)))
        batch = BatchRun(jobs, results, checkpoint.key(), settings.seed)
        earlier = batch.done
        if results.made_with:
            results.check(made_with(checkpoint, load_model(checkpoint, settings), engine))
        elif earlier:
            say("Note", f"{output} does not say which weights made it, so that is not checked")
        if earlier < jobs.count:
            bus = MemoryBus(PATIENT)
            worker = stack.enter_context(closing(launch(bus, checkpoint, engine)))
            served = load_model(checkpoint, settings)
            frontend = Frontend(bus, [served], settings.offline(), PATIENT)
            describe(checkpoint, await worker.ready())
            origin = made_with(checkpoint, served, engine)
            async with running(worker.run()):
                await bus.serving.wait()
                async with (
                    running(batch.run(frontend, origin)) as work,
                    running(until_signalled()) as stop,
                ):
                    await asyncio.wait([work, stop], return_when=asyncio.FIRST_COMPLETED)
        if batch.done < jobs.count:
            raise StartupError(
                f"stopped after {batch.done:,} of {jobs.count:,} lines: the same command goes on"
            )
        kept = f", beside {earlier:,} of an earlier run" if earlier else ""
        say("Done", f"{batch.done - earlier:,} results ({batch.failed:,} errors) in {output}{kept}")


def made_with(checkpoint: Checkpoint, model: Model, engine: EngineSettings) -> dict[str, str]:
    """Hashes of what makes an answer, beside the name, config and tokenizer that its id has."""
    card = draft_card(checkpoint, engine)
    defaults = {field.name: value for field, value in card.defaults.ListFields()}
    return {
        "weights": short_hash(fingerprints(checkpoint, engine)),
        "template": short_hash(
            [model.tokenizer.template, model.tool_format, model.parses_reasoning]
        ),
        "generation_config": short_hash([defaults, list(card.eos_token_ids)]),
    }
