"""The `tailrace` command. Each subcommand imports only what it runs."""

import os
import sys
from pathlib import Path
from typing import Annotated

import typer

from tailrace import __version__, topics
from tailrace.arguments import ModelArgument, ModelOption, ModelsOption, one_model
from tailrace.config import CommonConfig, GatewayConfig
from tailrace.flags import normalise, with_settings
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
    common: CommonConfig,
    gateway: GatewayConfig,
    engine: EngineSettings,
    intake: IntakeSettings,
) -> None:
    """Run a gateway and an engine. They need no broker, and use one if --kafka names it."""
    from tailrace import lifecycle, services

    lifecycle.run(services.serve(one_model(name, model), common, gateway, engine, intake))


@app.command()
@with_settings
def gateway(models: ModelsOption, *, common: CommonConfig, config: GatewayConfig) -> None:
    """Take requests over HTTP, gRPC and Kafka, for engines that run elsewhere."""
    from tailrace import lifecycle, services

    lifecycle.run(services.gateway(models, common, config))


@app.command()
@with_settings
def engine(
    name: ModelArgument = None,
    model: ModelOption = None,
    *,
    common: CommonConfig,
    settings: EngineSettings,
    intake: IntakeSettings,
) -> None:
    """Compute a model's requests from Kafka."""
    from tailrace import lifecycle, services

    lifecycle.run(services.engine(one_model(name, model), common, settings, intake))


@app.command()
@with_settings
def run_batch(
    lines: Annotated[Path, typer.Option("-i", "--input-file", help="OpenAI batch lines.")],
    results: Annotated[Path, typer.Option("-o", "--output-file", help="Made, or continued.")],
    name: ModelArgument = None,
    model: ModelOption = None,
    *,
    source: ModelSettings,
    frontend: FrontendSettings,
    engine: EngineSettings,
) -> None:
    """Answer a file of requests. Run it again after an interruption, and it goes on."""
    from tailrace import batch, lifecycle

    lifecycle.run(batch.run(lines, results, one_model(name, model), source, frontend, engine))


def main() -> None:
    # Transformers' notices, such as that torch is absent, mean nothing to a server's user.
    os.environ.setdefault("TRANSFORMERS_VERBOSITY", "error")
    os.environ.setdefault("TOKENIZERS_PARALLELISM", "false")
    configure_logging()
    try:
        app(normalise(sys.argv[1:]), prog_name="tailrace")
    except StartupError as error:
        sys.exit(f"tailrace: {error}")
