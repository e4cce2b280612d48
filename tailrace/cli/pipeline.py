"""`tailrace pipeline`: tries a pipeline file out."""

from pathlib import Path
from typing import Annotated

import typer

from tailrace.cli.command import Command
from tailrace.cli.flags import with_settings
from tailrace_engine.settings import EngineSettings
from tailrace_gateway.settings import FrontendSettings, RegistrySettings
from tailrace_shared.bus.kafka.settings import KafkaSettings
from tailrace_shared.settings import ModelSettings

app = typer.Typer(no_args_is_help=True, help="Try out a pipeline file.")


@app.command(cls=Command)
@with_settings
def check(
    file: Annotated[Path, typer.Argument(metavar="FILE", help="The pipeline's YAML file.")],
    model: Annotated[
        str | None,
        typer.Option(
            "--model",
            metavar="[NAME=]MODEL",
            envvar="TAILRACE_MODEL",
            help="The model's name on the hub, or its folder. Default: the file's request.model.",
        ),
    ] = None,
    records: Annotated[
        int,
        typer.Option(min=1, max=1000, envvar="TAILRACE_RECORDS", help="How many records to show."),
    ] = 3,
    *,
    kafka: KafkaSettings,
    registry: RegistrySettings,
    model_settings: ModelSettings,
    frontend: FrontendSettings,
    engine: EngineSettings,
) -> None:
    """Show the requests and the outputs that a pipeline makes of the last records of its input.

    The model runs in this process. Nothing is written to Kafka, and nothing is committed.
    """
    from tailrace.cli import pipeline_check
    from tailrace.runtime import lifecycle

    lifecycle.run(
        pipeline_check.run(
            file,
            model,
            records,
            kafka=kafka,
            registry_settings=registry,
            model_settings=model_settings,
            frontend_settings=frontend,
            engine_settings=engine,
        )
    )
