"""The `tailrace` command. Each subcommand imports only what it runs, so that it starts quickly."""

import os
import sys
from pathlib import Path
from typing import Annotated

import typer

from tailrace import __version__
from tailrace.bench.settings import BenchSettings
from tailrace.cli import pipeline, topics
from tailrace.cli.arguments import (
    ModelArgument,
    ModelOption,
    ModelsArgument,
    ModelsOption,
    MoreModelsOption,
    all_models,
    one_model,
)
from tailrace.cli.command import VLLM_EPILOG, Command, VllmCommand
from tailrace.cli.flags import normalise, size_option, with_settings
from tailrace.cli.settings import ChatSettings, PlanSettings
from tailrace.runtime.config import GatewayConfig, ServiceConfig
from tailrace_engine.core.process import start_spare
from tailrace_engine.settings import EngineSettings
from tailrace_gateway.settings import FrontendSettings
from tailrace_shared.bus.kafka.settings import IntakeSettings
from tailrace_shared.errors import StartupError
from tailrace_shared.settings import LogSettings, ModelSettings
from tailrace_shared.telemetry.logs import configure_logging, set_log_level

app = typer.Typer(
    add_completion=False,
    no_args_is_help=True,
    pretty_exceptions_enable=False,
    rich_markup_mode=None,
    context_settings={"help_option_names": ["-h", "--help"]},
)
app.add_typer(pipeline.app, name="pipeline")
app.add_typer(topics.app, name="topics")


def show_version(asked: bool) -> None:
    if asked:
        print(__version__)
        raise typer.Exit


@app.callback()
def root(
    version: Annotated[
        bool, typer.Option("--version", callback=show_version, help="Print the version and exit.")
    ] = False,
) -> None:
    """A fast, readable LLM server that never loses a request.

    A flag can also be set by a variable: --max-model-len is TAILRACE_MAX_MODEL_LEN.
    """


@app.command(cls=VllmCommand, epilog=VLLM_EPILOG)
@with_settings
def serve(
    name: ModelsArgument = None,
    model: MoreModelsOption = None,
    *,
    service: ServiceConfig,
    gateway: GatewayConfig,
    engine: EngineSettings,
    intake: IntakeSettings,
    logs: LogSettings,
) -> None:
    """Serve models: run a gateway and their engines together. Kafka is used only with --kafka."""
    set_log_level(logs.log_level)
    models = all_models(name, model)
    spare = start_spare()  # before the imports below, which take about as long as torch's
    from tailrace.runtime import lifecycle, services

    lifecycle.run(services.serve(models, service, gateway, engine, intake, spare))


@app.command(cls=VllmCommand, epilog=VLLM_EPILOG)
@with_settings
def gateway(
    models: ModelsOption, *, service: ServiceConfig, config: GatewayConfig, logs: LogSettings
) -> None:
    """Run a gateway. It takes requests over HTTP, gRPC and Kafka, and passes them to engines."""
    from tailrace.runtime import lifecycle, services

    set_log_level(logs.log_level)
    lifecycle.run(services.run_gateway(models, service, config))


@app.command(cls=VllmCommand, epilog=VLLM_EPILOG)
@with_settings
def engine(
    name: ModelArgument = None,
    model: ModelOption = None,
    port: Annotated[
        int | None,
        typer.Option(
            min=0,
            max=65535,
            envvar="TAILRACE_PORT",
            help="Serve /metrics and /health on this port. Default: open no port.",
        ),
    ] = None,
    *,
    service: ServiceConfig,
    settings: EngineSettings,
    intake: IntakeSettings,
    logs: LogSettings,
) -> None:
    """Run an engine. It loads a model, and answers the requests that gateways write to Kafka."""
    from tailrace.runtime import lifecycle, services

    set_log_level(logs.log_level)
    lifecycle.run(services.run_engine(one_model(name, model), port, service, settings, intake))


@app.command(cls=VllmCommand, epilog=VLLM_EPILOG)
@with_settings
def run_batch(
    input_file: Annotated[
        Path,
        typer.Option(
            "-i",
            "--input-file",
            envvar="TAILRACE_INPUT_FILE",
            help="File of requests in OpenAI's batch format, one on each line.",
        ),
    ],
    output_file: Annotated[
        Path,
        typer.Option(
            "-o",
            "--output-file",
            envvar="TAILRACE_OUTPUT_FILE",
            help="File for the results. If an earlier run left some there, this run continues it.",
        ),
    ],
    name: ModelArgument = None,
    model: ModelOption = None,
    retry_failed: Annotated[
        bool,
        typer.Option(
            "--retry-failed/--no-retry-failed",
            envvar="TAILRACE_RETRY_FAILED",
            help="Run the lines that failed in an earlier run again. You may correct them first.",
        ),
    ] = False,
    *,
    model_settings: ModelSettings,
    frontend: FrontendSettings,
    engine: EngineSettings,
    logs: LogSettings,
) -> None:
    """Answer a file of requests. After an interruption, run the same command to continue."""
    from tailrace.cli import batch
    from tailrace.runtime import lifecycle

    set_log_level(logs.log_level)
    lifecycle.run(
        batch.run(
            one_model(name, model),
            input_file=input_file,
            output_file=output_file,
            retry_failed=retry_failed,
            model_settings=model_settings,
            frontend_settings=frontend,
            engine_settings=engine,
        )
    )


@app.command(cls=Command)
@with_settings
def chat(
    quick: Annotated[
        str | None,
        typer.Option(
            "-q",
            "--quick",
            envvar="TAILRACE_QUICK",
            help="Send this one message, print the answer and exit.",
        ),
    ] = None,
    *,
    settings: ChatSettings,
) -> None:
    """Chat with a running server in the terminal."""
    from tailrace.cli import chat

    chat.converse(settings, quick)


@app.command(cls=Command)
@with_settings
def plan(
    memory: Annotated[
        int,
        typer.Option(
            parser=size_option,
            envvar="TAILRACE_MEMORY",
            metavar="SIZE",
            help="Memory for the weights and the KV cache together, such as 24GiB. A small bare "
            "number, such as 24, is in GiB.",
        ),
    ],
    name: ModelArgument = None,
    model: ModelOption = None,
    *,
    model_settings: ModelSettings,
    settings: PlanSettings,
) -> None:
    """Estimate how many requests fit in a given memory. No weights are downloaded."""
    from tailrace.cli import plan

    plan.report(one_model(name, model), memory, model_settings, settings)


@app.command(cls=Command)
@with_settings
def bench(
    urls: Annotated[
        list[str],
        typer.Argument(
            metavar="[LABEL=]URL",
            help="Base URLs of the servers, which are measured in turn. LABEL names one in the "
            "results.",
        ),
    ],
    *,
    settings: BenchSettings,
) -> None:
    """Measure servers side by side. It gives the throughput and latency of any OpenAI API."""
    from tailrace.bench import session

    session.run(urls, settings)


def main(*command: str) -> None:
    """Run the command line. The modules in `tailrace.entrypoints` pass their subcommand."""
    # Transformers' notices, such as that torch is absent, mean nothing to a server's user.
    os.environ.setdefault("TRANSFORMERS_VERBOSITY", "error")
    os.environ.setdefault("TOKENIZERS_PARALLELISM", "false")
    os.environ.setdefault("PROMETHEUS_DISABLE_CREATED_SERIES", "true")
    # grpc's fork handlers delay the start of a core, which needs none: it execs right away.
    os.environ.setdefault("GRPC_ENABLE_FORK_SUPPORT", "0")
    os.environ.setdefault("GRPC_VERBOSITY", "ERROR")
    configure_logging()
    try:
        app(normalise([*command, *sys.argv[1:]]), prog_name="tailrace")
    except StartupError as error:
        sys.exit(f"tailrace: {error}")
