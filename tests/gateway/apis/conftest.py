import asyncio

import pytest

from tailrace_gateway.frontend.catalog import load_model
from tailrace_gateway.settings import FrontendSettings
from tests.support.checkpoints import find
from tests.support.scripted import ScriptedEngine
from tests.support.templates import TEMPLATES


@pytest.fixture(scope="session")
def agent_model(tiny):
    """It writes thoughts and tool calls as Qwen3 does."""
    return load_model(find(tiny), FrontendSettings(chat_template=TEMPLATES["qwen3"].template))


@pytest.fixture
async def scripted(agent_model):
    engine = ScriptedEngine(agent_model)
    serving = asyncio.create_task(engine.bus.serve(engine))
    await engine.bus.serving.wait()
    yield engine
    serving.cancel()
