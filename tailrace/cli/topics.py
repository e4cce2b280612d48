"""`tailrace topics`."""

import asyncio
from collections.abc import Awaitable, Callable
from typing import TYPE_CHECKING, Annotated

import typer

from tailrace.cli.flags import with_settings
from tailrace.runtime.arguments import ModelsOption, find_models
from tailrace.runtime.config import CommonConfig
from tailrace_gateway.settings import PipelineSettings
from tailrace_shared.bus.kafka.settings import KafkaSettings, ReplySettings
from tailrace_shared.errors import StartupError
from tailrace_shared.settings import LifetimeSettings

if TYPE_CHECKING:
    from tailrace_shared.bus.kafka.client.admin import TopicAdmin

app = typer.Typer(no_args_is_help=True, help="List, create and prune a deployment's Kafka topics.")


def with_upkeep(
    kafka: KafkaSettings,
    lifetime: LifetimeSettings,
    action: "Callable[[TopicAdmin], Awaitable[list[str]]]",
) -> None:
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


@app.command("list")
@with_settings
def list_topics(*, kafka: KafkaSettings) -> None:
    """Print each topic with its partitions and replicas."""
    with_upkeep(kafka, LifetimeSettings(), lambda upkeep: upkeep.listing())


@app.command()
@with_settings
def create(
    models: ModelsOption,
    *,
    common: CommonConfig,
    replies: ReplySettings,
    pipelines: PipelineSettings,
) -> None:
    """Create what a gateway with these flags and its engines need, where they may not."""
    if not replies.gateway_id:
        raise StartupError("reply topics are named for their gateway: give its --gateway-id")
    keys = {each.names[0]: each.key() for each in find_models(models, common.source)}
    with_upkeep(
        common.kafka,
        common.lifetime,
        lambda upkeep: upkeep.create(keys, replies, pipelines.jobs_topic),
    )


@app.command()
@with_settings
def prune(
    dry_run: Annotated[
        bool, typer.Option("--dry-run", envvar="TAILRACE_DRY_RUN", help="Only print them.")
    ] = False,
    *,
    kafka: KafkaSettings,
    lifetime: LifetimeSettings,
) -> None:
    """Delete the reply topics of gateways silent for --max-request-time plus --resume-window."""
    with_upkeep(kafka, lifetime, lambda upkeep: upkeep.prune(dry_run=dry_run))
