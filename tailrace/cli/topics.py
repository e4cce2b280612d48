"""`tailrace topics`: lists, creates and prunes a deployment's Kafka topics."""

import asyncio
from collections.abc import Awaitable, Callable
from typing import TYPE_CHECKING, Annotated

import typer

from tailrace.cli.arguments import ModelsOption
from tailrace.cli.command import Command
from tailrace.cli.flags import with_settings
from tailrace.runtime.config import DeploymentConfig
from tailrace_gateway.settings import PipelineSettings
from tailrace_shared.bus.kafka.names import TopicNames
from tailrace_shared.bus.kafka.settings import KafkaSettings, ReplySettings
from tailrace_shared.errors import StartupError
from tailrace_shared.settings import LifetimeSettings

if TYPE_CHECKING:
    from tailrace_shared.bus.kafka.client.admin import TopicAdmin

app = typer.Typer(no_args_is_help=True, help="List, create and prune a deployment's Kafka topics.")


def run_and_print(
    kafka: KafkaSettings,
    lifetime: LifetimeSettings,
    action: "Callable[[TopicAdmin], Awaitable[list[str]]]",
) -> None:
    """Connect to Kafka, run the action, and print the lines that it returns."""
    from tailrace_shared.bus.kafka.client.admin import TopicAdmin
    from tailrace_shared.bus.kafka.client.connection import TRANSIENT, Connection

    async def run() -> list[str]:
        connection = Connection(kafka)
        try:
            return await action(TopicAdmin(connection, lifetime))
        except TRANSIENT as error:
            raise StartupError(await connection.explain(error)) from error

    for line in asyncio.run(run()):
        print(line)


@app.command("list", cls=Command)
@with_settings
def list_topics(*, kafka: KafkaSettings) -> None:
    """Print each topic with its numbers of partitions and replicas."""
    run_and_print(kafka, LifetimeSettings(), lambda admin: admin.listing())


@app.command(
    cls=Command,
)
@with_settings
def create(
    models: ModelsOption,
    *,
    deployment: DeploymentConfig,
    replies: ReplySettings,
    pipelines: PipelineSettings,
) -> None:
    """Create the topics of a gateway with these flags, and of its engines.

    Use this where the services themselves are not allowed to create topics.
    """
    from tailrace.runtime.checkpoints import find_checkpoints
    from tailrace_gateway.pipelines.definition.files import load_files

    if not replies.gateway_id:
        raise StartupError("reply topics are named after their gateway: give its --gateway-id")
    files = load_files(pipelines, TopicNames(deployment.kafka.topic_prefix))
    outputs = [topic for file in files for topic in file.written_topics.values()]
    checkpoints = find_checkpoints(models, deployment.model)
    keys_by_name = {checkpoint.names[0]: checkpoint.key() for checkpoint in checkpoints}
    run_and_print(
        deployment.kafka,
        deployment.lifetime,
        lambda admin: admin.create(keys_by_name, replies, pipelines.jobs_topic, outputs),
    )


@app.command(
    cls=Command,
)
@with_settings
def prune(
    dry_run: Annotated[
        bool,
        typer.Option(
            "--dry-run",
            envvar="TAILRACE_DRY_RUN",
            help="Print the topics that would be deleted, and delete none.",
        ),
    ] = False,
    *,
    kafka: KafkaSettings,
    lifetime: LifetimeSettings,
) -> None:
    """Delete the reply topics of gateways that are gone.

    A gateway counts as gone after a silence of --max-request-time plus --resume-window.
    """
    run_and_print(kafka, lifetime, lambda admin: admin.prune(dry_run=dry_run))
