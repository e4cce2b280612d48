"""The embedded stack: a Frontend and a model's engines, joined by the in-memory bus.

`tailrace run-batch` and `LLM` run this.
"""

import contextlib
from collections.abc import AsyncIterator
from dataclasses import dataclass

from tailrace.runtime.engines import Engines
from tailrace.runtime.neighbours import EnginePlan
from tailrace_engine.messages import EngineInfo
from tailrace_engine.settings import EngineSettings
from tailrace_gateway.frontend.catalog import Model, load_model
from tailrace_gateway.frontend.frontend import Frontend
from tailrace_gateway.settings import FrontendSettings
from tailrace_shared.bus.memory import MemoryBus
from tailrace_shared.checkpoint import Checkpoint
from tailrace_shared.settings import LifetimeSettings
from tailrace_shared.v1.events_pb2 import ModelCard

# Nobody waits for an offline request, so it gets the longest time allowed: a week.
OFFLINE_LIFETIME = LifetimeSettings(max_request_time=7 * 24 * 3600)


@dataclass(frozen=True)
class EmbeddedStack:
    frontend: Frontend
    model: Model
    engines: Engines
    engine_info: EngineInfo
    draft_card: ModelCard  # the part of the model card that is known without loading the weights


@contextlib.asynccontextmanager
async def embedded_stack(
    checkpoint: Checkpoint,
    *,
    engine_settings: EngineSettings,
    frontend_settings: FrontendSettings,
    lifetime: LifetimeSettings,
    model: Model | None = None,
) -> AsyncIterator[EmbeddedStack]:
    """Load the checkpoint, and enter the body once the Frontend can take requests.

    A caller that has already loaded the Frontend's `model` passes it, so that the tokenizer is not
    loaded twice. If the engine fails for good, the body is cancelled and the error is raised.
    Leaving fails the requests that are still open, and ends the core's process.
    """
    bus = MemoryBus(lifetime)
    async with contextlib.AsyncExitStack() as exits:
        engines = Engines(exits, lambda _: bus)
        plan = EnginePlan(checkpoint, engine_settings)
        first = engines.launch(plan)
        draft_card = first.card
        # The tokenizer loads here while the weights load in the core's process.
        model = model or load_model(checkpoint, frontend_settings)
        frontend = Frontend(bus, [model], frontend_settings, lifetime)
        engine_info = await engines.start(plan, first)
        exits.push_async_callback(frontend.drain, 0)
        await bus.serving.wait()
        yield EmbeddedStack(frontend, model, engines, engine_info, draft_card)
