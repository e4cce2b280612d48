"""`tailrace run-batch`: answers a file of requests on the embedded stack."""

import asyncio
from contextlib import ExitStack, closing
from pathlib import Path

from tailrace.runtime.embedded import OFFLINE_LIFETIME, EmbeddedStack, embedded_stack
from tailrace.runtime.lifecycle import hide_torch, running, until_signalled
from tailrace.runtime.report import describe_engine, printable, say
from tailrace_engine.fingerprint import Fingerprints, fingerprints, short_hash
from tailrace_engine.settings import EngineSettings
from tailrace_engine.worker.model_card import draft_card
from tailrace_gateway.batch_files.input_file import InputFile
from tailrace_gateway.batch_files.results import Results
from tailrace_gateway.batch_files.runner import BatchRun
from tailrace_gateway.batch_files.totals import Totals
from tailrace_gateway.frontend.catalog import Model, load_model
from tailrace_gateway.frontend.output.parsers.released_tool_calls import detect_tool_format
from tailrace_gateway.settings import FrontendSettings
from tailrace_shared.checkpoint import Checkpoint
from tailrace_shared.errors import StartupError
from tailrace_shared.settings import ModelSettings
from tailrace_shared.v1.events_pb2 import ModelCard

NUM_ERRORS_SHOWN = 3


async def run(
    model_name: str,
    *,
    input_file: Path,
    output_file: Path,
    retry_failed: bool,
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
        batch = BatchRun(
            lines, results, checkpoint.key(), frontend_settings.seed, retries=retry_failed
        )
        num_earlier = results.count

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
                describe_engine(checkpoint, stack.engine_info, engine_settings)
                await run_until_done_or_signalled(batch, stack, frontend_settings)
        else:
            results.drop_failures()  # Their lines have been removed from the end of the input.

        if results.count < lines.count:
            raise StartupError(
                f"stopped after {batch.num_finished:,} of {lines.count:,} lines: "
                "run the same command again to continue"
            )
        summarize(results.totals, batch.num_answered, output_file)
        if results.totals.failed and not results.totals.succeeded:
            raise StartupError("no line succeeded")


def summarize(totals: Totals, num_answered: int, output_file: Path) -> None:
    count = totals.succeeded + totals.failed
    summary = f"{count:,} results ({totals.failed:,} errors) in {output_file}"
    if num_answered < count:
        summary += f", with the {count - num_answered:,} of an earlier run"
    say("Done", summary)
    say("Tokens", f"{totals.prompt_tokens:,} of prompts and {totals.output_tokens:,} of output")
    for num_lines, example in totals.commonest_errors(NUM_ERRORS_SHOWN):
        others = f" (and {num_lines - 1:,} more like it)" if num_lines > 1 else ""
        say("Error", printable(" ".join(example.split())) + others)
    if totals.failed:
        say("Note", "--retry-failed runs the failed lines again. You may correct them first.")


async def run_until_done_or_signalled(
    batch: BatchRun, stack: EmbeddedStack, settings: FrontendSettings
) -> None:
    hashes = made_with(
        stack.engines.workers[0].fingerprints, stack.draft_card, stack.model, settings
    )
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
