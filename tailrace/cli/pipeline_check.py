"""`tailrace pipeline check`: takes a few real records through a pipeline, and stores nothing."""

import json
import re
from pathlib import Path
from typing import Any

from tailrace.runtime.checkpoints import find_checkpoint
from tailrace.runtime.embedded import OFFLINE_LIFETIME, embedded_stack
from tailrace.runtime.lifecycle import hide_torch
from tailrace.runtime.report import printable
from tailrace_engine.settings import EngineSettings
from tailrace_gateway.pipelines.definition.files import load_files
from tailrace_gateway.pipelines.formats.plain import dump_json
from tailrace_gateway.pipelines.transform import Transform, open_registry
from tailrace_gateway.settings import FrontendSettings, PipelineSettings, RegistrySettings
from tailrace_shared.bus.kafka.client import reader
from tailrace_shared.bus.kafka.client.connection import TRANSIENT, Connection
from tailrace_shared.bus.kafka.client.topics import Topics
from tailrace_shared.bus.kafka.records import Partition, Record, is_tombstone, source_of
from tailrace_shared.bus.kafka.settings import KafkaSettings
from tailrace_shared.errors import RequestError, StartupError
from tailrace_shared.settings import ModelSettings

MAX_NUMBERS_SHOWN = 4
MAX_WORD_SHOWN = 100
ENCODED = re.compile(r"(data:[^,]*,)?[A-Za-z0-9+/=]+")


async def run(
    path: Path,
    model_name: str | None,
    count: int,
    *,
    kafka: KafkaSettings,
    registry_settings: RegistrySettings,
    model_settings: ModelSettings,
    frontend_settings: FrontendSettings,
    engine_settings: EngineSettings,
) -> None:
    hide_torch(model_settings)
    connection = Connection(kafka)
    settings = PipelineSettings(pipeline=(str(path),), registry=registry_settings)
    [file] = load_files(settings, connection.names)
    registry = open_registry([file], registry_settings, gives_up=True)
    model_name = model_name or file.spec.request.model
    if not model_name:
        raise StartupError("name the model with --model, or as request.model in the file")
    topic = file.spec.input.topic
    try:
        found = await Topics(connection, OFFLINE_LIFETIME).describe([topic])
        if not found:
            raise file.source.error(
                ("input", "topic"), f"{topic} does not exist or may not be read"
            )
        partitions = [Partition(topic, index) for index in range(found[topic].partitions)]
        records = await reader.last_records(connection, partitions, count)
    except TRANSIENT as error:
        raise StartupError(await connection.explain(error)) from error

    async with embedded_stack(
        find_checkpoint(model_name, model_settings),
        engine_settings=engine_settings,
        frontend_settings=frontend_settings.offline(),
        lifetime=OFFLINE_LIFETIME,
    ) as stack:
        transform = Transform(file, stack.frontend, registry)
        adapter = file.spec.request.adapter
        if adapter and adapter not in stack.draft_card.adapters:
            raise file.source.error(("request", "adapter"), "load it with --lora-modules")
        await transform.prepare()
        failures = [not await show(record, transform) for record in records]
    if any(failures):
        raise StartupError(f"{sum(failures)} of {len(records)} records failed")
    if records:
        print(f"{path} works on each record shown. Nothing was written or committed.")
    else:
        print(f"{path} is valid, but {topic} has no records to try it on.")


async def show(record: Record, transform: Transform) -> bool:
    """Print each step of a record, and return whether it would get through."""
    print(f"Record   {source_of(record)}")
    try:
        if is_tombstone(record):
            print("Output   a tombstone, as the input is\n")
            return True
        variables = await transform.read(record)
        if variables is None:
            print("Output   none, since the filter skips it\n")
            return True
        show_json("Key", variables["key"])
        show_json("Value", variables["value"])
        body = transform.request(variables)
        show_json("Request", body)
        value = await transform.answer(record, variables, body)
        show_json("Output", value)
        print(f"Encoded  {len(transform.encode(value)):,} bytes\n")
    except RequestError as error:
        print(f"Failure  {printable(error.message)}\n")
        return False
    return True


def show_json(label: str, value: Any) -> None:
    text = json.dumps(shortened(json.loads(dump_json(value))), ensure_ascii=False)
    print(f"{label:<8} {printable(text)}")


def shortened(value: Any) -> Any:
    """Leave out most of a vector, and of a file in base64."""
    if isinstance(value, str) and len(value) > MAX_WORD_SHOWN and ENCODED.fullmatch(value):
        return f"{value[:MAX_WORD_SHOWN]}... ({len(value):,} characters)"
    if isinstance(value, dict):
        return {key: shortened(member) for key, member in value.items()}
    if not isinstance(value, list):
        return value
    if len(value) > MAX_NUMBERS_SHOWN and all(isinstance(each, float) for each in value):
        return [*value[:MAX_NUMBERS_SHOWN], f"and {len(value) - MAX_NUMBERS_SHOWN} more"]
    return [shortened(member) for member in value]
