"""Wires a gateway, an engine and a bus together."""

import asyncio
import gc
from contextlib import AsyncExitStack, closing

from tailrace.lifecycle import until_signalled
from tailrace_engine.launch import launch
from tailrace_engine.messages import Capacity
from tailrace_engine.settings import EngineSettings
from tailrace_gateway.frontend.frontend import Frontend, load_model
from tailrace_gateway.http.server import address_of, bind, serve_http
from tailrace_gateway.settings import FrontendSettings, ServerSettings
from tailrace_shared.bus.memory import MemoryBus
from tailrace_shared.checkpoint import Checkpoint
from tailrace_shared.settings import ModelSettings


async def serve(
    model: str,
    source: ModelSettings,
    server: ServerSettings,
    frontend_settings: FrontendSettings,
    engine: EngineSettings,
) -> None:
    async with AsyncExitStack() as stack:
        listener = stack.enter_context(bind(server.host, server.port))
        checkpoint = Checkpoint.find(model, source)
        bus = MemoryBus()
        worker = stack.enter_context(closing(launch(bus, checkpoint, engine)))
        # The tokenizer loads here while the model does in the core's process.
        frontend = Frontend(bus, [load_model(checkpoint, frontend_settings)], frontend_settings)
        describe(checkpoint, await worker.ready())

        tasks = await stack.enter_async_context(asyncio.TaskGroup())
        stack.callback(tasks.create_task(worker.run()).cancel)
        await stack.enter_async_context(serve_http(frontend, listener))
        gc.freeze()
        say("Serving", f"http://{address_of(listener)}/v1")
        await until_signalled(lambda: frontend.drain(server.shutdown_timeout))


def describe(checkpoint: Checkpoint, capacity: Capacity) -> None:
    tokens = capacity.num_blocks * capacity.block_size
    size = tokens * capacity.kv_bytes_per_token / 2**30
    say("Model", f"{checkpoint.names[0]}, with a context of {capacity.max_model_len:,} tokens")
    say("Back end", capacity.backend)
    say(
        "KV cache",
        f"{capacity.kv_bytes_per_token:,} bytes a token; {tokens:,} tokens fit in {size:.2f} GiB",
    )
    if capacity.note:
        say("Note", capacity.note)


def say(label: str, text: str) -> None:
    print(f"{label:<9} {text}", flush=True)
