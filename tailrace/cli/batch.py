"""`tailrace run-batch`: answers a file of requests on the embedded stack."""

import asyncio
from contextlib import ExitStack, closing
from pathlib import Path

from tailrace.runtime.embedded import OFFLINE_LIFETIME, EmbeddedStack, embedded_stack
from tailrace.runtime.lifecycle import hide_torch, running, until_signalled
from tailrace.runtime.report import describe_engine, say
from tailrace_engine.settings import EngineSettings
from tailrace_engine.worker.fingerprint import Fingerprints, fingerprints, short_hash
from tailrace_engine.worker.model_card import draft_card
from tailrace_gateway.batch_files.input_file import InputFile
from tailrace_gateway.batch_files.results import Results
from tailrace_gateway.batch_files.runner import BatchRun
from tailrace_gateway.frontend.catalog import Model, load_model
from tailrace_gateway.frontend.output.parsers.released_tool_calls import detect_tool_format
from tailrace_gateway.settings import FrontendSettings
from tailrace_shared.checkpoint import Checkpoint
from tailrace_shared.errors import StartupError
from tailrace_shared.settings import ModelSettings
from tailrace_shared.v1.events_pb2 import ModelCard


async def run(
    model_name: str,
    *,
    input_file: Path,
    output_file: Path,
    model_settings: ModelSettings,
    frontend_settings: FrontendSettings,
    engine_settings: EngineSettings,
) -> None:
    """Answer the lines that the output file has no result for. If none are left, load no model."""
    hide_torch(model_settings)
    with ExitStack() as exits:
        max_line_length = frontend_settings.limits.max_body_bytes
        lines = exits.enter_context(closing(InputFile(input_file, max_line_length)))
        checkpoint = Checkpoint.find(model_name, model_settings)
        results = exits.enter_context(closing(Results(output_file)))
        batch = BatchRun(lines, results, checkpoint.key(), frontend_settings.seed)
        num_earlier = batch.done

        # Check an earlier run's model first, so that a mismatch is reported without a long load.
        model = None
        if results.made_with:
            model = load_model(checkpoint, frontend_settings)
            card = draft_card(checkpoint, engine_settings)
            weights = fingerprints(checkpoint, engine_settings)
            results.check(made_with(weights, card, model, frontend_settings))
        elif num_earlier:
            say("Note", f"{output_file} does not say which weights made it, so that is not checked")

        if num_earlier < lines.count:
            async with embedded_stack(
                checkpoint,
                engine_settings=engine_settings,
                frontend_settings=frontend_settings.offline(),
                lifetime=OFFLINE_LIFETIME,
                model=model,
            ) as stack:
                describe_engine(checkpoint, stack.engine_info)
                await run_until_done_or_signalled(batch, stack, frontend_settings)

        if batch.done < lines.count:
            raise StartupError(
                f"stopped after {batch.done:,} of {lines.count:,} lines: "
                "run the same command again to continue"
            )
        summary = f"{batch.done - num_earlier:,} results ({batch.failed:,} errors) in {output_file}"
        if num_earlier:
            summary += f", after the {num_earlier:,} of an earlier run"
        say("Done", summary)


async def run_until_done_or_signalled(
    batch: BatchRun, stack: EmbeddedStack, settings: FrontendSettings
) -> None:
    hashes = made_with(stack.worker.fingerprints, stack.draft_card, stack.model, settings)
    async with (
        running(batch.run(stack.frontend, hashes)) as answering,
        running(until_signalled()) as signalled,
    ):
        await asyncio.wait([answering, signalled], return_when=asyncio.FIRST_COMPLETED)


def made_with(
    weights: Fingerprints, draft: ModelCard, model: Model, settings: FrontendSettings
) -> dict[str, str]:
    """Hashes of what decides the answers. Each result stores them, so they must never change.

    The model's name, config and tokenizer are left out, because each result's id covers those.
    """
    sampling_defaults = {field.name: value for field, value in draft.defaults.ListFields()}
    # The template and the flags decide the formats. Earlier files hold hashes of these values.
    template = model.tokenizer.template
    tool_format = settings.tool_call_parser or detect_tool_format(template)
    parser = settings.reasoning_parser
    thought_format = bool(parser) if parser in (None, "qwen3", "deepseek_r1") else parser
    return {
        "weights": short_hash([weights.base, weights.adapters]),
        "template": short_hash([template, tool_format, thought_format]),
        "generation_config": short_hash([sampling_defaults, list(draft.eos_token_ids)]),
    }
