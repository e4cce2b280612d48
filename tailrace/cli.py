"""The `tailrace` command. Each subcommand imports only what it runs."""

import os
import sys
from typing import Annotated

import typer

from tailrace import __version__
from tailrace.flags import normalise, with_settings
from tailrace_engine.settings import EngineSettings
from tailrace_gateway.settings import FrontendSettings, ServerSettings
from tailrace_shared.errors import StartupError
from tailrace_shared.logs import configure_logging
from tailrace_shared.settings import ModelSettings

app = typer.Typer(add_completion=False, no_args_is_help=True, pretty_exceptions_enable=False)

ModelArgument = Annotated[
    str | None, typer.Argument(metavar="MODEL", help="A Hugging Face name or a folder.")
]
ModelOption = Annotated[str | None, typer.Option("--model", help="The same as MODEL.")]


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
    server: ServerSettings,
    source: ModelSettings,
    frontend: FrontendSettings,
    engine: EngineSettings,
) -> None:
    """Serve a model over the OpenAI API."""
    from tailrace import lifecycle, services

    lifecycle.run(services.serve(one_model(name, model), source, server, frontend, engine))


def one_model(argument: str | None, option: str | None) -> str:
    given = {argument, option} - {None, ""}
    if len(given) != 1:
        raise StartupError("name one model, for example HuggingFaceTB/SmolLM2-360M-Instruct")
    return str(given.pop())


def main() -> None:
    # Transformers' notices, such as that torch is absent, mean nothing to a server's user.
    os.environ.setdefault("TRANSFORMERS_VERBOSITY", "error")
    os.environ.setdefault("TOKENIZERS_PARALLELISM", "false")
    configure_logging()
    try:
        app(normalise(sys.argv[1:]), prog_name="tailrace")
    except StartupError as error:
        sys.exit(f"tailrace: {error}")
