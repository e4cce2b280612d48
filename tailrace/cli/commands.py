"""The `tailrace` command. Each subcommand imports only what it runs."""

import os
import sys
from pathlib import Path
from typing import Annotated

import typer

from tailrace import __version__
from tailrace.bench.settings import BenchSettings
from tailrace.cli import topics
from tailrace.cli.flags import normalise, size, with_settings
from tailrace.runtime.arguments import ModelArgument, ModelOption, ModelsOption, one_model
from tailrace.runtime.config import ChatSettings, GatewayConfig, PlanSettings, ServiceConfig
from tailrace_engine.settings import EngineSettings
from tailrace_gateway.settings import FrontendSettings
from tailrace_shared.bus.kafka.settings import IntakeSettings
from tailrace_shared.errors import StartupError
from tailrace_shared.logs import configure_logging
from tailrace_shared.settings import ModelSettings

app = typer.Typer(add_completion=False, no_args_is_help=True, pretty_exceptions_enable=False)
app.add_typer(topics.app, name="topics")


def show_version(asked: bool) -> None:
    if asked:
        print(__version__)
        raise typer.Exit


@app.callback()
def root(
    version: Annotated[
        bool, typer.Option("--version", callback=show_version, help="Print the version.")
    ] = False,
) -> None:
    """A fast, readable LLM server that never loses a request."""


@app.command()
@with_settings
def serve(
    name: ModelArgument = None,
    model: ModelOption = None,
    *,
    common: ServiceConfig,
    gateway: GatewayConfig,
    engine: EngineSettings,
    intake: IntakeSettings,
) -> None:
    """Run a gateway and an engine. They need no broker, and use one if --kafka names it."""
    from tailrace.runtime import lifecycle, services

    lifecycle.run(services.serve(one_model(name, model), common, gateway, engine, intake))


@app.command()
@with_settings
def gateway(models: ModelsOption, *, common: ServiceConfig, config: GatewayConfig) -> None:
    """Take requests over HTTP, gRPC and Kafka, for engines that run elsewhere."""
    from tailrace.runtime import lifecycle, services

    lifecycle.run(services.gateway(models, common, config))


@app.command()
@with_settings
def engine(
    name: ModelArgument = None,
    model: ModelOption = None,
    port: Annotated[
        int | None,
        typer.Option(min=0, max=65535, envvar="TAILRACE_PORT", help="Serve /metrics and /health."),
    ] = None,
    *,
    common: ServiceConfig,
    settings: EngineSettings,
    intake: IntakeSettings,
) -> None:
    """Compute a model's requests from Kafka."""
    from tailrace.runtime import lifecycle, services

    lifecycle.run(services.engine(one_model(name, model), port, common, settings, intake))


@app.command()
@with_settings
def run_batch(
    lines: Annotated[
        Path,
        typer.Option(
            "-i", "--input-file", envvar="TAILRACE_INPUT_FILE", help="OpenAI batch lines."
        ),
    ],
    results: Annotated[
        Path,
        typer.Option(
            "-o", "--output-file", envvar="TAILRACE_OUTPUT_FILE", help="Made, or continued."
        ),
    ],
    name: ModelArgument = None,
    model: ModelOption = None,
    *,
    source: ModelSettings,
    frontend: FrontendSettings,
    engine: EngineSettings,
) -> None:
    """Answer a file of requests. Run it again after an interruption, and it goes on."""
    from tailrace.cli import batch
    from tailrace.runtime import lifecycle

    lifecycle.run(batch.run(lines, results, one_model(name, model), source, frontend, engine))


@app.command()
@with_settings
def chat(
    quick: Annotated[
        str | None,
        typer.Option("-q", "--quick", envvar="TAILRACE_QUICK", help="Ask this, and end."),
    ] = None,
    *,
    settings: ChatSettings,
) -> None:
    """Talk to a running server."""
    from tailrace.cli import chat

    chat.converse(settings, quick)


@app.command()
@with_settings
def plan(
    memory: Annotated[
        int,
        typer.Option(
            parser=size, envvar="TAILRACE_MEMORY", metavar="SIZE", help="For weights and KV."
        ),
    ],
    name: ModelArgument = None,
    model: ModelOption = None,
    *,
    source: ModelSettings,
    settings: PlanSettings,
) -> None:
    """Say, from a model's config alone, how many requests fit in so much memory."""
    from tailrace.cli import plan

    plan.report(one_model(name, model), memory, source, settings)


@app.command()
@with_settings
def bench(
    urls: Annotated[list[str], typer.Argument(metavar="[LABEL=]URL...", help="They take turns.")],
    *,
    settings: BenchSettings,
) -> None:
    """Time OpenAI-compatible servers, side by side."""
    from tailrace.bench import session

    session.run(urls, settings)


def main(*command: str) -> None:
    # Transformers' notices, such as that torch is absent, mean nothing to a server's user.
    os.environ.setdefault("TRANSFORMERS_VERBOSITY", "error")
    os.environ.setdefault("TOKENIZERS_PARALLELISM", "false")
    os.environ.setdefault("PROMETHEUS_DISABLE_CREATED_SERIES", "true")
    # grpc's fork handlers stall the start of a core, which only execs.
    os.environ.setdefault("GRPC_ENABLE_FORK_SUPPORT", "0")
    os.environ.setdefault("GRPC_VERBOSITY", "ERROR")
    configure_logging()
    try:
        app(normalise([*command, *sys.argv[1:]]), prog_name="tailrace")
    except StartupError as error:
        sys.exit(f"tailrace: {error}")
